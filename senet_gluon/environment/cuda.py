"""NVIDIA GPU discovery, and the libraries of MXNet's CUDA build."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CUDA_SETUP = "run `SENET_GLUON_CUDA=1 scripts/setup` in a clone of senet_gluon"
GPU_SETUP = "run pip install 'senet_gluon[gpu]'"
_OLDEST, _NEWEST = 5.0, 8.9  # the wheel has code for 5.0 to 8.6, which the rest of 8.x can run
_OLDEST_DRIVER = 520  # that of CUDA 11.8, whose compiler writes MXNet's fused operators


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: float
    driver: int

    def find_problem(self, has_cuda_build: bool, is_visible: bool) -> str | None:
        """Why MXNet can't use this GPU, and the fix."""
        if self.capability > _NEWEST:
            return (
                f"{self.name} is too new for MXNet's wheels, which end with compute capability 8.x. "
                f"To train on it, {GPU_SETUP}."
            )
        if self.capability < _OLDEST:
            return f"{self.name} is too old for MXNet's wheels, which start with compute capability 5.0."
        if not has_cuda_build:
            return f"This MXNet is the CPU build, so {self.name} is idle. To use it, {GPU_SETUP}."
        if self.driver < _OLDEST_DRIVER:
            return f"Driver {self.driver} rejects MXNet's fused operators. Install {_OLDEST_DRIVER} or later."
        if not is_visible:
            hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
            cause = (
                "Check the driver" if hidden is None else f"CUDA_VISIBLE_DEVICES is {hidden!r}. Check that"
            )
            return f"MXNet's CUDA build can't see {self.name}. {cause} and, in a container, its GPU settings."
        return None


def list_nvidia_gpus() -> list[GpuInfo]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, text=True).stdout
    rows = re.findall(r"^(.+?), (\d+\.\d+)(?:, (\d+)\S*)?$", output, re.M)
    return [
        GpuInfo(name, float(capability), int(driver or _OLDEST_DRIVER)) for name, capability, driver in rows
    ]


@contextmanager
def enforce_deterministic_cudnn() -> Iterator[None]:
    """cuDNN otherwise picks its algorithms by timing them, and some add in whatever order threads finish."""
    settings = {"MXNET_ENFORCE_DETERMINISM": "1", "MXNET_CUDNN_AUTOTUNE_DEFAULT": "0"}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def has_cuda_build() -> bool:
    """Whether `import mxnet` would load the CUDA build, separately installed or bundled."""
    spec = importlib.util.find_spec("mxnet")
    return bool(spec and spec.origin and any(Path(spec.origin).parents[1].glob("mxnet_cu*")))


def preload_cuda_libraries() -> None:
    """Load NVIDIA's wheels, which are not on the loader's path, ahead of MXNet's CUDA build."""
    if not has_cuda_build():
        return
    # MXNet was built against cuDNN 8.5, and would warn of any later 8.x, though they are compatible.
    os.environ.setdefault("MXNET_CUDNN_LIB_CHECKING", "0")
    root = Path(sysconfig.get_path("purelib"), "nvidia")
    in_dependency_order = (
        "cudart",
        "nvrtc",
        "nvToolsExt",
        "cublasLt",
        "cublas",
        "cufft",
        "curand",
        "cusparse",
        "cusolver",
        "nccl",
        "cudnn",
    )
    for name in in_dependency_order:
        for library in root.glob(f"*/lib/lib{name}.so.*"):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
