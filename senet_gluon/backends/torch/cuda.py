"""Everything that runs only on CUDA: transfers, cuDNN settings and CUDA graph capture."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from senet_gluon.runtime import Context


def to_device(context: Context) -> torch.device:
    return torch.device("cuda", context.device_id) if context.device_type == "gpu" else torch.device("cpu")


def stage_for_upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A host tensor that can be copied to `device` without waiting for the queued kernels."""
    tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def configure_cudnn(
    benchmark: bool = False, deterministic: bool = False, allow_tf32: bool = False
) -> AbstractContextManager[None]:
    return torch.backends.cudnn.flags(
        True, benchmark and not deterministic, deterministic=deterministic, allow_tf32=allow_tf32
    )


def capture_graph[T](function: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """Each call replays `function`'s kernels, and overwrites its result. The warmup also runs it."""
    if device.type != "cuda":
        return function
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        function()
    # thread_local, since loader threads and NCCL's watchdog keep running during the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()

    def replay() -> T:
        graph.replay()
        return result

    return replay
