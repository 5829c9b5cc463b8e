"""Importing MXNet and GluonCV safely."""

import ctypes
import importlib
import os
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType

from senet_gluon.environment import block_imports, get_thread_count
from senet_gluon.environment.cuda import preload_cuda_libraries
from senet_gluon.errors import SenetError, get_error_summary

__all__ = ["Context", "NDArray", "Tensor", "gluon", "import_gluoncv", "mx", "nn"]


# Left alone, MXNet takes half the cores.
os.environ.setdefault("OMP_NUM_THREADS", str(get_thread_count()))

try:
    preload_cuda_libraries()
    with block_imports("sklearn"):  # MXNet would spend a third of its import on it, for a deprecated class
        import mxnet as mx
except (ImportError, OSError, AttributeError) as error:
    raise SenetError(
        f"MXNet can't be imported: {get_error_summary(error)}. `senet-gluon doctor` explains the fix."
    ) from error

from mxnet import Context, gluon
from mxnet.gluon import nn
from mxnet.ndarray import NDArray

type Tensor = NDArray | mx.sym.Symbol  # a Symbol while hybridizing


def import_gluoncv() -> ModuleType:
    """Import GluonCV, which on its own refuses to load beside torch 2."""
    with block_imports("torch"):
        return importlib.import_module("gluoncv")


@cache
def _pause_openmp() -> Callable[[int], int] | None:
    openmp = ctypes.CDLL("libgomp.so.1") if sys.platform == "linux" else None
    return getattr(openmp, "omp_pause_resource_all", None)  # from GCC 9 on


def release_idle_threads() -> None:
    """End the OpenMP threads that MXNet started for this Python thread, to copy a large array.

    While a process has more OpenMP threads than cores, even idle ones, they all sleep between
    operators instead of spinning. That slows a small network by a quarter.
    """
    if (pause := _pause_openmp()) and os.environ.get("MXNET_ENGINE_TYPE") != "NaiveEngine":
        pause(1)  # omp_pause_soft
