"""CPU instruction set detection."""

import os
from functools import cache
from pathlib import Path


@cache
def _read_cpu_flags() -> frozenset[str]:
    """As Linux lists them; elsewhere none."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return frozenset(next((line.split() for line in lines if line.startswith("flags")), ()))


def _onednn_may_use(extension: str) -> bool:
    limit = os.environ.get("DNNL_MAX_CPU_ISA", os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL")).upper()
    return limit == "ALL" or "AMX" in limit or extension in limit


def has_native_bfloat16() -> bool:
    return "avx512_bf16" in _read_cpu_flags() and _onednn_may_use("BF16")


def can_run_bfloat16() -> bool:
    """With AVX-512 alone, oneDNN emulates it, which is slower than float32."""
    return "avx512bw" in _read_cpu_flags() and _onednn_may_use("AVX512_CORE")
