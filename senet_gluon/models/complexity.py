"""Counting a network's parameters and multiply-accumulate operations."""

import math
from contextlib import ExitStack
from typing import NamedTuple

from senet_gluon.graph.ir import VARIABLE, Graph, Node, Shape, count_macs
from senet_gluon.graph.tracing import (
    Example,
    NotHybridizableError,
    get_example_arrays,
    get_example_shapes,
    iterate_children,
    trace_structure,
)
from senet_gluon.runtime import NDArray, gluon, mx


class Complexity(NamedTuple):
    """`mac_count` is for one sample. `parameter_count` includes frozen weights, but no running statistics."""

    parameter_count: int
    mac_count: int


def compute_complexity(net: gluon.Block, example: Example) -> Complexity:
    """Count the parameters of `net`, and the multiply-accumulates of its convolutions and matrix products.

    `example` is a batch, or a tuple of them. A block that can't be hybridized must be initialized, and
    only its convolution and dense layers are counted.
    """
    try:
        return count_graph_complexity(trace_structure(net, *get_example_shapes(example)))
    except NotHybridizableError:
        return _count_with_hooks(net, get_example_arrays(example))


def count_graph_complexity(graph: Graph) -> Complexity:
    shapes, statistics = graph.infer_shapes(), graph.to_symbol().list_auxiliary_states()
    parameters = [
        node for node in shapes if node.op == VARIABLE and not node.is_data and node.name not in statistics
    ]
    other_count = sum(_count_other_macs(node, shapes) for node in shapes) // graph.input_shape[0]
    return Complexity(
        sum(math.prod(shapes[node]) for node in parameters), sum(count_macs(graph).values()) + other_count
    )


def _count_other_macs(node: Node, shapes: dict[Node, Shape]) -> int:
    if node.op == "Deconvolution":
        return math.prod(shapes[node.inputs[0]]) * math.prod(shapes[node.inputs[1]][1:])
    if node.op in ("dot", "batch_dot", "_linalg_gemm2"):
        inner_axis = (0 if node.op == "dot" else -2) if node.get("transpose_a") else -1
        return math.prod(shapes[node]) * shapes[node.inputs[0]][inner_axis]
    if node.op == "RNN":  # every weight is used once in each time step
        return math.prod(shapes[node][:2]) * math.prod(shapes[node.inputs[1]])
    return 0


def _count_with_hooks(net: gluon.Block, arrays: tuple[NDArray, ...]) -> Complexity:
    counts = []

    def count(layer: gluon.Block, inputs: tuple[NDArray, ...], output: NDArray) -> None:
        is_transposed = getattr(layer, "_op_name", "") == "Deconvolution"
        counts.append((inputs[0] if is_transposed else output).size * math.prod(layer.weight.shape[1:]))

    with ExitStack() as stack, mx.autograd.pause():
        for block in {block for _, block in iterate_children(net)}:
            if isinstance(block, gluon.nn.Dense | gluon.nn.conv_layers._Conv):
                stack.enter_context(block.register_forward_hook(count))
            elif getattr(block, "_active", False):  # a hybridized block calls no hook of its children
                block._active = False
                stack.callback(setattr, block, "_active", True)
        net(*arrays)
    parameters = [
        p for name, p in net.collect_params().items() if not name.endswith(("running_mean", "running_var"))
    ]
    return Complexity(sum(math.prod(p.shape) for p in parameters), sum(counts) // len(arrays[0]))
