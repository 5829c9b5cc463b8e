"""Converters for convolutions, dense layers, norms, pools and resizing."""

import math
from collections.abc import Sequence

import numpy as np

from senet_gluon.backends.onnx.builder import Builder, NotConvertibleError, register_converter
from senet_gluon.graph.attributes import (
    parse_axis_values,
    parse_epsilon,
    parse_l2_axes,
    parse_window,
)
from senet_gluon.graph.ir import Node
from senet_gluon.graph.operators import ADAPTIVE_POOL


def _get_spatial_rank(onnx: Builder, node: Node) -> int:
    if not node.get("layout", "NC").startswith("NC"):
        raise NotConvertibleError(f"layout {node.get('layout')}")
    return len(onnx.shapes[node]) - 2


@register_converter("Convolution", "Deconvolution")
def _convolution(onnx: Builder, node: Node, *inputs: str) -> str:
    rank = _get_spatial_rank(onnx, node)
    kernel, stride, pad, dilation = parse_window(node, rank)
    geometry: dict[str, int | Sequence[int]] = {"kernel_shape": kernel, "strides": stride, "pads": pad * 2}
    geometry |= {"dilations": dilation, "group": node.get("num_group", 1)}
    if node.op == "Convolution":
        return onnx.add("Conv", *inputs, **geometry)
    return onnx.add(
        "ConvTranspose", *inputs, output_padding=parse_axis_values(node, "adj", 0, rank), **geometry
    )


@register_converter("FullyConnected")
def _dense(onnx: Builder, node: Node, x: str, *weights: str) -> str:
    before, after = onnx.shapes[node.inputs[0]], onnx.shapes[node]
    if len(before) != 2:
        x = onnx.add("Flatten", x, axis=len(after) - 1)
    y = onnx.add("Gemm", x, *weights, transB=1)
    return y if len(after) == 2 else onnx.reshape(y, onnx.get_dynamic_shape(node))


def _reshape_along_axis(onnx: Builder, values: str, axis: int, rank: int) -> str:
    return onnx.reshape(values, [-1] + [1] * (rank - 1 - axis % rank))


@register_converter("BatchNorm", "_contrib_SyncBatchNorm")
def _batch_norm(onnx: Builder, node: Node, x: str, gamma: str, beta: str, mean: str, variance: str) -> str:
    rank, epsilon = len(onnx.shapes[node]), parse_epsilon(node)
    if node.get("fix_gamma", True):
        gamma = onnx.add_constant(np.ones(onnx.shapes[node.inputs[1]]))
    if (axis := node.get("axis", 1) % rank) == 1:
        return onnx.add("BatchNormalization", x, gamma, beta, mean, variance, epsilon=epsilon)
    gamma, beta, mean, variance = (
        _reshape_along_axis(onnx, v, axis, rank) for v in (gamma, beta, mean, variance)
    )
    scale = onnx.add("Div", gamma, onnx.add("Sqrt", onnx.add("Add", variance, onnx.add_constant(epsilon))))
    return onnx.add("Add", onnx.add("Mul", onnx.add("Sub", x, mean), scale), beta)


@register_converter("InstanceNorm")
def _instance_norm(onnx: Builder, node: Node, *inputs: str) -> str:
    return onnx.add("InstanceNormalization", *inputs, epsilon=parse_epsilon(node))


@register_converter("GroupNorm")
def _group_norm(onnx: Builder, node: Node, x: str, gamma: str, beta: str) -> str:
    """MXNet's gamma and beta have a value for each group, not for each channel."""
    groups = onnx.reshape(x, [0, node.get("num_groups", 1), -1])
    normed = onnx.add("InstanceNormalization", groups, gamma, beta, epsilon=parse_epsilon(node))
    return onnx.add("Reshape", normed, onnx.add("Shape", x))


@register_converter("LayerNorm")
def _layer_norm(onnx: Builder, node: Node, x: str, gamma: str, beta: str) -> str:
    axis, rank = node.get("axis", -1), len(onnx.shapes[node])
    centered = onnx.add("Sub", x, onnx.add("ReduceMean", x, axes=[axis]))
    variance = onnx.add("ReduceMean", onnx.add("Mul", centered, centered), axes=[axis])
    deviation = onnx.add("Sqrt", onnx.add("Add", variance, onnx.add_constant(parse_epsilon(node))))
    scaled = onnx.add(
        "Mul", onnx.add("Div", centered, deviation), _reshape_along_axis(onnx, gamma, axis, rank)
    )
    return onnx.add("Add", scaled, _reshape_along_axis(onnx, beta, axis, rank))


@register_converter("L2Normalization")
def _l2_norm(onnx: Builder, node: Node, x: str) -> str:
    axes = parse_l2_axes(node, len(onnx.shapes[node]))
    squares = onnx.add(
        "Add", onnx.add("ReduceSumSquare", x, axes=axes), onnx.add_constant(parse_epsilon(node))
    )
    return onnx.add("Div", x, onnx.add("Sqrt", squares))


@register_converter("LRN")
def _local_response_norm(onnx: Builder, node: Node, x: str) -> str:
    alpha, beta, bias = node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("knorm", 2)
    return onnx.add(
        "LRN", x, size=node.get_integer("nsize"), alpha=float(alpha), beta=float(beta), bias=float(bias)
    )


@register_converter("Pooling")
def _pooling(onnx: Builder, node: Node, x: str) -> str:
    rank, kind = _get_spatial_rank(onnx, node), node.get("pool_type", "max")
    if kind == "lp":
        power = node.get_float("p_value")
        total = _add_window_sum(onnx, node, onnx.add("Pow", x, onnx.add_constant(power)), rank)
        return onnx.add("Pow", total, onnx.add_constant(1 / power))
    if kind == "sum":
        return _add_window_sum(onnx, node, x, rank)
    if node.get("global_pool"):
        return onnx.add("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
    pad, overhang, window = _get_pool_window(onnx, node, rank)
    pads = pad + np.add(pad, overhang).tolist()
    if kind == "max":
        return onnx.add("MaxPool", x, pads=pads, **window)
    counts_padding = bool(node.get("count_include_pad", True))
    if counts_padding and any(overhang):  # MXNet counts the padding, but not what hangs over it
        x = onnx.add("Pad", x, onnx.add_integers([0, 0, *pad] * 2))
        pads, counts_padding = [0] * rank + overhang, False
    return onnx.add("AveragePool", x, pads=pads, count_include_pad=int(counts_padding), **window)


def _get_pool_window(
    onnx: Builder, node: Node, rank: int
) -> tuple[list[int], list[int], dict[str, list[int]]]:
    """A pool's padding, how far its last window reaches past that, and its size and strides."""
    kernel, stride, pad, _ = window = parse_window(node, rank)
    if node.get("pooling_convention", "valid") != "valid":
        onnx.require_fixed_size(node)
    overhang = window.compute_overhang(onnx.shapes[node.inputs[0]], onnx.shapes[node])
    return pad, overhang, {"kernel_shape": kernel, "strides": stride}


def _add_window_sum(onnx: Builder, node: Node, x: str, rank: int) -> str:
    if node.get("global_pool"):
        return onnx.add("ReduceSum", x, onnx.add_integers(range(2, 2 + rank)))
    pad, overhang, window = _get_pool_window(onnx, node, rank)
    mean = onnx.add(
        "AveragePool", x, pads=pad + np.add(pad, overhang).tolist(), count_include_pad=1, **window
    )
    return onnx.add("Mul", mean, onnx.add_constant(math.prod(window["kernel_shape"])))


@register_converter(ADAPTIVE_POOL)
def _adaptive_pooling(onnx: Builder, node: Node, x: str) -> str:
    """Its windows can differ in size, so rows and columns are each averaged by a matrix."""
    if onnx.shapes[node][2:] == (1, 1):
        return onnx.add("GlobalAveragePool", x)
    onnx.require_fixed_size(node)
    rows, columns = map(_create_averaging_matrix, onnx.shapes[node.inputs[0]][2:], onnx.shapes[node][2:])
    return onnx.add("MatMul", onnx.add_constant(rows), onnx.add("MatMul", x, onnx.add_constant(columns.T)))


def _create_averaging_matrix(before: int, after: int) -> np.ndarray:
    matrix = np.zeros((after, before))
    for index in range(after):
        start, end = index * before // after, math.ceil((index + 1) * before / after)
        matrix[index, start:end] = 1 / (end - start)
    return matrix


@register_converter("_contrib_BilinearResize2D")
def _bilinear_resize(onnx: Builder, node: Node, x: str, *like: str) -> str:
    batch_and_channels = onnx.add(
        "Slice", onnx.add("Shape", x), onnx.add_integers([0]), onnx.add_integers([2])
    )
    if like:
        sides = onnx.add("Slice", onnx.add("Shape", *like), onnx.add_integers([2]), onnx.add_integers([4]))
    else:
        sides = onnx.add_integers(onnx.shapes[node][2:])
    sizes = onnx.add("Concat", batch_and_channels, sides, axis=0)
    grid = "align_corners" if node.get("align_corners", True) else "pytorch_half_pixel"
    return onnx.add("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode=grid)


@register_converter("UpSampling")
def _upsampling(onnx: Builder, node: Node, x: str, *others: str) -> str:
    scale = node.get_integer("scale")
    if node.get("sample_type") == "bilinear":  # a depthwise deconvolution
        pads, channels = [math.ceil((scale - 1) / 2)] * 4, onnx.shapes[node][1]
        return onnx.add("ConvTranspose", x, *others, strides=[scale] * 2, pads=pads, group=channels)
    if others:
        raise NotConvertibleError("UpSampling of several maps")
    grid = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return onnx.add("Resize", x, "", onnx.add_constant([1, 1, scale, scale]), **grid)
