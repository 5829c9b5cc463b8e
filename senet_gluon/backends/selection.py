"""Choosing the backend and its devices. PyTorch is imported only if it is requested or a GPU needs it."""

import importlib.util
from dataclasses import dataclass
from typing import Literal, get_args

from senet_gluon import devices
from senet_gluon.backends.mxnet.training import MxnetTrainingBackend
from senet_gluon.backends.protocol import TrainingBackend
from senet_gluon.backends.runners import InferenceConfig
from senet_gluon.backends.task import TrainingTask
from senet_gluon.environment import import_extra, log
from senet_gluon.environment.cuda import list_nvidia_gpus
from senet_gluon.errors import SenetError
from senet_gluon.runtime import Context, mx

BackendName = Literal["auto", "mxnet", "torch"]


@dataclass(frozen=True)
class Placement:
    backend: Literal["mxnet", "torch"]
    contexts: list[Context]

    @property
    def block_contexts(self) -> list[Context]:
        return self.contexts if self.backend == "mxnet" else [mx.cpu()]

    @property
    def is_torch_gpu(self) -> bool:
        return self.backend == "torch" and self.contexts[0].device_type == "gpu"

    @property
    def inference_config(self) -> InferenceConfig:
        return InferenceConfig("torch" if self.is_torch_gpu else "auto", ctx=self.contexts[0])


def select_placement(choice: devices.Devices, backend: BackendName = "auto") -> Placement:
    """`auto` is MXNet on the CPU and on the GPUs that it can drive, and PyTorch on the others."""
    if backend not in get_args(BackendName):
        raise SenetError(f"Unknown backend {backend!r}. Use one of: {', '.join(get_args(BackendName))}.")
    is_auto = choice is None or choice == "auto"
    may_use_gpu = is_auto or devices.parse_devices(choice, gpu_count=1)[0].device_type == "gpu"
    if backend == "auto" and may_use_gpu and importlib.util.find_spec("torch") and list_nvidia_gpus():
        backend = "auto" if devices.has_working_gpu() or not _count_torch_gpus() else "torch"
    if backend != "torch":
        return Placement("mxnet", devices.resolve_devices(choice))
    gpu_count = _count_torch_gpus()
    contexts = devices.parse_devices(("gpu" if gpu_count else "cpu") if is_auto else choice, gpu_count)
    if len(contexts) > 1:
        advice = f"To use several, start one process for each: torchrun --nproc-per-node {len(contexts)}"
        if not is_auto and choice != "gpu":
            raise SenetError(f"The torch backend uses one device in each process. {advice}")
        log.info("Using %s only. %s", contexts[0], advice)
    if contexts[0].device_type == "gpu" and contexts[0].device_id >= gpu_count:
        raise SenetError(
            f"There is no {contexts[0]}: PyTorch sees {gpu_count} GPUs. Use --device cpu (ctx='cpu')."
        )
    return Placement("torch", contexts[:1])


def _count_torch_gpus() -> int:
    cuda = import_extra("torch", "gpu").cuda
    return int(cuda.device_count()) if cuda.is_available() else 0


def create_training_backend(placement: Placement, task: TrainingTask) -> TrainingBackend:
    if placement.backend == "mxnet":
        return MxnetTrainingBackend(task)
    from senet_gluon.backends.torch.training import TorchTrainingBackend

    return TorchTrainingBackend(task)
