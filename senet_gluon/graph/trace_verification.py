"""Verification that a block's traced graph computes what the block's Python code does."""

import copy
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from senet_gluon.equivalence import OUTPUTS, Results, find_mismatch, generate_input_sets, name_outputs
from senet_gluon.errors import SenetError
from senet_gluon.graph.execution import GraphInterpreter
from senet_gluon.graph.ir import Graph, Shape, name_inputs, reduce_batch_size
from senet_gluon.graph.operators import is_random
from senet_gluon.graph.passes.workarounds import find_1d_and_3d_batch_norms
from senet_gluon.graph.tracing import (
    NotHybridizableError,
    attach_values,
    flatten_outputs,
    get_context,
    get_named_parameters,
    iterate_children,
    run_deferred_initialization,
    trace_structure,
)
from senet_gluon.runtime import Context, NDArray, gluon, mx, nn


def require_hybrid_blocks(net: gluon.Block) -> None:
    """A plain Block's `forward` can branch differently on each call, which a graph can't."""
    for _, block in [("", net), *iterate_children(net)]:
        if not isinstance(block, gluon.HybridBlock) and type(block).forward is not nn.Sequential.forward:
            raise NotHybridizableError(f"{type(block).__name__} is not a HybridBlock.")


def trace_and_verify_structure(
    net: gluon.Block, shapes: Sequence[Shape], ctx: Context, training: bool
) -> Graph:
    """`trace_structure`, checked against the block. Weights and random streams are left as they were."""
    with ctx, mx.autograd.pause(train_mode=training), _reject_python_randomness(net):
        graph = trace_structure(net, *shapes)
        if any(is_random(node, training) or node.subgraphs for node in graph.sort_topologically()):
            return graph  # no two runs would agree, or it can't be run step by step
        if training and find_1d_and_3d_batch_norms(graph):
            return graph  # the block itself would crash
        with _substitute_parameter_copies(net, ctx) as arrays:

            def block(*batches: np.ndarray) -> Results:
                return name_outputs(
                    [output.asnumpy() for output in flatten_outputs(net(*map(mx.nd.array, batches)))]
                )

            def traced(*batches: np.ndarray) -> Results:
                outputs = GraphInterpreter(graph)(arrays | name_inputs(map(mx.nd.array, batches)))
                return name_outputs([output.asnumpy() for output in outputs])

            inputs = generate_input_sets(reduce_batch_size(graph).input_shapes.values())
            problem = find_mismatch([traced(*batches) for batches in inputs], block, inputs, OUTPUTS)
    if problem and not problem.is_non_finite:
        raise NotHybridizableError(f"{type(net).__name__} gives other results when hybridized: {problem}.")
    return graph


def trace_and_verify(net: gluon.Block, *shapes: Shape) -> Graph:
    """The block's checked inference graph, with a copy of its present weights."""
    run_deferred_initialization(net, *shapes)
    return attach_values(
        trace_and_verify_structure(net, shapes, get_context(net) or mx.cpu(), training=False), net
    )


def is_mode_independent(net: gluon.Block, *shapes: Shape) -> bool:
    """Whether the block traces to the same graph in training and inference mode."""

    def list_operators(training: bool) -> list[tuple[str, dict[str, str]]]:
        with mx.autograd.pause(train_mode=training), _reject_python_randomness(net):
            return [(node.op, node.attrs) for node in trace_structure(net, *shapes).sort_topologically()]

    try:
        require_hybrid_blocks(net)
        return list_operators(False) == list_operators(True)
    except SenetError:
        return False


@contextmanager
def _substitute_parameter_copies(net: gluon.Block, ctx: Context) -> Iterator[dict[str, NDArray]]:
    """A forward pass can move BatchNorm's statistics, and rearranges weights so that they can't be set."""
    params = {name: param for name, param in get_named_parameters(net).items() if param._data}
    originals = {name: param._data for name, param in params.items()}
    try:
        for param in params.values():
            param._data = [array.copy() for array in param._data]
        yield {name: param.data(ctx) for name, param in params.items()}
    finally:
        for name, param in params.items():
            param._data = originals[name]


@contextmanager
def _reject_python_randomness(net: gluon.Block) -> Iterator[None]:
    """Raise if the block draws from a Python or NumPy generator, after restoring the generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    owned = [
        (block, name, copy.deepcopy(value))
        for _, block in [("", net), *iterate_children(net)]
        for name, value in vars(block).items()
        if isinstance(value, random.Random | np.random.RandomState | np.random.Generator)
    ]

    def get_generator_states() -> bytes:
        generators = [getattr(block, name) for block, name, _ in owned]
        return pickle.dumps([random.getstate(), np.random.get_state(), generators])

    before = get_generator_states()
    try:
        yield
    finally:
        if get_generator_states() != before:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for block, name, generator in owned:
                setattr(block, name, generator)
            raise NotHybridizableError(f"{type(net).__name__} draws random numbers in Python.")
