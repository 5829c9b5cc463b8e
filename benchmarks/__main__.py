"""python -m benchmarks [ROW...] [--peers PYTHON]: docs/benchmarks.md has the method and the figures."""

import argparse
import importlib
import os
import platform
import re
import tempfile
from pathlib import Path

from senet_gluon.environment import get_thread_count

QUICK = ["step", "shapes", "inference", "loading", "overhead", "commands"]
SLOW = [
    "accuracy",
    "long_recipe",
    "from_scratch",
    "fine_tuning",
    "labelling",
    "other_data",
    "interruptions",
    "unknown_inputs",
    "audit",
    "other_inputs",
    "random_networks",
    "zoo",
    "int8",
    *("gpu_step", "gpu_other_steps", "gpu_cifar", "gpu_overhead", "gpu_fine_tuning"),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {QUICK}; slow: {SLOW}")
parser.add_argument("--peers", metavar="PYTHON", help="a Python with torch, timm, onnx and scikit-learn")
options = parser.parse_args()
if unknown := set(options.rows) - {*QUICK, *SLOW}:
    parser.error(f"unknown rows: {sorted(unknown)}")

os.environ.update(
    OMP_NUM_THREADS=str(get_thread_count()), ORT_DISABLE_TELEMETRY="1", MXNET_SUBGRAPH_VERBOSE="0"
)
info = Path("/proc/cpuinfo").read_text()
extensions = [name for name in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if name in info]
print(re.findall(r"model name\s*: (.*)", info)[0], *extensions, end=", ")
print(f"{get_thread_count()} threads, Python {platform.python_version()}")
for row in options.rows or QUICK:
    with tempfile.TemporaryDirectory() as temporary_directory:
        importlib.import_module(f"benchmarks.{row}").main(Path(temporary_directory), options.peers)
