"""Inference runtimes and their verification. This module doesn't import MXNet."""

import importlib.util
import math
import os
import queue
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from senet_gluon import equivalence
from senet_gluon.environment import block_imports, get_thread_count, import_extra, log, log_fallback
from senet_gluon.equivalence import Precision
from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.parallel import ordered_map

if TYPE_CHECKING:
    from openvino import InferRequest

    from senet_gluon.runtime import Context

Runtime = Literal["auto", "mxnet", "onnxruntime", "openvino", "torch"]
# From a float32 batch to each of the network's outputs. Safe to call from several threads.
Runner = Callable[..., list[np.ndarray]]


@dataclass(frozen=True)
class InferenceConfig:
    """The runtime, precision and device for inference. `ctx=None` is the device of the weights.

    `parallelize_batches` gives each thread its own batch, which raises throughput and latency.
    """

    runtime: Runtime = "auto"
    precision: Precision = "float32"
    ctx: "Context | None" = None
    parallelize_batches: bool = False

    def __post_init__(self) -> None:
        for name, known in (("runtime", get_args(Runtime)), ("precision", get_args(Precision))):
            if getattr(self, name) not in known:
                raise SenetError(f"Unknown {name} {getattr(self, name)!r}. Use one of: {', '.join(known)}.")
        if self.precision == "bfloat16" and self.runtime not in ("auto", "openvino", "torch"):
            raise SenetError(f"{self.runtime} predicts in float32 only. For bfloat16, use openvino or torch.")
        if self.on_gpu and (self.runtime == "onnxruntime" or self.requests_openvino):
            raise SenetError("On a GPU, predictions run on torch, or on mxnet in float32. Omit the runtime.")

    @property
    def on_gpu(self) -> bool:
        return self.ctx is not None and self.ctx.device_type == "gpu"

    @property
    def block_context(self) -> "Context | None":
        return None if self.runtime == "torch" else self.ctx

    @property
    def requests_openvino(self) -> bool:
        return self.runtime == "openvino" or (self.precision == "bfloat16" and self.runtime != "torch")

    @property
    def uses_openvino(self) -> bool:
        return self.requests_openvino or (self.runtime == "auto" and not has_onnx_runtime())

    @property
    def tolerance(self) -> equivalence.Tolerance:
        return equivalence.BFLOAT16 if self.precision == "bfloat16" else equivalence.OUTPUTS

    @property
    def threads_per_batch(self) -> int:
        return 1 if self.parallelize_batches else get_thread_count()

    def select_batch_size(self, image_shape: tuple[int, ...]) -> int:
        """Large enough to occupy each thread, and small enough for the feature maps to fit its cache."""
        if self.on_gpu:
            return 32 if self.runtime != "torch" else min(256, max(32, 2**21 // math.prod(image_shape[1:])))
        if len(image_shape) == 1:  # cached feature maps, packed into a vector
            return min(32, 4 * self.threads_per_batch)
        return min(32, max(1, self.threads_per_batch * 2**15 // math.prod(image_shape[1:])))


def run_in_batches(run: Runner, size: int, workers: int = 0) -> Runner:
    def run_all(inputs: np.ndarray) -> list[np.ndarray]:
        batches = (inputs[start : start + size] for start in range(0, len(inputs), size))
        results = list(ordered_map(run, batches, workers))
        return [np.concatenate(parts) for parts in zip(*results)]

    return run_all


def pad_to_static_batch_size(build: Callable[[int], Runner], size: int) -> Runner:
    """For a runtime that compiles for one shape: a single image goes alone, and a short batch is padded."""
    build = cache(build)

    def run(inputs: np.ndarray) -> list[np.ndarray]:
        count = len(inputs)
        if 1 < count < size:
            inputs = np.resize(inputs, (size, *inputs.shape[1:]))
        return [output[:count] for output in build(len(inputs))(inputs)]

    return run


class VerifiedRunner:
    """Runs `fast`, after verifying it against the unoptimized graph at each new batch size.

    `unoptimized` creates the reference runner, which copies the weights and is kept only after a mismatch.
    """

    def __init__(
        self,
        fast: Runner,
        unoptimized: Callable[[], Runner],
        tolerance: equivalence.Tolerance,
        max_verified_size: int | None = None,
    ) -> None:
        self._max_verified_size = max_verified_size  # for a runtime that isn't compiled for each batch size
        self._run, self._create_reference, self._tolerance = fast, unoptimized, tolerance
        self._checked_sizes: set[int] = set()
        self._lock = threading.Lock()
        self.fell_back = False

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        sample = inputs[: self._max_verified_size]
        with self._lock:
            if not self.fell_back and len(sample) not in self._checked_sizes:
                self._check(sample)
                self._checked_sizes.add(len(sample))
        return self._run(inputs)

    def _check(self, inputs: np.ndarray) -> None:
        unoptimized = self._create_reference()
        # The caller's batch is one of the two inputs, unless it isn't finite.
        batches = equivalence.generate_random_inputs(inputs.shape)
        if np.isfinite(inputs).all():
            batches[1] = inputs
        try:
            actual = [equivalence.name_outputs(self._run(batch)) for batch in batches]
        except Exception as error:  # each runtime has errors of its own
            problem: object = get_error_summary(error)
        else:
            problem = equivalence.find_mismatch(
                actual, lambda batch: equivalence.name_outputs(unoptimized(batch)), batches, self._tolerance
            )
        if problem:
            report_fallback(problem)
            self._run, self.fell_back = unoptimized, True


def report_fallback(problem: object) -> None:
    log_fallback("Using the unoptimized graph, which is slower", problem)


def has_onnx_runtime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def import_onnx_runtime() -> ModuleType:
    if not has_onnx_runtime():
        raise SenetError(
            "This needs ONNX Runtime, which is not installed. It has no build for Python 3.15: "
            "install senet_gluon on Python 3.14."
        )
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_onnx_runtime_runner(
    model: bytes, weights: Mapping[str, np.ndarray] | None = None, target: InferenceConfig | None = None
) -> Runner:
    """`weights` are those that the model leaves out."""
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = (target or InferenceConfig()).threads_per_batch
    options.log_severity_level = 4  # its errors are raised too
    if weights:
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(value) for value in weights.values()]
        options.add_external_initializers(list(weights), values)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *batches: session.run(None, dict(zip(names, batches)))


def import_openvino() -> ModuleType:
    with block_imports("openvino_telemetry"):  # it runs without that package, and then sends nothing
        return import_extra("openvino", "openvino")


def create_openvino_runner(model: bytes, target: InferenceConfig) -> Runner:
    """It compiles the model once for each set of input shapes."""
    core = import_openvino().Core()
    in_bfloat16 = target.precision == "bfloat16"
    if in_bfloat16 and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        log.info("This processor has no bfloat16, so OpenVINO runs in float32.")
        in_bfloat16 = False
    stream_count = get_thread_count() // target.threads_per_batch
    settings = {
        "INFERENCE_NUM_THREADS": get_thread_count(),
        "INFERENCE_PRECISION_HINT": "bf16" if in_bfloat16 else "f32",
        "NUM_STREAMS": stream_count,
        "ENABLE_CPU_PINNING": False,  # every process would be pinned to the same cores
    }

    @cache
    def create_requests(*shapes: tuple[int, ...]) -> "queue.SimpleQueue[InferRequest]":
        network = core.read_model(model)
        network.reshape(dict(enumerate(map(list, shapes))))
        compiled = core.compile_model(network, "CPU", settings)
        requests: queue.SimpleQueue[InferRequest] = queue.SimpleQueue()
        for _ in range(stream_count):
            requests.put(compiled.create_infer_request())
        return requests

    lock = threading.Lock()

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        with lock:
            requests = create_requests(*(array.shape for array in inputs))
        request = requests.get()
        try:
            return list(request.infer(list(inputs)).to_tuple())
        finally:
            requests.put(request)

    return run


def create_onnx_runner(model: bytes) -> Runner:
    """Run a model at any input shapes, in float32, on the default runtime."""
    return (
        create_onnx_runtime_runner(model)
        if has_onnx_runtime()
        else create_openvino_runner(model, InferenceConfig())
    )


def create_padded_openvino_runner(
    model: bytes, image_shape: tuple[int, ...], target: InferenceConfig
) -> Runner:
    run = create_openvino_runner(model, target)
    return pad_to_static_batch_size(lambda batch_size: run, target.select_batch_size(image_shape))


def compile_onnx(
    model: bytes,
    image_shape: tuple[int, ...],
    target: InferenceConfig,
    tolerance: equivalence.Tolerance | None = None,
) -> Runner:
    """An ONNX export, which was checked on the default runtime when it was written."""
    if target.runtime in ("mxnet", "torch") or target.on_gpu:
        raise SenetError("An ONNX export runs here on the CPU only, on onnxruntime or openvino.")
    run = (
        create_padded_openvino_runner(model, image_shape, target)
        if target.uses_openvino
        else create_onnx_runtime_runner(model)
    )
    if target.precision == "bfloat16" or (target.uses_openvino and has_onnx_runtime()):
        run = VerifiedRunner(run, lambda: create_onnx_runner(model), tolerance or target.tolerance)
    return run_in_batches(run, target.select_batch_size(image_shape))
