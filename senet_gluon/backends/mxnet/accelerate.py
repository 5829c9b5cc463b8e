"""Training a network through its rewritten graph, once that has been checked."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from senet_gluon import equivalence
from senet_gluon.environment import log, log_fallback
from senet_gluon.environment.cpu_features import can_run_bfloat16
from senet_gluon.equivalence import Precision, VerificationError
from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.graph.execution import CachedOpExecutor, GraphInterpreter
from senet_gluon.graph.gradient_verification import Mode, verify_gradients
from senet_gluon.graph.ir import Graph, Shape, name_inputs, reduce_batch_size
from senet_gluon.graph.operators import is_random
from senet_gluon.graph.passes import pipelines
from senet_gluon.graph.trace_verification import require_hybrid_blocks, trace_and_verify_structure
from senet_gluon.graph.tracing import (
    Example,
    GraphBlock,
    NotHybridizableError,
    get_example_shapes,
    get_named_parameters,
    nest_outputs,
    remove_loss_layer,
    run_deferred_initialization,
    trace,
    trace_structure,
)
from senet_gluon.runtime import Context, NDArray, Tensor, gluon, mx

Shapes = tuple[Shape, ...]
# A check costs several steps, so inputs that keep changing their shape run unoptimized.
_MAX_CACHED_GRAPH_COUNT = 32


@dataclass(frozen=True, eq=False)
class _ExecutionPlan:
    graph: Graph
    compiled: bool


class Accelerated(gluon.HybridBlock):
    """Runs `net` on its own Parameters: compiled where that gives the same results, else unoptimized."""

    def __init__(self, net: gluon.Block, *shapes: Shape, precision: Precision = "float32") -> None:
        super().__init__(prefix="")
        self.precision = resolve_precision(precision)
        run_deferred_initialization(net, *shapes)
        # Not as an attribute, or Gluon would adopt it as a child and change its hybridization.
        object.__setattr__(self, "_net", net)
        self._shapes, self._parameters = shapes, get_named_parameters(net)
        self._plans: dict[tuple[Shapes, str, bool, bool], _ExecutionPlan | None] = {}
        # Each compiled program owns memory for all its maps, so only the latest is kept.
        self._programs: dict[
            tuple[Context, bool], tuple[_ExecutionPlan, CachedOpExecutor | GraphInterpreter]
        ] = {}
        self._structures: dict[tuple[bool, int], Graph | None] = {}
        self._verified: set[Hashable] = set()
        self.fell_back = False

    def forward(self, *inputs: Tensor) -> Tensor:
        if not all(isinstance(x, NDArray) and x.dtype == np.float32 for x in inputs):
            return self._net(*inputs)
        shapes = tuple(x.shape for x in inputs)
        mode = Mode(inputs[0].context, mx.autograd.is_training(), mx.autograd.is_recording())
        key = (shapes, mode.ctx.device_type, mode.training, mode.recording)
        if key not in self._plans and len(self._plans) < _MAX_CACHED_GRAPH_COUNT:
            self._plans[key] = self._create_plan(shapes, mode)
        plan = self._plans.get(key)
        if plan is None:
            return self._net(*inputs)
        slot = (mode.ctx, mode.recording)
        if slot not in self._programs or self._programs[slot][0] is not plan:
            self._programs[slot] = (
                plan,
                CachedOpExecutor(plan.graph) if plan.compiled else GraphInterpreter(plan.graph),
            )
        arrays = {name: param.data(mode.ctx) for name, param in self._parameters.items() if param._data}
        with mode.ctx:
            outputs = self._programs[slot][1](arrays | name_inputs(inputs))
        return nest_outputs(outputs, plan.graph.nesting)

    def _create_plan(self, shapes: Shapes, mode: Mode) -> _ExecutionPlan | None:
        """The graph to run, or None to call the block itself."""
        if self._get_structure(mode.training, shapes, mode.ctx) is None:
            return None
        with mode.ctx, mx.autograd.pause(train_mode=mode.training):
            unoptimized = trace_structure(self._net, *shapes)
        on_cpu = mode.ctx.device_type == "cpu"
        if mode.training and on_cpu:
            unoptimized = pipelines.rewrite(unoptimized, pipelines.TRAINABLE)
        elif mode.recording and on_cpu:
            unoptimized = pipelines.rewrite(unoptimized, pipelines.SALIENCY)
        passes = pipelines.CPU_TRAINING if on_cpu else pipelines.GPU_TRAINING
        tolerance = equivalence.GRADIENTS if mode.recording else equivalence.OUTPUTS
        passes = passes if mode.recording or not on_cpu else ()
        try:
            rewritten = self._rewrite_and_verify(unoptimized, passes, mode, tolerance)
        except Exception as error:  # the unoptimized graph is unaffected by any such error
            self._fall_back(get_error_summary(error))
            has_control_flow = any(node.subgraphs for node in unoptimized.sort_topologically())
            return None if has_control_flow else _ExecutionPlan(unoptimized, compiled=False)
        # The float32 passes are verified first, since bfloat16's tolerance is too loose for them.
        if self.precision == "bfloat16" and on_cpu and mode.recording and mode.training:
            try:
                rewritten = self._rewrite_and_verify(
                    unoptimized, (*passes, *pipelines.BFLOAT16), mode, equivalence.BFLOAT16_STEP
                )
            except (VerificationError, mx.MXNetError) as error:
                log_fallback(
                    "Training in float32, since bfloat16 failed verification", get_error_summary(error)
                )
        return _ExecutionPlan(rewritten, compiled=True)

    def _rewrite_and_verify(
        self,
        unoptimized: Graph,
        passes: Sequence[pipelines.Pass],
        mode: Mode,
        tolerance: equivalence.Tolerance,
    ) -> Graph:
        """The passes are verified at a reduced batch size, which stands for all larger ones."""
        reduced = reduce_batch_size(unoptimized)
        key = (reduced.input_shape, reduced.other_inputs, mode, tolerance)
        if key not in self._verified:
            verify_gradients(pipelines.rewrite(reduced, passes), reduced, self._parameters, mode, tolerance)
            self._verified.add(key)
        return pipelines.rewrite(unoptimized, passes)

    def _get_structure(self, training: bool, shapes: Shapes, ctx: Context) -> Graph | None:
        """The block's graph in one mode, if a graph can stand for it."""
        key = (training, len(shapes))
        if key not in self._structures:
            try:
                require_hybrid_blocks(self._net)
                self._structures[key] = trace_and_verify_structure(self._net, shapes, ctx, training)
            except NotHybridizableError as error:
                self._fall_back(str(error))
                self._structures[key] = None
        return self._structures[key]

    def _fall_back(self, reason: str) -> None:
        if not self.fell_back:
            log_fallback("Using the unoptimized graph, which is slower", reason)
        self.fell_back = True

    def draws_random_numbers(self, ctx: Context) -> bool:
        """False only if nothing in a training step can, as dropout does."""
        graph = self._get_structure(True, self._shapes, ctx)
        return graph is None or any(is_random(node, training=True) for node in graph.sort_topologically())

    def collect_params(self, select: str | None = None) -> gluon.ParameterDict:
        return self._net.collect_params(select)

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, gluon.Parameter]:
        """Files from save_parameters fit the wrapped network too."""
        return self._net._collect_params_with_prefix(prefix)

    def export(self, path: str, epoch: int = 0, remove_amp_cast: bool = True) -> None:
        """Export the unoptimized graph, which takes any batch size."""
        with mx.cpu(), mx.autograd.pause():
            graph = pipelines.rewrite(trace(self._net, *self._shapes), pipelines.PORTABLE)
            plain = GraphBlock(graph)
            plain(*map(mx.nd.zeros, self._shapes))
            plain.export(path, epoch, remove_amp_cast)


def resolve_precision(precision: str) -> Precision:
    if precision not in get_args(Precision):
        raise SenetError(f"Unknown precision {precision!r}. Use float32 or bfloat16.")
    if precision == "bfloat16" and not can_run_bfloat16():
        log.warning("This processor has no bfloat16, so training is in float32.")
        return "float32"
    return "bfloat16" if precision == "bfloat16" else "float32"


def accelerate(
    net: gluon.HybridBlock, example: Example, *, precision: Precision = "float32"
) -> gluon.HybridBlock:
    """A block with `net`'s Parameters, outputs and gradients that trains faster on CPU."""
    shapes = get_example_shapes(example)
    fast = Accelerated(remove_loss_layer(net), *shapes, precision=precision)
    with mx.autograd.pause():
        trace_structure(fast._net, *shapes)  # a network that has no graph at all is refused now
    return fast
