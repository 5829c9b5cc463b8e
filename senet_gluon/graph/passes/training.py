"""Rewrites with the same outputs and gradients that train faster on CPU. Each fixes the input shape."""

import math

from senet_gluon.graph.ir import Graph, Node, Shape, op
from senet_gluon.graph.se_blocks import find_se_blocks, is_feature_map, is_global_average


def prefer_onednn_operators(graph: Graph) -> None:
    """Swap operators that force a map out of oneDNN's layout for equal ones that don't."""
    shapes = graph.infer_shapes()
    for node in graph.sort_topologically():
        if node.op in ("relu", "sigmoid"):
            node.replace_with(op("Activation", "", *node.inputs, act_type=node.op))
        elif node.op == "broadcast_add" and shapes[node.inputs[0]] == shapes[node.inputs[1]]:
            node.op = "elemwise_add"


def convert_pooling_to_matmul(graph: Graph) -> None:
    """Global averages have slow gradients, and `Pooling`'s layout slows the layers before it as well."""
    shapes = graph.infer_shapes()
    for node in graph.sort_topologically():
        if is_global_average(node, shapes) and len(shape := shapes[node.inputs[0]]) == 4:
            node.replace_with(_reshape(_create_channel_means(node.inputs[0], shape), shapes[node]))


def convert_scaling_to_convolution(graph: Graph) -> None:
    """View the batch as one image of N x C channels, and scale it with a depthwise 1x1 convolution.

    The gates are the convolution's weights, so oneDNN computes both gradients, where
    `broadcast_mul` would use a slow generic reduction.
    """
    shapes, consumers = graph.infer_shapes(), graph.find_consumers()
    for se_block in find_se_blocks(graph, shapes):
        shape = shapes[se_block.features]
        if len(shape) != 4 or not is_feature_map(shape):
            se_block.log_skipped_pass("gate_by_convolution", "it doesn't scale a 2D map")
            continue
        planes = shape[0] * shape[1]
        image = _reshape(se_block.features, (1, planes, *shape[2:]))
        if se_block.squeezed is se_block.features and is_global_average(se_block.squeeze, shapes):
            se_block.squeeze.replace_with(
                _reshape(_create_channel_means(image, shape), shapes[se_block.squeeze])
            )
        weights = _reshape(se_block.gates, (planes, 1, 1, 1))
        depthwise = {"kernel": (1, 1), "num_filter": planes, "num_group": planes, "no_bias": True}
        scaled = op("Convolution", f"{se_block.name}.scaled", image, weights, **depthwise)
        se_block.scale.replace_with(_reshape(scaled, shapes[se_block.scale]))
        for add in consumers[se_block.scale]:
            if add.op == "elemwise_add":  # a sum takes the layout of its first term
                add.inputs.sort(key=lambda term: term is se_block.scale)


def add_bias_to_frozen_convolutions(graph: Graph) -> None:
    """A convolution without a bias computes its filters' gradient at random, even if they are frozen."""
    for node in graph.sort_topologically():
        if node.op == "Convolution" and node.get("no_bias") and node.inputs[1].get("__grad_req__") == "null":
            zeros = op(
                "_zeros", f"{node.name}.no_bias", shape=(node.get_integer("num_filter"),), dtype="float32"
            )
            node.inputs.append(zeros)
            node.attrs["no_bias"] = "False"


def _create_channel_means(maps: Node, shape: Shape) -> Node:
    """`FullyConnected` runs on oneDNN, whose outer product for the gradient is far faster than `dot`'s."""
    area = math.prod(shape[2:])
    average = op("_full", f"{maps.name}.average", shape=(1, area), value=1 / area, dtype="float32")
    planes = _reshape(maps, (shape[0] * shape[1], area))
    return op("FullyConnected", f"{maps.name}.means", planes, average, num_hidden=1, no_bias=True)


def _reshape(node: Node, shape: Shape) -> Node:
    return op("Reshape", f"{node.name}.view", node, shape=shape)
