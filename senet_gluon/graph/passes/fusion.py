"""MXNet's operator fusion, which int8 is built on, kept to the cases that it gets right."""

import os

from senet_gluon.graph.ir import GET_ITEM, Graph, Node, op
from senet_gluon.graph.operators import RESHAPES

# MXNet otherwise reports each fusion on stderr.
os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")

_FUSION_SOURCES = {"Convolution", "FullyConnected", "BatchNorm", "elemwise_add"}
_BARRIER = "BlockGrad"  # does nothing in inference, and nothing is fused across it


def fuse_for_int8(graph: Graph) -> None:
    """Fuse convolutions with their adds and ReLUs. `optimize_for` crashes on SE networks."""
    _insert_barriers(graph)
    graph.assign_unique_names()
    symbol = graph.to_symbol().get_backend_symbol("MKLDNN_QUANTIZE")
    graph.outputs = Graph.from_symbol(symbol, graph.get_parameters(), graph.input_shape).outputs
    for node in graph.sort_topologically():
        node.inputs = [source.inputs[0] if source.op == _BARRIER else source for source in node.inputs]


def is_grouped(layer: Node) -> bool:
    """Whether a fused convolution has several groups, of several filters each."""
    parts = (part.get("attrs", {}) for subgraph in layer.subgraphs for part in subgraph["nodes"])
    return any(1 < int(part.get("num_group", 1)) < int(part.get("num_filter", 0)) for part in parts)


def _insert_barriers(graph: Graph) -> None:
    consumers = graph.find_consumers()
    shared = {
        node for node in graph.sort_topologically() if node.op in _FUSION_SOURCES and len(consumers[node]) > 1
    }
    external = {
        node: _find_unfusable_inputs(node, shared, consumers[node]) for node in graph.sort_topologically()
    }
    for node, sources in external.items():
        node.inputs = [op(_BARRIER, f"{n.name}.barrier", n) if n in sources else n for n in node.inputs]
        # A fused dense layer fails if its input's layout changes between calls, as a pooled map's can.
        if node.op == "FullyConnected" and node.inputs[0].op not in RESHAPES:
            node.inputs[0] = op("Reshape", f"{node.name}.plain", node.inputs[0], shape=(-2,))


def _find_unfusable_inputs(node: Node, shared: set[Node], consumer_nodes: list[Node]) -> set[Node]:
    """The inputs that `node` must not be fused with."""
    if node.op == "BatchNorm":  # any that could be folded has been
        return {node.inputs[0]}
    if node.op in ("Activation", "LeakyReLU", "clip") and not _is_relu(node):
        return {node.inputs[0]}  # it would act on the scaled integers, and only ReLU commutes with a scale
    if node.op == "elemwise_add" and not (len(consumer_nodes) == 1 and _is_relu(consumer_nodes[0])):
        return set(node.inputs)  # the sum would be written into an unsigned shortcut
    if node.op == "_contrib_requantize" and is_grouped(node.inputs[0]):  # filters would swap their scales
        return set(node.inputs)
    # Every consumer of a shared layer would get the fused result.
    return set() if node.op == GET_ITEM else shared


def _is_relu(node: Node) -> bool:
    return node.op == "Activation" and node.get("act_type") == "relu"
