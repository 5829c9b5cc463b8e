"""Passes that preserve inference outputs. Unmatched nodes are left unchanged."""

from dataclasses import replace

import numpy as np

from senet_gluon.graph.ir import Graph, Node, Shape, op, parameter
from senet_gluon.graph.operators import ALIASES, RESHAPES, is_elementwise, is_random
from senet_gluon.graph.se_blocks import (
    SEBlockMatch,
    find_se_blocks,
    get_global_pooling_type,
    is_feature_map,
    is_global_average,
)


def has_stored_weights(layer: Node) -> bool:
    return all(source.value is not None for source in layer.inputs[1:])


def is_convolution(node: Node) -> bool:
    return node.op == "Convolution" and node.get("layout", "NC").startswith("NC") and has_stored_weights(node)


def is_batchnorm(node: Node) -> bool:
    by_channel = node.op == "BatchNorm" and node.get("axis", 1) == 1
    return by_channel and not node.get("output_mean_var") and has_stored_weights(node)


def _is_pointwise(node: Node) -> bool:
    """A dense 1x1 convolution with no stride or padding."""
    return (
        is_convolution(node)
        and node.get("kernel") == node.get("stride", (1, 1)) == (1, 1)
        and node.get("num_group", 1) == 1
        and not any(node.get("pad", ()))
    )


def _is_dense(node: Node) -> bool:
    return node.op == "FullyConnected" and has_stored_weights(node)


def get_weight_and_bias(layer: Node) -> tuple[np.ndarray, np.ndarray]:
    weight = layer.inputs[1].array
    return weight, layer.inputs[2].array if len(layer.inputs) > 2 else np.zeros(len(weight), np.float32)


def set_weights(layer: Node, weight: np.ndarray, bias: np.ndarray) -> None:
    """Give a layer parameters of its own, since the old ones may be shared."""
    layer.inputs[1:] = [
        parameter(f"{layer.name}_weight", weight),
        parameter(f"{layer.name}_bias", bias),
    ]
    layer.attrs["no_bias"] = "False"


def reshape_along_axis(values: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    return values.reshape([-1 if index == axis else 1 for index in range(ndim)])


def eliminate_identities(graph: Graph) -> None:
    """Dropout and copies do nothing in inference, but hide a layer's consumers from the other passes."""
    for node in graph.sort_topologically():
        node.inputs = [_skip_identity(source) for source in node.inputs]


def _skip_identity(node: Node) -> Node:
    is_whole_slice = node.op == "slice_axis" and node.get("begin") == 0 and node.get("end") is None
    return (
        node.inputs[0]
        if is_whole_slice or (node.op in ALIASES and not is_random(node, training=False))
        else node
    )


def canonicalize_global_pooling(graph: Graph) -> None:
    """Write each global average as the `Pooling` that every device and runtime has a good kernel for."""
    shapes = graph.infer_shapes()
    for node in graph.sort_topologically():
        if len(shapes[node]) == 4 and is_global_average(node, shapes):
            node.replace_with(_create_global_pool("", node.inputs[0]))


def _create_global_pool(name: str, maps: Node, kind: str = "avg") -> Node:
    return op("Pooling", name, maps, pool_type=kind, global_pool=True, kernel=(1, 1))


def fold_batchnorm(graph: Graph) -> None:
    """Merge each BatchNorm into the convolution that feeds only it."""
    consumers = graph.find_consumers()
    for norm in filter(is_batchnorm, graph.sort_topologically()):
        conv = norm.inputs[0]
        if not (is_convolution(conv) and len(consumers[conv]) == 1):
            continue
        gamma, beta, mean, variance = (source.array for source in norm.inputs[1:])
        # The raw operator's defaults differ from Gluon's.
        scale = (1 if norm.get("fix_gamma", True) else gamma) / np.sqrt(variance + norm.get("eps", 1e-3))
        weight, bias = get_weight_and_bias(conv)
        set_weights(conv, weight * reshape_along_axis(scale, 0, weight.ndim), (bias - mean) * scale + beta)
        norm.replace_with(conv)
        norm.name = conv.name


def convert_gates_to_convolutions(graph: Graph) -> None:
    """Write each gate as global `Pooling` and 1x1 convolutions, which need no change of layout."""
    shapes, consumers = graph.infer_shapes(), graph.find_consumers()
    for se_block in find_se_blocks(graph, shapes):
        # SqueezeExcitation scales a reshaped map, and reshapes the product back.
        product = se_block.scale
        if [consumer.op for consumer in consumers[product]] == ["reshape_like"]:
            product = consumers[product][0]
        shape = shapes[se_block.features]
        if (
            not _is_vector_chain(se_block, shapes)
            or shapes[product] != shape
            or not len(shape) == len(shapes[se_block.squeezed]) == 4
        ):
            se_block.log_skipped_pass(
                "gates_as_convolutions", "it isn't a simple chain of layers on a 2D map"
            )
            continue
        node_map = {
            se_block.squeeze: _create_global_pool(
                se_block.squeeze.name,
                se_block.squeezed,
                str(get_global_pooling_type(se_block.squeeze, shapes)),
            )
        }
        for layer in se_block.layers[1:]:
            sources = [node_map.get(source, source) for source in layer.inputs]
            if layer.op in RESHAPES:
                node_map[layer] = sources[0]
            elif _is_dense(layer):
                weight, bias = get_weight_and_bias(layer)
                node_map[layer] = op(
                    "Convolution", layer.name, sources[0], kernel=(1, 1), num_filter=len(weight)
                )
                set_weights(node_map[layer], weight[:, :, None, None], bias)
            else:
                node_map[layer] = replace(layer, inputs=sources, attrs=dict(layer.attrs))
        product.replace_with(op("broadcast_mul", "", se_block.features, node_map[se_block.gates]))
        product.name = se_block.scale.name


def _is_vector_chain(se_block: SEBlockMatch, shapes: dict[Node, Shape]) -> bool:
    """Whether each layer after the squeeze would do the same on (N, C, 1, 1) as it does now."""

    def is_plain(layer: Node) -> bool:
        dense = _is_dense(layer) and (layer.get("flatten", True) or len(shapes[layer.inputs[0]]) == 2)
        pairwise = layer.op == "elemwise_mul" and set(layer.inputs) <= set(se_block.layers)  # as in a SiLU
        keeps_axes = shapes[layer][0] == shapes[se_block.squeeze][0] and not is_feature_map(shapes[layer])
        return keeps_axes and (
            dense or pairwise or layer.op in RESHAPES or is_elementwise(layer) or _is_pointwise(layer)
        )

    return all(map(is_plain, se_block.layers[1:]))


def hoist_global_pooling(graph: Graph) -> None:
    """Average the narrow map before a final 1x1 convolution, and fold that into the gate's first layer."""
    shapes, consumers = graph.infer_shapes(), graph.find_consumers()
    for se_block in find_se_blocks(graph, shapes):
        last, consumer_nodes = se_block.squeeze.inputs[0], consumers[se_block.squeeze]
        if not (_is_pointwise(last) and len(consumer_nodes) == 1 and _is_pointwise(consumer_nodes[0])):
            se_block.log_skipped_pass("squeeze_early", "its squeeze isn't between two 1x1 convolutions")
            continue
        if not is_global_average(se_block.squeeze, shapes):
            se_block.log_skipped_pass("squeeze_early", "only an average commutes with a convolution")
            continue
        if shapes[last.inputs[0]][1] > shapes[last][1]:
            se_block.log_skipped_pass("squeeze_early", "the earlier map is wider")
            continue
        (inner, inner_bias), (outer, outer_bias) = (
            get_weight_and_bias(last),
            get_weight_and_bias(consumer_nodes[0]),
        )
        outer = outer[:, :, 0, 0]
        weight = (outer @ inner[:, :, 0, 0])[:, :, None, None]
        set_weights(consumer_nodes[0], weight, outer @ inner_bias + outer_bias)
        se_block.squeeze.inputs[0] = last.inputs[0]
