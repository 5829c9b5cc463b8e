"""Converters for operators that only move values."""

import math

import numpy as np

from senet_gluon.backends.onnx.builder import Builder, NotConvertibleError, register_converter
from senet_gluon.graph.attributes import (
    parse_permutation,
    parse_slices,
)
from senet_gluon.graph.execution import apply_operator
from senet_gluon.graph.ir import Node
from senet_gluon.graph.operators import ALIASES, EXPANSIONS, RESHAPES
from senet_gluon.runtime import mx

_END = 2**62


@register_converter(*ALIASES, "make_loss", "MakeLoss")
def _unchanged(onnx: Builder, node: Node, x: str) -> str:
    return x


@register_converter(*RESHAPES)
def _reshape(onnx: Builder, node: Node, x: str, *like: str) -> str:
    if math.prod(onnx.other_shapes[node]) != math.prod(onnx.other_shapes[node.inputs[0]]):
        raise NotConvertibleError("fixed batch size")
    if like and onnx.shapes[node] == onnx.shapes[node.inputs[1]]:
        return onnx.add("Reshape", x, onnx.add("Shape", *like))
    return onnx.reshape_as(x, node)


@register_converter(*EXPANSIONS)
def _expand(onnx: Builder, node: Node, x: str, *like: str) -> str:
    if like and node.get("lhs_axes") is None:
        return onnx.add("Expand", x, onnx.add("Shape", *like))
    if like:
        sizes = [onnx.add_integers([1])] * len(onnx.shapes[node])
        for axis, like_axis in zip(node.get_integers("lhs_axes"), node.get_integers("rhs_axes")):
            sizes[axis] = onnx.add("Gather", onnx.add("Shape", *like), onnx.add_integers([like_axis]))
        return onnx.add("Expand", x, onnx.add("Concat", *sizes, axis=0))
    return onnx.add("Expand", x, onnx.add_integers([max(size, 1) for size in onnx.get_dynamic_shape(node)]))


@register_converter("transpose", "SwapAxis")
def _transpose(onnx: Builder, node: Node, x: str) -> str:
    return onnx.add("Transpose", x, perm=parse_permutation(node, len(onnx.shapes[node])))


@register_converter("Concat")
def _concat(onnx: Builder, node: Node, *parts: str) -> str:
    return onnx.add("Concat", *parts, axis=node.get("dim", 1))


@register_converter("stack")
def _stack(onnx: Builder, node: Node, *parts: str) -> str:
    axis = node.get("axis", 0)
    return onnx.add(
        "Concat", *(onnx.add("Unsqueeze", x, onnx.add_integers([axis])) for x in parts), axis=axis
    )


def _add_slice(onnx: Builder, x: str, ranges: dict[int, slice]) -> str:
    steps = [part.step or 1 for part in ranges.values()]
    first = [0 if step > 0 else -1 for step in steps]
    last = [_END if step > 0 else -_END for step in steps]
    starts = [edge if part.start is None else part.start for part, edge in zip(ranges.values(), first)]
    stops = [edge if part.stop is None else part.stop for part, edge in zip(ranges.values(), last)]
    return onnx.add("Slice", x, *map(onnx.add_integers, (starts, stops, list(ranges), steps)))


@register_converter("slice", "slice_axis")
def _slice(onnx: Builder, node: Node, x: str) -> str:
    return _add_slice(onnx, x, parse_slices(node))


@register_converter("slice_like")
def _slice_like(onnx: Builder, node: Node, x: str, like: str) -> str:
    shared = range(min(len(onnx.shapes[source]) for source in node.inputs))
    axes = onnx.add_integers(np.atleast_1d(node.get("axes", shared)).tolist())
    ends = onnx.add("Gather", onnx.add("Shape", like), axes)
    return onnx.add("Slice", x, onnx.add("Sub", ends, ends), ends, axes)


@register_converter("SliceChannel")
def _split(onnx: Builder, node: Node, x: str) -> list[str]:
    axis, count = node.get("axis", 1), node.get_integer("num_outputs")
    size = onnx.get_dynamic_shape(node.inputs[0])[axis] // count
    if size < 0:
        raise NotConvertibleError("split of the batch")
    parts = [_add_slice(onnx, x, {axis: slice(index * size, (index + 1) * size)}) for index in range(count)]
    return (
        [onnx.reshape(part, onnx.get_dynamic_shape(node)) for part in parts]
        if node.get("squeeze_axis")
        else parts
    )


@register_converter("Pad")
def _pad(onnx: Builder, node: Node, x: str) -> str:
    widths, value = node.get_integers("pad_width"), onnx.add_constant(node.get("constant_value", 0))
    return onnx.add("Pad", x, onnx.add_integers(widths[::2] + widths[1::2]), value, mode=node.attrs["mode"])


@register_converter("tile")
def _tile(onnx: Builder, node: Node, x: str) -> str:
    repeats, rank = list(node.get_integers("reps")), len(onnx.shapes[node])
    for _ in range(rank - len(onnx.shapes[node.inputs[0]])):
        x = onnx.add("Unsqueeze", x, onnx.add_integers([0]))
    return onnx.add("Tile", x, onnx.add_integers([1] * (rank - len(repeats)) + repeats))


@register_converter("repeat")
def _repeat(onnx: Builder, node: Node, x: str) -> str:
    scales = np.ones(len(onnx.shapes[node]))
    scales[node.get("axis", 0)] = node.get_integer("repeats")
    grid = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return onnx.add("Resize", x, "", onnx.add_constant(scales), **grid)


@register_converter("reverse", "Crop", "depth_to_space", "space_to_depth")
def _shuffle_within_each_image(onnx: Builder, node: Node, x: str, *like: str) -> str:
    """Run the operator on the positions of two images, to see where each value goes."""
    onnx.require_fixed_size(node)
    batch, *before = onnx.get_dynamic_shape(node.inputs[0])
    size = math.prod(before)
    if batch == -1:
        positions = mx.nd.arange(2 * size, dtype="float64").reshape(2, *before)
        others = [mx.nd.zeros((2, *onnx.shapes[other][1:]), dtype="float64") for other in node.inputs[1:]]
        moved = apply_operator(node, [positions, *others])[0].asnumpy()
        if len(moved) == 2 and (moved[0] + size == moved[1]).all():
            return onnx.add("Gather", onnx.add("Flatten", x), onnx.add_constant(moved[0], np.int64), axis=1)
    raise NotConvertibleError(f"{node.op} across the batch")
