"""What the passes need to know about MXNet's operators."""

import math

from senet_gluon.graph.ir import Node

RESHAPES = {"Reshape", "Flatten", "expand_dims", "squeeze", "reshape_like"}
EXPANSIONS = {"broadcast_like", "broadcast_to", "broadcast_axis"}
MULTIPLIES = {"broadcast_mul", "elemwise_mul"}
ADDS = {"elemwise_add", "broadcast_add"}
ADAPTIVE_POOL = "_contrib_AdaptiveAvgPooling2D"
# Their output may share its input's memory.
ALIASES = {"_copy", "BlockGrad", "Dropout"}
# Their results and gradients may be in oneDNN's blocked layout.
ONEDNN_LAYERS = {"Convolution", "Deconvolution", "BatchNorm", "Pooling", "Activation", "LRN"}
BROADCASTING = {f"elemwise_{kind}": f"broadcast_{kind}" for kind in ("add", "sub", "mul", "div")}

_ELEMENTWISE = {
    "Activation",
    "LeakyReLU",
    "relu",
    "sigmoid",
    "hard_sigmoid",
    "tanh",
    "clip",
    "_mul_scalar",
    "_div_scalar",
    "_plus_scalar",
    "_minus_scalar",
}


def is_elementwise(node: Node) -> bool:
    """Whether a node applies one function, with no weights, to each value."""
    return node.op in _ELEMENTWISE and len(node.inputs) == 1


_RANGES = {
    "sigmoid": (0, 1),
    "hard_sigmoid": (0, 1),
    "softmax": (0, 1),
    "tanh": (-1, 1),
    "relu": (0, math.inf),
}


def get_value_range(node: Node) -> tuple[float, float]:
    """Bounds on a node's values, from the last function that has any."""
    if node.op in RESHAPES | ALIASES | EXPANSIONS:
        return get_value_range(node.inputs[0])
    if node.op == "clip":
        return node.get_float("a_min"), node.get_float("a_max")
    if node.op in ("_mul_scalar", "_div_scalar", "_plus_scalar") and (scalar := node.get_float("scalar")):
        factor = {"_mul_scalar": scalar, "_div_scalar": 1 / scalar}.get(node.op)
        low, high = sorted(
            end * factor if factor else end + scalar for end in get_value_range(node.inputs[0])
        )
        return low, high
    return _RANGES.get(node.get("act_type", node.op), (-math.inf, math.inf))


def is_random(node: Node, training: bool) -> bool:
    """Whether a node may draw from MXNet's generator."""
    if node.op in ("Dropout", "RNN"):
        rate = node.get("p", 0.5 if node.op == "Dropout" else 0)
        return rate > 0 and (training or node.get("mode") == "always")
    if node.get("act_type") == "rrelu":
        return training
    return node.op == "Custom" or any(word in node.op for word in ("random", "_sample_", "shuffle"))


def is_max_pool(node: Node) -> bool:
    return node.op == "Pooling" and node.get("pool_type", "max") == "max"
