"""Operator attributes with MXNet's defaults, and operator name tables, shared by the backends."""

from typing import NamedTuple

import numpy as np

from senet_gluon.graph.ir import Node, Shape

# MXNet's names for: equal shapes, broadcasting, a scalar on the right, and a scalar on the left.
_BINARY_OPERATORS = {
    "add": ("elemwise_add", "broadcast_add", "_plus_scalar"),
    "sub": ("elemwise_sub", "broadcast_sub", "_minus_scalar", "_rminus_scalar"),
    "mul": ("elemwise_mul", "broadcast_mul", "_mul_scalar"),
    "div": ("elemwise_div", "broadcast_div", "_div_scalar", "_rdiv_scalar"),
    "pow": ("_power", "broadcast_power", "_power_scalar", "_rpower_scalar"),
    "maximum": ("_maximum", "broadcast_maximum", "_maximum_scalar"),
    "minimum": ("_minimum", "broadcast_minimum", "_minimum_scalar"),
    "eq": ("_equal", "broadcast_equal", "_equal_scalar"),
    "gt": ("_greater", "broadcast_greater", "_greater_scalar"),
    "lt": ("_lesser", "broadcast_lesser", "_lesser_scalar"),
    "ge": ("_greater_equal", "broadcast_greater_equal", "_greater_equal_scalar"),
    "le": ("_lesser_equal", "broadcast_lesser_equal", "_lesser_equal_scalar"),
}
BINARY_OPERATIONS = {name: operation for operation, names in _BINARY_OPERATORS.items() for name in names}
COMPARISONS = ("eq", "gt", "lt", "ge", "le")


class Window(NamedTuple):
    """Of a convolution or a pool, with one value for each spatial axis."""

    kernel: list[int]
    stride: list[int]
    pad: list[int]
    dilation: list[int]

    def compute_overhang(self, input_shape: Shape, output_shape: Shape) -> list[int]:
        """How far a pool's last window extends past the padding."""
        extent = (np.array(output_shape[2:]) - 1) * self.stride + self.kernel
        return np.maximum(extent - input_shape[2:] - self.pad - self.pad, 0).tolist()


def parse_axis_values(node: Node, key: str, default: int, rank: int) -> list[int]:
    return np.broadcast_to(node.get(key, default), rank).tolist()


def parse_window(node: Node, rank: int) -> Window:
    defaults = {"kernel": 1, "stride": 1, "pad": 0, "dilate": 1}
    return Window(*(parse_axis_values(node, key, default, rank) for key, default in defaults.items()))


def parse_reduction_axes(node: Node, rank: int) -> list[int]:
    axes = {int(axis) % rank for axis in np.atleast_1d(node.get("axis", range(rank)))}
    return sorted(set(range(rank)) - axes if node.get("exclude") else axes)


def parse_slices(node: Node) -> dict[int, slice]:
    """By axis, for `slice` and `slice_axis`."""
    if node.op == "slice_axis":
        return {node.get_integer("axis"): slice(node.get("begin"), node.get("end"))}
    begin = node.get_integers("begin")
    return dict(
        enumerate(map(slice, begin, node.get_integers("end"), node.get_integers("step") or (1,) * len(begin)))
    )


def parse_permutation(node: Node, rank: int) -> list[int]:
    """For `transpose` and `SwapAxis`."""
    order = list(range(rank))
    if node.op == "transpose":
        return [order[axis] for axis in node.get("axes", order[::-1])]
    first, second = node.get("dim1", 0), node.get("dim2", 0)
    order[first], order[second] = order[second], order[first]
    return order


def parse_epsilon(node: Node) -> float:
    """The raw operators' defaults differ from those of Gluon's layers."""
    defaults = {"GroupNorm": 1e-5, "LayerNorm": 1e-5, "L2Normalization": 1e-10}
    return float(node.get("eps", defaults.get(node.op, 1e-3)))


def parse_l2_axes(node: Node, rank: int) -> list[int]:
    axes = list(range(1, rank))
    return {"instance": axes, "channel": axes[:1], "spatial": axes[1:]}[node.get("mode", "instance")]
