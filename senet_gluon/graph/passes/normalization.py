"""Moving the input's normalization into a graph."""

import numpy as np

from senet_gluon.graph.ir import Graph, op, parameter
from senet_gluon.graph.passes.inference import (
    get_weight_and_bias,
    is_convolution,
    reshape_along_axis,
    set_weights,
)


def add_normalization(graph: Graph, mean: np.ndarray, std: np.ndarray) -> Graph:
    """Make the graph take raw pixels, folding what is exact into a first convolution.

    Dividing by `std` always commutes with zero padding. Subtracting `mean` doesn't.
    """
    graph = graph.copy()
    data = next(node for node in graph.sort_topologically() if node.is_data)
    consumer_nodes, rank = graph.find_consumers()[data], len(graph.input_shape)
    conv = consumer_nodes[0]
    if len(consumer_nodes) == 1 and is_convolution(conv) and conv.get("num_group", 1) == 1:
        weight, bias = get_weight_and_bias(conv)
        weight, std = weight / reshape_along_axis(std, 1, rank), np.ones_like(std)
        if not any(conv.get("pad", ())):
            shift = (weight * reshape_along_axis(mean, 1, rank)).reshape(len(weight), -1).sum(axis=1)
            bias, mean = bias - shift, np.zeros_like(mean)
        set_weights(conv, weight, bias)
    return shift_and_scale_input(graph, mean, std, "pixels")


def shift_and_scale_input(graph: Graph, shift: np.ndarray, divisor: np.ndarray, name: str) -> Graph:
    """Feed the graph (data - shift) / divisor, by channel."""
    graph = graph.copy()
    data = next(node for node in graph.sort_topologically() if node.is_data)
    result = data.clone()
    for kind, values, neutral in (("sub", shift, 0), ("div", divisor, 1)):
        if np.any(values != neutral):
            constant = reshape_along_axis(values, 1, len(graph.input_shape))
            operand = parameter(f"{name}.{kind}_constant", constant, trainable=False)
            result = op(f"broadcast_{kind}", f"{name}.{kind}", result, operand)
    data.replace_with(result)
    data.name = result.name
    return graph
