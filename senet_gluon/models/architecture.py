"""Describing one of our networks in JSON, so that a saved model comes back as the real block."""

from senet_gluon.dataclass_fields import from_fields
from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import Graph
from senet_gluon.graph.tracing import get_named_parameters, trace_structure
from senet_gluon.models.mobilenet import MobileNetConfig
from senet_gluon.models.resnet import ClassificationNetwork, ResNetConfig
from senet_gluon.runtime import Context, gluon, mx

Architecture = dict[str, object]


def describe_architecture(net: gluon.Block) -> Architecture | None:
    """None for anyone else's block, and for a gate of the user's own making, which is code."""
    if type(net) is not ClassificationNetwork or net.spec.gate is not None:
        return None
    return dict(vars(net.spec))


def rebuild_network(architecture: Architecture, graph: Graph, ctx: Context) -> ClassificationNetwork | None:
    """The block with the graph's weights, if it is still exactly that graph: a user may have changed it."""
    values = graph.get_parameters()
    try:
        spec = (
            from_fields(MobileNetConfig, architecture)
            if "family" in architecture
            else from_fields(ResNetConfig, architecture)
        )
        net = ClassificationNetwork(spec, len(values["output.weight"]), graph.input_shape[1])
        if _describe_structure(trace_structure(net, graph.input_shape)) != _describe_structure(graph):
            return None
    except (SenetError, KeyError, TypeError):
        return None
    stored = {node.name: node for node in graph.sort_topologically()}
    for name, param in get_named_parameters(net).items():
        param._load_init(mx.nd.array(values[name]), ctx)
        param.grad_req = stored[name].get("__grad_req__", param.grad_req)
        param.lr_mult, param.wd_mult = (
            stored[name].get("__lr_mult__", 1.0),
            stored[name].get("__wd_mult__", 1.0),
        )
    net.hybridize()
    return net


def _describe_structure(graph: Graph) -> list[tuple[str, str, dict[str, str]]]:
    return [
        (node.op, node.name, {key: value for key, value in node.attrs.items() if not key.startswith("__")})
        for node in graph.sort_topologically()
    ]
