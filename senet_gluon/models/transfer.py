"""Weight transfer between networks with the same layers."""

import math

import numpy as np

from senet_gluon.environment import log
from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import VARIABLE, Graph, Node, find_ancestors
from senet_gluon.graph.se_blocks import SEBlockMatch, find_se_blocks
from senet_gluon.graph.tracing import assign_parameter, get_named_parameters, trace
from senet_gluon.models.identity_initialization import compute_identity_parameters
from senet_gluon.runtime import gluon

_GEOMETRY = (
    "kernel",
    "stride",
    "pad",
    "dilate",
    "num_group",
    "pool_type",
    "pooling_convention",
    "act_type",
)


class DifferentLayersError(SenetError):
    pass


def _find_gate_nodes(se_block: SEBlockMatch) -> list[Node]:
    before = set(find_ancestors([se_block.squeezed, se_block.features]))
    return [node for node in find_ancestors([se_block.scale]) if node not in before]


def _find_backbone_nodes(graph: Graph, se_blocks: list[SEBlockMatch]) -> list[Node]:
    gates = {node for se_block in se_blocks for node in _find_gate_nodes(se_block)}
    return [node for node in graph.sort_topologically() if node.op != VARIABLE and node not in gates]


def _find_weights(nodes: list[Node]) -> list[Node]:
    return [source for node in nodes for source in node.inputs if source.value is not None]


def _describe(node: Node) -> str:
    geometry = [f"{key} {node.attrs[key]}" for key in _GEOMETRY if key in node.attrs]
    shapes = [str(weight.array.shape) for weight in _find_weights([node])]
    return f"{node.op}({', '.join(geometry + shapes)})"


def _match_weights(target_nodes: list[Node], source_nodes: list[Node]) -> dict[str, np.ndarray]:
    """Source values by target name. Attributes are compared too, since a moved stride keeps every shape."""
    for target_node, source_node in zip([*target_nodes, None], [*source_nodes, None]):
        target_text, source_text = (
            _describe(node) if node else "nothing more" for node in (target_node, source_node)
        )
        if target_text != source_text:
            raise DifferentLayersError(
                f"The weights don't fit the model: at {(target_node or target_nodes[-1]).name} it has "
                f"{target_text}, "
                f"and they have {source_text}. Omit --model to keep their own architecture."
            )
    return {
        target_node.name: source_node.array
        for target_node, source_node in zip(_find_weights(target_nodes), _find_weights(source_nodes))
    }


def copy_weights(source: Graph, net: gluon.HybridBlock) -> int:
    """Give the initialized `net` the weights of a graph with the same layers. Counts the new gates."""
    target = trace(net, source.input_shape)
    target_blocks, source_blocks = find_se_blocks(target), find_se_blocks(source)
    target_nodes, source_nodes = (
        _find_backbone_nodes(target, target_blocks),
        _find_backbone_nodes(source, source_blocks),
    )
    values = _match_weights(target_nodes, source_nodes)
    node_map = dict(zip(target_nodes, source_nodes))
    existing = {se_block.features: se_block for se_block in source_blocks}
    added = 0
    for se_block in target_blocks:
        if source_block := existing.pop(node_map[se_block.features], None):
            values |= _convert_gate(se_block, source_block, values)
        else:
            values |= _create_identity_gate(target, se_block, values)
            added += 1
    if existing:
        raise SenetError("The weights have gates that the model lacks. Omit --model to keep them.")
    params = get_named_parameters(net)
    for name, value in values.items():
        assign_parameter(params[name], value)
    if added:
        log.info("New: %d gates, which change nothing until they are trained.", added)
    return added


def _convert_gate(
    se_block: SEBlockMatch, source: SEBlockMatch, values: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The same gates from `source`, which may be narrower, and may end in `add_se`'s factor."""
    factor = math.prod(node.get_float("scalar") for node in source.layers if node.op == "_mul_scalar")
    target_nodes, source_nodes = (
        [node for node in _find_gate_nodes(each) if node.op != "_mul_scalar"] for each in (se_block, source)
    )
    is_dense = [node.op for node in source.weighted_layers] == ["FullyConnected"] * 2
    if not is_dense or [node.get("act_type", node.op) for node in target_nodes] != [
        n.get("act_type", n.op) for n in source_nodes
    ]:
        return _match_weights(_find_gate_nodes(se_block), _find_gate_nodes(source))
    if source.squeezed is not source.features or source.squeeze.get("pool_type") != se_block.squeeze.get(
        "pool_type"
    ):
        raise DifferentLayersError(f"The weights don't fit the model: {source.name} squeezes in another way.")
    (first, first_bias, second, second_bias), source_values = (
        _find_weights(target_nodes),
        [node.array for node in _find_weights(source_nodes)],
    )
    width = len(source_values[0])
    if width > len(first.array):
        raise SenetError(
            f"The weights don't fit the model: the gate {source.name} has {width} hidden units, and "
            f"the model has room for {len(first.array)}."
        )
    # Extra hidden units keep their initial input weights, and get zero output weights.
    converted = {
        first.name: np.concatenate([source_values[0] / factor, first.array[width:]]),
        first_bias.name: np.concatenate([source_values[1], first_bias.array[width:]]),
        second.name: np.hstack([source_values[2], np.zeros_like(second.array[:, width:])]),
        second_bias.name: source_values[3],
    }
    return converted | (_rescale_feature_layer(se_block, values, factor) if factor != 1 else {})


def _rescale_feature_layer(
    se_block: SEBlockMatch, values: dict[str, np.ndarray], factor: float
) -> dict[str, np.ndarray]:
    layer = se_block.features.inputs[0] if se_block.features.get("act_type") == "relu" else se_block.features
    if layer.op not in ("BatchNorm", "Convolution"):
        raise SenetError(
            f"No layer before {se_block.name} can take over a gate's factor. Use add_se instead."
        )
    return {weight.name: values[weight.name] * np.float32(factor) for weight in layer.inputs[1:3]}


def _create_identity_gate(
    graph: Graph, se_block: SEBlockMatch, values: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Make the gates constant, and divide the layer that they scale by that constant."""
    constant, level = compute_identity_parameters(graph, se_block)
    return constant | _rescale_feature_layer(se_block, values, 1 / level)
