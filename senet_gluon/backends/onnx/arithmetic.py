"""Converters for activations, arithmetic and reductions."""

import math

import numpy as np
from onnx import TensorProto, helper

from senet_gluon.backends.onnx.builder import Builder, NotConvertibleError, register_converter
from senet_gluon.graph.attributes import (
    BINARY_OPERATIONS,
    COMPARISONS,
    parse_reduction_axes,
)
from senet_gluon.graph.ir import Node

_UNARY = {
    **{name: name.title() for name in ("relu", "sigmoid", "tanh", "softsign", "exp", "log", "sqrt", "abs")},
    **{name: name.title() for name in ("erf", "sin", "cos", "tan", "floor", "ceil", "sign", "reciprocal")},
    **{"arcsin": "Asin", "arccos": "Acos", "arctan": "Atan", "negative": "Neg", "softrelu": "Softplus"},
}
_BINARY = {"maximum": "Max", "minimum": "Min", "eq": "Equal", "gt": "Greater", "lt": "Less"}
_BINARY |= {"ge": "GreaterOrEqual", "le": "LessOrEqual"}
_REDUCTIONS = {"sum": "Sum", "mean": "Mean", "max": "Max", "min": "Min", "prod": "Prod", "norm": "L2"}


@register_converter("Activation", *_UNARY)
def _unary(onnx: Builder, node: Node, x: str) -> str:
    return onnx.add(_UNARY[node.get("act_type", node.op)], x)


@register_converter("square")
def _square(onnx: Builder, node: Node, x: str) -> str:
    return onnx.add("Mul", x, x)


@register_converter("rsqrt")
def _reciprocal_root(onnx: Builder, node: Node, x: str) -> str:
    return onnx.add("Reciprocal", onnx.add("Sqrt", x))


@register_converter("log2", "log10")
def _logarithm(onnx: Builder, node: Node, x: str) -> str:
    return onnx.add("Div", onnx.add("Log", x), onnx.add_constant(math.log(int(node.op[3:]))))


@register_converter("clip")
def _clip(onnx: Builder, node: Node, x: str) -> str:
    return onnx.add(
        "Clip", x, onnx.add_constant(node.get_float("a_min")), onnx.add_constant(node.get_float("a_max"))
    )


@register_converter("hard_sigmoid")
def _hard_sigmoid(onnx: Builder, node: Node, x: str) -> str:
    return onnx.add("HardSigmoid", x, alpha=float(node.get("alpha", 0.2)), beta=float(node.get("beta", 0.5)))


@register_converter("LeakyReLU")
def _leaky_relu(onnx: Builder, node: Node, x: str, *gradients: str) -> str:
    kind, slope = node.get("act_type", "leaky"), float(node.get("slope", 0.25))
    if kind == "prelu":
        by_channel = [-1] + [1] * (len(onnx.shapes[node]) - 2)
        flat = len(onnx.shapes[node.inputs[1]]) == 1
        return onnx.add("PRelu", x, onnx.reshape(gradients[0], by_channel) if flat else gradients[0])
    if kind == "gelu":
        spread = onnx.add("Erf", onnx.add("Div", x, onnx.add_constant(math.sqrt(2))))
        doubled = onnx.add("Mul", x, onnx.add("Add", spread, onnx.add_constant(1)))
        return onnx.add("Mul", doubled, onnx.add_constant(0.5))
    if kind == "selu":
        return onnx.add("Selu", x)
    if kind == "rrelu":
        slope = (node.get("lower_bound", 0.125) + node.get("upper_bound", 0.334)) / 2
    return onnx.add("Elu" if kind == "elu" else "LeakyRelu", x, alpha=slope)


@register_converter("softmax", "log_softmax")
def _softmax(onnx: Builder, node: Node, x: str, *lengths: str) -> str:
    if lengths:
        raise NotConvertibleError("softmax with lengths")
    if node.get("temperature", 1) != 1:
        x = onnx.add("Div", x, onnx.add_constant(node.get_float("temperature")))
    return onnx.add("Softmax" if node.op == "softmax" else "LogSoftmax", x, axis=node.get("axis", -1))


@register_converter("SoftmaxActivation")
def _softmax_activation(onnx: Builder, node: Node, x: str) -> str:
    if node.get("mode") != "channel" and len(onnx.shapes[node]) > 2:
        raise NotConvertibleError("SoftmaxActivation of a whole map")
    return onnx.add("Softmax", x, axis=1)


@register_converter(*BINARY_OPERATIONS)
def _binary(onnx: Builder, node: Node, *operands: str) -> str:
    operation = BINARY_OPERATIONS[node.op]
    if len(operands) == 1:
        scalar = onnx.add_constant(node.get_float("scalar"))
        operands = (scalar, *operands) if node.op.startswith("_r") else (*operands, scalar)
    result = onnx.add(_BINARY.get(operation, operation.title()), *operands)
    return onnx.add("Cast", result, to=TensorProto.FLOAT) if operation in COMPARISONS else result


@register_converter("add_n")
def _sum_of_many(onnx: Builder, node: Node, *terms: str) -> str:
    return onnx.add("Sum", *terms)


@register_converter("where")
def _where(onnx: Builder, node: Node, condition: str, *choices: str) -> str:
    return onnx.add("Where", onnx.add("Cast", condition, to=TensorProto.BOOL), *choices)


@register_converter("Cast")
def _cast(onnx: Builder, node: Node, x: str) -> str:
    """There and back, so that every value in the model is a float32, like the converters' constants."""
    rounded = onnx.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(node.attrs["dtype"])))
    return onnx.add("Cast", rounded, to=TensorProto.FLOAT)


@register_converter("ones_like", "zeros_like")
def _filled_like(onnx: Builder, node: Node, x: str) -> str:
    return onnx.add("Expand", onnx.add_constant(node.op == "ones_like"), onnx.add("Shape", x))


@register_converter(*_REDUCTIONS)
def _reduction(onnx: Builder, node: Node, x: str) -> str:
    axes = parse_reduction_axes(node, len(onnx.shapes[node.inputs[0]]))
    kind = "L1" if node.get("ord") == 1 else _REDUCTIONS[node.op]
    if kind == "Sum":
        reduced = onnx.add("ReduceSum", x, onnx.add_integers(axes))
    else:
        reduced = onnx.add(f"Reduce{kind}", x, axes=axes)
    return reduced if node.get("keepdims") else onnx.reshape(reduced, onnx.get_dynamic_shape(node))


@register_converter("argmax", "argmin")
def _convert_arg_extremum(onnx: Builder, node: Node, x: str) -> str:
    kind = "ArgMax" if node.op == "argmax" else "ArgMin"
    found = onnx.add(kind, x, axis=node.get("axis", 0), keepdims=int(node.get("keepdims", False)))
    return onnx.add("Cast", found, to=TensorProto.FLOAT)


@register_converter("dot", "batch_dot", "_linalg_gemm2")
def _matrix_product(onnx: Builder, node: Node, *matrices: str) -> str:
    factors = []
    for matrix, source, side in zip(matrices, node.inputs, "ab"):
        *outer, rows, columns = range(len(onnx.shapes[source]))
        flipped = node.get(f"transpose_{side}")
        factors.append(onnx.add("Transpose", matrix, perm=[*outer, columns, rows]) if flipped else matrix)
    product = onnx.add("MatMul", *factors)
    return (
        product
        if node.get("alpha", 1) == 1
        else onnx.add("Mul", product, onnx.add_constant(node.get_float("alpha")))
    )
