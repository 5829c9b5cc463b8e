"""Gradient check of a compiled training graph against the unoptimized graph."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from senet_gluon.equivalence import (
    Computation,
    Mismatch,
    Results,
    Tolerance,
    VerificationError,
    find_mismatch,
    generate_input_sets,
    generate_random_inputs,
    name_outputs,
)
from senet_gluon.graph.execution import CachedOpExecutor, GraphInterpreter
from senet_gluon.graph.ir import Graph, name_inputs, op
from senet_gluon.graph.operators import is_random
from senet_gluon.graph.tracing import get_parameter_value
from senet_gluon.runtime import Context, gluon, mx


@dataclass(frozen=True)
class Mode:
    """How a network is being called."""

    ctx: Context
    training: bool
    recording: bool


def verify_gradients(
    rewritten: Graph,
    unoptimized: Graph,
    params: dict[str, gluon.Parameter],
    mode: Mode,
    tolerance: Tolerance,
    create_candidate: Callable[[Graph, Results, list[str]], Computation] | None = None,
) -> None:
    """Raise VerificationError on a mismatch. Both graphs run on parameter copies, without randomness.

    `create_candidate(graph, values, trainable_names)` runs `rewritten` on another library than MXNet.
    """
    graphs = [_remove_randomness(graph, mode.training) for graph in (rewritten, unoptimized)]
    for node in graphs[1].sort_topologically():
        if is_random(node, mode.training):
            raise VerificationError(f"its {node.op} operator can't be verified")
    used = {node.name for node in unoptimized.sort_topologically()}
    values = {name: _get_nonzero_values(param) for name, param in params.items() if name in used}
    trained = [name for name in values if mode.recording and params[name].grad_req != "null"]

    def compare_on(inputs: list[tuple[np.ndarray, ...]]) -> Mismatch | None:
        run = (
            create_candidate(graphs[0], values, trained)
            if create_candidate
            else _create_gradient_function(CachedOpExecutor(graphs[0]), values, trained, mode)
        )
        actual = [run(*batches) for batches in inputs]
        del run  # it holds every map, and so will the reference
        return find_mismatch(
            actual,
            _create_gradient_function(GraphInterpreter(graphs[1]), values, trained, mode),
            inputs,
            tolerance,
        )

    # Rounding can flip a ReLU's sign on one input and change a small gradient. A defect fails on all.
    inputs = generate_input_sets(unoptimized.input_shapes.values())
    for factor in (1, -1, 0.7):
        if not (mismatch := compare_on([tuple(factor * x for x in batches) for batches in inputs])):
            return
    raise VerificationError(str(mismatch))


def _create_gradient_function(
    program: CachedOpExecutor | GraphInterpreter, values: Results, trained: list[str], mode: Mode
) -> Computation:
    arrays = {name: mx.nd.array(value, mode.ctx, value.dtype) for name, value in values.items()}
    for name in trained:
        arrays[name].attach_grad()

    def step(*batches: np.ndarray) -> Results:
        inputs = name_inputs(mx.nd.array(batch, mode.ctx) for batch in batches)
        for x in inputs.values():
            x.attach_grad()
        scope = mx.autograd.record if mode.recording else mx.autograd.pause
        with mode.ctx, scope(train_mode=mode.training):
            outputs = program(arrays | inputs)
        results = name_outputs([output.asnumpy() for output in outputs])
        if mode.recording:
            seeds = [mx.nd.array(generate_random_inputs(y.shape, 1)[0], mode.ctx, y.dtype) for y in outputs]
            mx.autograd.backward(outputs, seeds, train_mode=mode.training)
            results |= {f"the gradient of {name}": x.grad.asnumpy() for name, x in inputs.items()}
        return results | {f"the gradient of {name}": arrays[name].grad.asnumpy() for name in trained}

    return step


def _get_nonzero_values(param: gluon.Parameter) -> np.ndarray:
    """An all-zero weight would zero the gradients of all earlier layers."""
    value = get_parameter_value(param)
    if param.grad_req != "null" and not value.any():
        value = 0.02 * generate_random_inputs(value.shape, 1)[0]
    return value


def _remove_randomness(graph: Graph, training: bool) -> Graph:
    """MXNet's generator can't be saved and put back, so a check must not touch it."""
    graph = graph.copy()
    for node in graph.sort_topologically():
        if not is_random(node, training):
            continue
        if node.op in ("Dropout", "RNN"):
            node.attrs["p"] = "0"
        elif node.op == "LeakyReLU":
            node.attrs["act_type"] = "leaky"
        elif node.op.startswith("_random_") and node.inputs:
            node.replace_with(op("ones_like", "", node.inputs[0]))
        elif node.op.startswith("_random_"):
            node.replace_with(op("_ones", "", shape=node.get("shape", (1,)), dtype="float32"))
    return graph
