"""Converters for convolutions, dense layers, normalization, pooling and resizing."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from senet_gluon.backends.torch.registry import (
    LoweringContext,
    Operation,
    UnsupportedByTorchError,
    register_converter,
)
from senet_gluon.graph.attributes import (
    parse_axis_values,
    parse_epsilon,
    parse_l2_axes,
    parse_window,
)
from senet_gluon.graph.ir import Node
from senet_gluon.graph.operators import ADAPTIVE_POOL


def _get_spatial_rank(node: Node, context: LoweringContext) -> int:
    if not node.get("layout", "NC").startswith("NC"):
        raise UnsupportedByTorchError(f"the layout {node.get('layout')}")
    return len(context.shapes[node]) - 2


@register_converter("Convolution", "Deconvolution")
def _convert_convolution(node: Node, context: LoweringContext) -> Operation:
    rank = _get_spatial_rank(node, context)
    _, stride, pad, dilation = parse_window(node, rank)
    options = {"stride": stride, "padding": pad, "dilation": dilation, "groups": node.get("num_group", 1)}
    if node.op == "Convolution":
        return partial(getattr(F, f"conv{rank}d"), **options)
    return partial(
        getattr(F, f"conv_transpose{rank}d"),
        output_padding=parse_axis_values(node, "adj", 0, rank),
        **options,
    )


@register_converter("FullyConnected")
def _convert_dense(node: Node, context: LoweringContext) -> Operation:
    flattens = node.get("flatten", True)
    return lambda x, *weights: F.linear(x.reshape(len(x), -1) if flattens else x, *weights)


@register_converter("BatchNorm", "_contrib_SyncBatchNorm")
def _convert_batch_norm(node: Node, context: LoweringContext) -> Operation:
    axis, epsilon, is_gamma_fixed = node.get("axis", 1), parse_epsilon(node), node.get("fix_gamma", True)
    uses_batch = context.training and not node.get("use_global_stats")
    if node.get("output_mean_var"):
        raise UnsupportedByTorchError("BatchNorm with output_mean_var")
    if uses_batch:
        context.updating_norms.append(node)

    def normalize(
        x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor
    ) -> tuple[Tensor, ...]:
        x, gamma = x.movedim(axis, 1), torch.ones_like(gamma) if is_gamma_fixed else gamma
        if not uses_batch:
            return (F.batch_norm(x, mean, variance, gamma, beta, eps=epsilon).movedim(1, axis),)
        # PyTorch's own update of the running variance is unbiased, where MXNet's is biased.
        y, mean, inverse_std = torch.native_batch_norm(x, gamma, beta, None, None, True, 0.0, epsilon)
        return y.movedim(1, axis), mean.detach(), inverse_std.detach().pow(-2) - epsilon

    return normalize


@register_converter("InstanceNorm", "GroupNorm")
def _convert_group_norm(node: Node, context: LoweringContext) -> Operation:
    """GroupNorm's gamma and beta have a value for each group, not for each channel."""
    (group_count,), epsilon = context.shapes[node.inputs[1]], parse_epsilon(node)
    repeats = context.shapes[node][1] // group_count

    def expand(weight: Tensor) -> Tensor:
        return weight[:, None].expand(-1, repeats).flatten()

    return lambda x, gamma, beta: F.group_norm(x, group_count, expand(gamma), expand(beta), epsilon)


@register_converter("LayerNorm")
def _convert_layer_norm(node: Node, context: LoweringContext) -> Operation:
    axis, epsilon = node.get("axis", -1), parse_epsilon(node)
    return lambda x, gamma, beta: F.layer_norm(
        x.movedim(axis, -1), gamma.shape, gamma, beta, epsilon
    ).movedim(-1, axis)


@register_converter("L2Normalization")
def _convert_l2_norm(node: Node, context: LoweringContext) -> Operation:
    axes, epsilon = parse_l2_axes(node, len(context.shapes[node])), parse_epsilon(node)
    return lambda x: x * (x.square().sum(axes, keepdim=True) + epsilon).rsqrt()


@register_converter("LRN")
def _convert_local_response_norm(node: Node, context: LoweringContext) -> Operation:
    alpha, beta, bias = node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("knorm", 2.0)
    return partial(F.local_response_norm, size=node.get_integer("nsize"), alpha=alpha, beta=beta, k=bias)


@register_converter("Pooling")
def _convert_pooling(node: Node, context: LoweringContext) -> Operation:
    rank, kind = _get_spatial_rank(node, context), node.get("pool_type", "max")
    power, axes = node.get("p_value", 1) if kind == "lp" else 1, list(range(2, 2 + rank))
    if node.get("global_pool"):
        reductions: dict[str, Operation] = {"max": torch.amax, "avg": torch.mean, "sum": torch.sum}
        return partial(
            reductions.get(kind, partial(torch.linalg.vector_norm, ord=power)), dim=axes, keepdim=True
        )
    kernel, stride, pad, _ = window = parse_window(node, rank)
    overhang = window.compute_overhang(context.shapes[node.inputs[0]], context.shapes[node])
    pool = partial(
        getattr(F, f"{'max' if kind == 'max' else 'avg'}_pool{rank}d"), kernel_size=kernel, stride=stride
    )
    counts_padding = bool(node.get("count_include_pad", True))
    options = {"count_include_pad": counts_padding} if kind == "avg" else {}
    has_empty_windows = any(extra + p >= k for extra, p, k in zip(overhang, pad, kernel))
    if kind in ("max", "avg") and not has_empty_windows and all(2 * p <= k for p, k in zip(pad, kernel)):
        return partial(pool, padding=pad, ceil_mode=any(overhang), **options)

    symmetric = [p for p in reversed(pad) for _ in range(2)]
    trailing = [width for extra in reversed(overhang) for width in (0, extra)]
    widths, area = np.add(symmetric, trailing).tolist(), math.prod(kernel)

    def pool_padded(x: Tensor) -> Tensor:
        if kind == "max":
            return pool(F.pad(x, widths, value=torch.finfo(x.dtype).min))
        mean = pool(F.pad(x**power, widths))
        if kind != "avg":
            return (mean * area) ** (1 / power)
        counted = F.pad(torch.ones_like(x[:1, :1]), symmetric, value=float(counts_padding))
        return mean / pool(F.pad(counted, trailing))

    return pool_padded


@register_converter(ADAPTIVE_POOL)
def _convert_adaptive_pooling(node: Node, context: LoweringContext) -> Operation:
    size = (context.shapes[node][2], context.shapes[node][3])
    return (
        partial(torch.mean, dim=(2, 3), keepdim=True)
        if size == (1, 1)
        else partial(F.adaptive_avg_pool2d, output_size=size)
    )


@register_converter("_contrib_BilinearResize2D")
def _convert_bilinear_resize(node: Node, context: LoweringContext) -> Operation:
    size, aligns_corners = context.shapes[node][2:], node.get("align_corners", True)
    return lambda x, *like: F.interpolate(x, size, mode="bilinear", align_corners=aligns_corners)


@register_converter("UpSampling")
def _convert_upsampling(node: Node, context: LoweringContext) -> Operation:
    scale, channels = node.get_integer("scale"), context.shapes[node][1]
    if node.get("sample_type") == "bilinear":  # a depthwise deconvolution
        return partial(F.conv_transpose2d, stride=scale, padding=scale // 2, groups=channels)
    if len(node.inputs) > 1:
        raise UnsupportedByTorchError("UpSampling of several feature maps")
    return partial(F.interpolate, scale_factor=scale)
