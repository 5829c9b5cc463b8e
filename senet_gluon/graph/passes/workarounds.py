"""Passes that work around incorrect gradients and crashes in MXNet."""

from senet_gluon.graph.ir import Graph, Node, op
from senet_gluon.graph.operators import ALIASES, ONEDNN_LAYERS, RESHAPES, is_max_pool
from senet_gluon.graph.se_blocks import is_feature_map


def decompose_prelu(graph: Graph) -> None:
    """Hybridized, PReLU overwrites its input, and then takes the slope's gradient from the result."""
    shapes = graph.infer_shapes()
    for node in graph.sort_topologically():
        if node.op == "LeakyReLU" and node.get("act_type") == "prelu":
            x, slope = node.inputs
            if len(shapes[slope]) == 1:
                by_channel = (1, -1) + (1,) * (len(shapes[x]) - 2)
                slope = op("Reshape", f"{node.name}.slope", slope, shape=by_channel)
            positive = op("relu", f"{node.name}.positive", x)
            negative = op("elemwise_sub", f"{node.name}.negative", x, positive)
            leak = op("broadcast_mul", f"{node.name}.leak", negative, slope)
            node.replace_with(op("elemwise_add", "", positive, leak))


def copy_before_reshape(graph: Graph) -> None:
    """Reshape a copy of any map that is also pooled.

    `Reshape` changes a shared map's layout in place, and pooling's gradient is then silently wrong.
    """
    pooled = {
        _find_memory_owner(node.inputs[0]) for node in graph.sort_topologically() if node.op == "Pooling"
    }
    for node in graph.sort_topologically():
        if node.op in RESHAPES and _find_memory_owner(node.inputs[0]) in pooled:
            node.inputs[0] = op("_mul_scalar", f"{node.name}.copy", node.inputs[0], scalar=1)


def isolate_reshaped_gradients(graph: Graph) -> None:
    """Insert a plain-layout copy before the only consumer of a reshaped feature map.

    Reshape returns that consumer's gradient with the consumer's shape in its oneDNN descriptor. BatchNorm
    then writes past the end of its buffers. Convolutions are unaffected.
    """
    shapes, consumers = graph.infer_shapes(), graph.find_consumers()
    for node in graph.sort_topologically():
        if node.op != "Reshape" or node.inputs[0].op == "Convolution" or not is_feature_map(shapes[node]):
            continue
        consumer, *others = consumers[node]
        if not others and consumer.op in ONEDNN_LAYERS:
            copy = _copy_to_plain_layout(node)
            consumer.inputs = [copy if source is node else source for source in consumer.inputs]


def _find_memory_owner(node: Node) -> Node:
    """The node whose memory this one shares."""
    return _find_memory_owner(node.inputs[0]) if node.op in ALIASES else node


def cast_max_pooling_to_float64(graph: Graph) -> None:
    """In inference mode oneDNN doesn't store the argmax indices. MXNet never calls it for float64."""
    for node in filter(is_max_pool, graph.sort_topologically()):
        pool = node.clone()
        pool.inputs = [op("Cast", f"{node.name}.double", *node.inputs, dtype="float64")]
        node.replace_with(op("Cast", "", pool, dtype="float32"))


def find_1d_and_3d_batch_norms(graph: Graph) -> list[Node]:
    """The BatchNorms on 1D and 3D maps."""
    shapes = graph.infer_shapes()
    return [
        node for node in graph.sort_topologically() if node.op == "BatchNorm" and len(shapes[node]) in (3, 5)
    ]


def isolate_1d_and_3d_batch_norms(graph: Graph) -> None:
    """BatchNorm views such a map as 2D, which crashes in training if it is in oneDNN's layout."""
    for norm in find_1d_and_3d_batch_norms(graph):
        inner = norm.clone()
        inner.inputs[0] = _copy_to_plain_layout(norm.inputs[0])
        norm.replace_with(_copy_to_plain_layout(inner))


def pad_3d_convolutions_explicitly(graph: Graph) -> None:
    """With padding in depth, oneDNN's gradient of a 3D filter can be wrong, and can corrupt the heap."""
    for node in graph.sort_topologically():
        if node.op == "Convolution" and len(pad := node.get_integers("pad")) == 3 and pad[0]:
            widths = (0, 0, 0, 0, pad[0], pad[0], 0, 0, 0, 0)
            node.inputs[0] = op("Pad", f"{node.name}.pad", node.inputs[0], mode="constant", pad_width=widths)
            node.attrs["pad"] = str((0, *pad[1:]))


def _copy_to_plain_layout(node: Node) -> Node:
    """A whole slice is never done in place, so both it and its gradient are in the plain layout."""
    return op("slice_axis", f"{node.name}.whole", node, axis=0, begin=0, end=None)
