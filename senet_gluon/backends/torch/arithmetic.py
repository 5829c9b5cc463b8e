"""Converters for activations, arithmetic, reductions and random operators."""

from functools import partial, reduce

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
    BINARY_OPERATIONS,
    COMPARISONS,
    parse_reduction_axes,
)
from senet_gluon.graph.ir import Node
from senet_gluon.graph.operators import is_random

_UNARY: dict[str, Operation] = {"softsign": F.softsign, "softrelu": F.softplus, "BlockGrad": torch.detach}
_UNARY |= {"ones_like": torch.ones_like, "zeros_like": torch.zeros_like}
_UNARY |= dict.fromkeys(("_copy", "make_loss", "MakeLoss"), lambda x: x)
for _names in (
    "relu sigmoid tanh exp expm1 log log1p log2 log10 sqrt rsqrt square abs erf sin cos tan floor ceil",
    "sign reciprocal arcsin arccos arctan negative",
):
    _UNARY |= {name: getattr(torch, name) for name in _names.split()}


@register_converter("Activation", *_UNARY)
def _convert_unary(node: Node, context: LoweringContext) -> Operation:
    return _UNARY[node.get("act_type", node.op)]


@register_converter("clip")
def _convert_clip(node: Node, context: LoweringContext) -> Operation:
    return partial(torch.clamp, min=node.get_float("a_min"), max=node.get_float("a_max"))


@register_converter("hard_sigmoid")
def _convert_hard_sigmoid(node: Node, context: LoweringContext) -> Operation:
    alpha, beta = node.get("alpha", 0.2), node.get("beta", 0.5)
    return lambda x: (x * alpha + beta).clamp(0, 1)


def _compute_selu(x: Tensor) -> Tensor:
    """MXNet's gradient for negative inputs is scale * (alpha + output), which is inexact."""
    scale, alpha = 1.0507009873554805, 1.6732632423543772
    output = F.selu(x).detach()
    return output + (x - x.detach()) * scale * torch.where(output > 0, 1, alpha + output)


@register_converter("LeakyReLU")
def _convert_leaky_relu(node: Node, context: LoweringContext) -> Operation:
    kind, slope = node.get("act_type", "leaky"), float(node.get("slope", 0.25))
    low, high = node.get("lower_bound", 0.125), node.get("upper_bound", 0.334)
    if kind == "prelu":
        shape = context.shapes[node.inputs[1]]
        shape = (-1,) + (1,) * (len(context.shapes[node]) - 2) if len(shape) == 1 else shape
        return lambda x, slopes: torch.where(x > 0, x, x * slopes.reshape(shape).to(x.dtype))
    if is_random(node, context.training):
        context.noise_shapes[node] = context.shapes[node]
        return lambda x, noise: torch.where(x > 0, x, x * (low + (high - low) * noise).to(x.dtype))
    operations: dict[str, Operation] = {
        "gelu": F.gelu,
        "selu": _compute_selu,
        "elu": partial(F.elu, alpha=slope),
    }
    return operations.get(
        kind, partial(F.leaky_relu, negative_slope=(low + high) / 2 if kind == "rrelu" else slope)
    )


@register_converter("Dropout")
def _convert_dropout(node: Node, context: LoweringContext) -> Operation:
    if not is_random(node, context.training):
        return lambda x: x
    rate, shared_axes = node.get("p", 0.5), node.get_integers("axes")
    context.noise_shapes[node] = tuple(
        1 if axis in shared_axes else n for axis, n in enumerate(context.shapes[node])
    )
    return lambda x, noise: x * ((noise >= rate) / (1 - rate)).to(x.dtype)


@register_converter("_random_uniform", "_random_uniform_like")
def _convert_uniform(node: Node, context: LoweringContext) -> Operation:
    low, high = node.get("low", 0.0), node.get("high", 1.0)
    context.noise_shapes[node] = context.shapes[node]
    return lambda *inputs: low + (high - low) * inputs[-1]


@register_converter("softmax", "log_softmax", "SoftmaxActivation")
def _convert_softmax(node: Node, context: LoweringContext) -> Operation:
    is_whole_map = (
        node.op == "SoftmaxActivation" and node.get("mode") != "channel" and len(context.shapes[node]) > 2
    )
    if len(node.inputs) > 1 or is_whole_map:
        raise UnsupportedByTorchError(f"{node.op} with lengths, or over a whole feature map")
    axis, temperature = (
        node.get("axis", 1 if node.op == "SoftmaxActivation" else -1),
        node.get("temperature", 1),
    )
    function = torch.log_softmax if node.op == "log_softmax" else torch.softmax
    return lambda x: function(x if temperature == 1 else x / temperature, axis)


@register_converter(*BINARY_OPERATIONS)
def _convert_binary(node: Node, context: LoweringContext) -> Operation:
    name, is_reversed = BINARY_OPERATIONS[node.op], node.op.startswith("_r")
    function = getattr(torch, name)
    if name in COMPARISONS and len(node.inputs) == 2:
        return lambda x, y: function(x, y).to(x.dtype)
    if len(node.inputs) == 2:
        return function
    scalar = node.get_float("scalar")
    if name in ("maximum", "minimum"):
        return partial(
            torch.clamp_min if name == "maximum" else torch.clamp_max,
            **{"min" if name == "maximum" else "max": scalar},
        )
    if is_reversed:
        return lambda x: function(torch.full_like(x, scalar), x)
    return lambda x: function(x, scalar).to(x.dtype)


@register_converter("add_n")
def _convert_add_n(node: Node, context: LoweringContext) -> Operation:
    return lambda *terms: reduce(torch.add, terms)


@register_converter("where")
def _convert_where(node: Node, context: LoweringContext) -> Operation:
    condition_shape = context.shapes[node.inputs[0]]
    shape = condition_shape + (1,) * (len(context.shapes[node]) - len(condition_shape))
    return lambda condition, x, y: torch.where(condition.reshape(shape) != 0, x, y)


@register_converter("Cast")
def _convert_cast(node: Node, context: LoweringContext) -> Operation:
    dtype = getattr(torch, node.attrs["dtype"])
    return lambda x: x.to(dtype).float()


@register_converter("sum", "mean", "max", "min", "prod", "norm")
def _convert_reduction(node: Node, context: LoweringContext) -> Operation:
    axes, shape = parse_reduction_axes(node, len(context.shapes[node.inputs[0]])), context.shapes[node]
    if not axes:  # PyTorch would reduce over every axis
        return lambda x: x
    if node.op == "prod":
        return lambda x: (
            x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1).prod(0).reshape(shape)
        )
    norm = partial(torch.linalg.vector_norm, ord=node.get("ord", 2))
    function = (
        norm if node.op == "norm" else getattr(torch, {"max": "amax", "min": "amin"}.get(node.op, node.op))
    )
    return lambda x: function(x, dim=axes).reshape(shape)


@register_converter("argmax", "argmin")
def _convert_argmax(node: Node, context: LoweringContext) -> Operation:
    function, axis, shape = getattr(torch, node.op), node.get("axis"), context.shapes[node]
    return lambda x: function(x, axis).float().reshape(shape)


@register_converter("dot", "batch_dot", "_linalg_gemm2")
def _convert_matrix_product(node: Node, context: LoweringContext) -> Operation:
    if node.op == "dot" and {len(context.shapes[source]) for source in node.inputs} != {2}:
        raise UnsupportedByTorchError("dot of arrays that aren't matrices")
    transposes_a, transposes_b, alpha = node.get("transpose_a"), node.get("transpose_b"), node.get("alpha", 1)
    return lambda a, b: alpha * ((a.mT if transposes_a else a) @ (b.mT if transposes_b else b))
