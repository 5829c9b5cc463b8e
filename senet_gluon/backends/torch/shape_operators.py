"""Converters for operators that only move values. Output shapes come from MXNet's shape inference."""

from functools import partial

import torch
import torch.nn.functional as F

from senet_gluon.backends.torch.registry import (
    LoweringContext,
    Operation,
    UnsupportedByTorchError,
    register_converter,
)
from senet_gluon.graph.attributes import (
    parse_permutation,
    parse_slices,
)
from senet_gluon.graph.ir import Node
from senet_gluon.graph.operators import EXPANSIONS, RESHAPES


@register_converter(*RESHAPES)
def _convert_reshape(node: Node, context: LoweringContext) -> Operation:
    shape = context.shapes[node]
    return lambda x, *like: x.reshape(shape)


@register_converter(*EXPANSIONS)
def _convert_expand(node: Node, context: LoweringContext) -> Operation:
    shape = context.shapes[node]
    return lambda x, *like: x.expand(shape)


@register_converter("transpose", "SwapAxis")
def _convert_transpose(node: Node, context: LoweringContext) -> Operation:
    return partial(torch.permute, dims=parse_permutation(node, len(context.shapes[node])))


@register_converter("Concat", "stack")
def _convert_concat(node: Node, context: LoweringContext) -> Operation:
    function, axis = (
        (torch.cat, node.get("dim", 1)) if node.op == "Concat" else (torch.stack, node.get("axis", 0))
    )
    return lambda *inputs: function(inputs, axis)


@register_converter("slice", "slice_axis")
def _convert_slice(node: Node, context: LoweringContext) -> Operation:
    input_shape = context.shapes[node.inputs[0]]
    slices = [slice(None)] * len(input_shape)
    reversed_axes: list[int] = []
    for axis, requested in parse_slices(node).items():
        indices = range(input_shape[axis])[requested]
        if indices.step < 0:  # PyTorch has no negative steps
            indices, reversed_axes = indices[::-1], [*reversed_axes, axis]
        slices[axis] = slice(indices.start, indices.stop, indices.step)
    index = tuple(slices)
    return (lambda x: x[index].flip(reversed_axes)) if reversed_axes else (lambda x: x[index])


@register_converter("slice_like", "Crop")
def _convert_crop(node: Node, context: LoweringContext) -> Operation:
    input_shape, shape = context.shapes[node.inputs[0]], context.shapes[node]
    starts = [0, 0, *node.get("offset", (0, 0)), 0]
    if node.get("center_crop"):
        starts = [(before - after) // 2 for before, after in zip(input_shape, shape)]
    index = tuple(slice(start, start + size) for start, size in zip(starts, shape))
    return lambda x, *like: x[index]


@register_converter("SliceChannel")
def _convert_split(node: Node, context: LoweringContext) -> Operation:
    axis, count, shape = node.get("axis", 1), node.get_integer("num_outputs"), context.shapes[node]
    return lambda x: tuple(chunk.reshape(shape) for chunk in x.chunk(count, axis))


@register_converter("pick")
def _convert_pick(node: Node, context: LoweringContext) -> Operation:
    axis, shape = node.get("axis", -1), context.shapes[node]
    if node.get("mode", "clip") != "clip":
        raise UnsupportedByTorchError("pick with mode wrap")
    index_shape = list(context.shapes[node.inputs[0]])
    largest, index_shape[axis] = index_shape[axis] - 1, 1
    return lambda x, indices: x.gather(axis, indices.long().clamp(0, largest).reshape(index_shape)).reshape(
        shape
    )


@register_converter("one_hot")
def _convert_one_hot(node: Node, context: LoweringContext) -> Operation:
    depth, on, off = node.get_integer("depth"), node.get("on_value", 1.0), node.get("off_value", 0.0)
    return lambda x: off + (on - off) * (x[..., None] == torch.arange(depth, device=x.device)).float()


@register_converter("Pad")
def _convert_pad(node: Node, context: LoweringContext) -> Operation:
    widths, mode = node.get_integers("pad_width"), node.attrs["mode"].replace("edge", "replicate")
    by_last_axis = [width for start in range(len(widths) - 2, 3, -2) for width in widths[start : start + 2]]
    return partial(
        F.pad,
        pad=by_last_axis,
        mode=mode,
        value=node.get("constant_value", 0.0) if mode == "constant" else None,
    )


@register_converter("tile")
def _convert_tile(node: Node, context: LoweringContext) -> Operation:
    return partial(torch.tile, dims=node.get_integers("reps"))


@register_converter("repeat")
def _convert_repeat(node: Node, context: LoweringContext) -> Operation:
    count, axis, shape = node.get_integer("repeats"), node.get("axis", -1), context.shapes[node]
    axis %= len(context.shapes[node.inputs[0]])
    return lambda x: torch.stack([x] * count, axis + 1).reshape(shape)


@register_converter("reverse")
def _convert_reverse(node: Node, context: LoweringContext) -> Operation:
    return partial(torch.flip, dims=node.get_integers("axis"))


@register_converter("depth_to_space", "space_to_depth")
def _convert_block_rearrangement(node: Node, context: LoweringContext) -> Operation:
    size, shape = node.get_integer("block_size"), context.shapes[node]
    count, _, height, width = context.shapes[node.inputs[0]]
    if node.op == "depth_to_space":
        return lambda x: (
            x.reshape(count, size, size, -1, height, width).permute(0, 3, 4, 1, 5, 2).reshape(shape)
        )
    return lambda x: (
        x.reshape(count, -1, shape[2], size, shape[3], size).permute(0, 3, 5, 1, 2, 4).reshape(shape)
    )
