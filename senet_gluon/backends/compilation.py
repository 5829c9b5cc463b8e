"""Compiling a graph into a verified runner."""

from collections.abc import Sequence
from functools import partial

from senet_gluon import equivalence
from senet_gluon.backends import runners
from senet_gluon.backends.runners import (
    InferenceConfig,
    Runner,
    VerifiedRunner,
    pad_to_static_batch_size,
    run_in_batches,
)
from senet_gluon.environment import get_thread_count, log
from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.graph.execution import MXNET_LOCK, Executable
from senet_gluon.graph.ir import Graph
from senet_gluon.graph.operators import is_random
from senet_gluon.graph.passes import pipelines
from senet_gluon.runtime import mx


class WrongRuntimeError(SenetError):
    pass


def compile_graph(graph: Graph, target: InferenceConfig) -> Runner:
    """A float graph on the target's runtime. It takes any number of images."""
    is_torch = target.runtime == "torch"
    unoptimized = partial(Executable, graph, None if is_torch else target.ctx, interpreted=True)
    fast = _compile_optimized(graph, target)
    run = (
        unoptimized()
        if fast is None
        else VerifiedRunner(fast, unoptimized, target.tolerance, 2 if is_torch else None)
    )
    workers = get_thread_count() if target.parallelize_batches else 0
    return run_in_batches(run, target.select_batch_size(graph.input_shape[1:]), workers)


def _compile_optimized(graph: Graph, target: InferenceConfig) -> Runner | None:
    if any(is_random(node, training=False) for node in graph.sort_topologically()):
        return None  # its outputs are random, so they can't be verified
    if target.runtime == "torch":
        from senet_gluon.backends.torch.inference import TorchRunner

        with MXNET_LOCK:
            rewritten = pipelines.rewrite_for_inference(graph)
            return TorchRunner(rewritten, target.ctx or mx.cpu(), target.precision == "bfloat16")
    if target.requests_openvino:  # a missing runtime is an error, not a reason to fall back
        runners.import_openvino()
    elif target.runtime == "onnxruntime":
        runners.import_onnx_runtime()
    try:
        with MXNET_LOCK:
            return _compile_for_runtime(pipelines.rewrite_for_inference(graph), target)
    except WrongRuntimeError:
        raise
    except Exception as error:  # the unoptimized graph is unaffected by any such error
        runners.report_fallback(get_error_summary(error))
        return None


def _compile_for_mxnet(
    graph: Graph, target: InferenceConfig, passes: Sequence[pipelines.Pass] = ()
) -> Runner:
    """MXNet plans its memory for one shape, and a fused operator can take no other."""

    def build(batch: int) -> Runner:
        with MXNET_LOCK:
            return Executable(pipelines.rewrite(graph.copy(batch), passes), target.ctx)

    return pad_to_static_batch_size(build, target.select_batch_size(graph.input_shape[1:]))


def _compile_for_runtime(graph: Graph, target: InferenceConfig) -> Runner:
    if target.runtime == "mxnet" or target.on_gpu:
        return _compile_for_mxnet(graph, target)
    from senet_gluon.backends.onnx import NotConvertibleError, to_onnx, to_onnx_with_external_data

    try:
        if target.uses_openvino:
            return runners.create_padded_openvino_runner(to_onnx(graph), graph.input_shape[1:], target)
        return runners.create_onnx_runtime_runner(*to_onnx_with_external_data(graph), target)
    except NotConvertibleError as error:
        if target.runtime != "auto" or target.requests_openvino:
            raise WrongRuntimeError(f"{error} Use the runtime mxnet, in float32.") from error
        log.info("%s It runs on MXNet.", error)
        return _compile_for_mxnet(graph, target)


def compile_int8(graph: Graph, target: InferenceConfig) -> Runner:
    """A quantized symbol. The runtime mxnet runs it exactly as it was stored."""
    if target.runtime not in ("auto", "mxnet") or target.requests_openvino or target.on_gpu:
        raise SenetError("An int8 symbol runs on MXNet's CPU build only. Omit the runtime and the device.")
    stored = partial(_compile_for_mxnet, graph, target)
    run = (
        stored()
        if target.runtime == "mxnet"
        else VerifiedRunner(stored(pipelines.INT8_PREDICTION), stored, equivalence.INT8)
    )
    return run_in_batches(run, target.select_batch_size(graph.input_shape[1:]))
