"""What is installed and what is wrong with it. MXNet is probed in another process, since it may crash."""

import json
import platform
import re
import subprocess
import sys

from senet_gluon.environment import count_usable_cores, get_installed_version, get_thread_count
from senet_gluon.environment.cpu_features import has_native_bfloat16
from senet_gluon.environment.cuda import CUDA_SETUP, has_cuda_build, list_nvidia_gpus

_PACKAGES = (
    "senet_gluon",
    "mxnet",
    "mxnet-cu117",
    "gluoncv",
    "numpy",
    "pillow",
    "onnx",
    "onnxruntime",
    "openvino",
    "mpi4py",
    "torch",
)
_PROBE = """
import json
from senet_gluon.devices import check_device, count_gpus, mx
features = [name for name in ("MKLDNN", "CUDA", "CUDNN") if mx.runtime.Features().is_enabled(name)]
failures = [check_device(mx.gpu(number)) for number in range(count_gpus())]
print(json.dumps([f"{mx.__version__} in {mx.__path__[0]}", features, failures]))
"""


def diagnose_installation() -> tuple[list[str], list[str]]:
    """Facts, and problems with their fixes."""
    versions = {name: get_installed_version(name) for name in _PACKAGES}
    diagnostics = [f"python: {platform.python_version()} on {platform.system()} {platform.machine()}"]
    diagnostics += [f"{name}: {version}" for name, version in versions.items() if version]
    diagnostics.append(f"threads: {get_thread_count()} ({count_usable_cores()} usable cores)")
    problems = []
    if versions["mxnet"] and versions["mxnet-cu117"]:
        problems.append(f"mxnet and mxnet-cu117 overwrite each other. For a clean environment, {CUDA_SETUP}.")
    own_mxnet = next((name for name in ("mxnet", "mxnet-cu117") if versions[name]), None)
    if own_mxnet and not (versions["numpy"] or "").startswith("1."):
        problems.append(
            f"The separately installed {own_mxnet} needs NumPy 1, and takes precedence over the bundled "
            f"MXNet. To use the bundled one, run: pip uninstall {own_mxnet}"
        )
    diagnostics.append(f"bfloat16: {'native' if has_native_bfloat16() else 'no'}")
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    failures: list[str | None] = []
    if probe.returncode:
        problems.append(explain_import_failure(probe.stderr))
    else:
        origin, features, failures = json.loads(probe.stdout.splitlines()[-1])
        diagnostics.append(f"mxnet in use: {origin}")
        diagnostics.append(f"mxnet features: {', '.join(features)}")
        working = [f"gpu:{number}" for number, failure in enumerate(failures) if not failure]
        diagnostics.append(f"devices: {', '.join(['cpu', *working])}")
        problems += [
            f"MXNet can't run on gpu:{number}: {text}." for number, text in enumerate(failures) if text
        ]
    for gpu in list_nvidia_gpus():
        diagnostics.append(f"gpu: {gpu.name}, compute capability {gpu.capability}, driver {gpu.driver}")
        if versions["torch"] and not has_cuda_build():
            check = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
            if (result := subprocess.run(check, capture_output=True, text=True)).returncode:
                problems.append(f"PyTorch can't use {gpu.name}: {result.stderr.strip().splitlines()[-1]}")
        elif problem := gpu.find_problem(has_cuda_build(), is_visible=bool(failures or probe.returncode)):
            problems.append(problem)
    return diagnostics, problems


def explain_import_failure(stderr: str) -> str:
    missing = re.search(r"(lib[\w.+-]+): cannot open shared object", stderr)
    if not missing:
        causes = re.findall(r"^\w*Error: .*", stderr, re.M) or ["it crashed"]
        return (
            f"MXNet can't be imported ({causes[0]}). It needs Python 3.12 or later on x86-64 Linux or "
            "macOS. Install senet_gluon into a new environment."
        )
    library = missing[1]
    if library.startswith(("libgomp", "libquadmath")):
        fix = "Install libgomp1 and libquadmath0 with apt-get, or libgomp and libquadmath with dnf."
    elif library.startswith("libcuda.so"):
        fix = "It comes with NVIDIA's driver. Install that, or use the CPU build."
    elif library.startswith(("libcu", "libnv", "libnccl")):
        fix = f"It is part of CUDA 11. To get it from NVIDIA's wheels, {CUDA_SETUP}."
    elif library.startswith("libarmpl"):
        fix = "Install Arm Performance Libraries, which MXNet's Arm wheel doesn't ship."
    else:
        fix = "Install it with the system's package manager."
    return f"MXNet can't be imported, because {library} is missing. {fix}"
