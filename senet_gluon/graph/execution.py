"""Graph execution on MXNet: as one CachedOp, or operator by operator as the reference."""

import ctypes
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from mxnet.ndarray._internal import _imperative_invoke

from senet_gluon.graph.ir import GET_ITEM, VARIABLE, Graph, Node, name_inputs
from senet_gluon.runtime import Context, NDArray, mx, release_idle_threads

# MXNet's Python side isn't thread-safe, even across networks. The other runtimes need no lock.
MXNET_LOCK = threading.RLock()


def run_on_mxnet_thread[T](work: Callable[[], T]) -> T:
    """MXNet leaks several megabytes for each thread that runs a network, so only two threads do."""
    with MXNET_LOCK:
        if threading.current_thread() is threading.main_thread():
            return work()
        return _get_worker_pool(os.getpid()).submit(work).result()


@cache
def _get_worker_pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork leaves threads behind."""
    return ThreadPoolExecutor(1)


def as_list(outputs: NDArray | list[NDArray] | tuple[NDArray, ...]) -> list[NDArray]:
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def create_parameter_arrays(graph: Graph, ctx: Context | None = None) -> dict[str, NDArray]:
    return {name: mx.nd.array(value, ctx, value.dtype) for name, value in graph.get_parameters().items()}


class CachedOpExecutor:
    """A graph as one operator, called with an array for each variable."""

    def __init__(self, graph: Graph) -> None:
        symbol = graph.to_symbol()
        self._names = symbol.list_inputs()
        flags = [
            ("data_indices", [i for i, name in enumerate(self._names) if name in graph.input_shapes]),
            ("param_indices", [i for i, name in enumerate(self._names) if name not in graph.input_shapes]),
        ]
        self._op = mx.nd.CachedOp(symbol, [*flags, ("static_alloc", True), ("static_shape", True)])

    def __call__(self, arrays: Mapping[str, NDArray]) -> list[NDArray]:
        release_idle_threads()
        return as_list(self._op(*(arrays[name] for name in self._names)))


class GraphInterpreter:
    """A graph run as un-hybridized Gluon would run it, so with no memory shared between operators."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._names = graph, graph.compute_unique_names()
        self._last_consumer = {source: node for node in self._names for source in node.inputs}

    def __call__(self, arrays: Mapping[str, NDArray]) -> list[NDArray]:
        results: dict[Node, list[NDArray]] = {}
        for node, name in self._names.items():
            if node.op == VARIABLE:
                results[node] = [arrays[name]]
            elif node.op == GET_ITEM:
                results[node] = [results[node.inputs[0]][node.get_integer("index")]]
            else:
                results[node] = apply_operator(node, [results[source][0] for source in node.inputs])
            for source in set(node.inputs):
                if self._last_consumer[source] is node and source not in self._graph.outputs:
                    del results[source]
        return [results[node][0] for node in self._graph.outputs]


def apply_operator(node: Node, inputs: list[NDArray]) -> list[NDArray]:
    handle = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.NNGetOpHandle(node.op.encode(), ctypes.byref(handle)))
    attrs = {key: value for key, value in node.attrs.items() if not key.startswith("__")}
    return as_list(_imperative_invoke(handle.value, inputs, [*attrs], [*attrs.values()], None, False, False))


class Executable:
    """A graph with its weights, for inference on NumPy batches. A fused graph takes one batch size only."""

    def __init__(self, graph: Graph, ctx: Context | None = None, interpreted: bool = False) -> None:
        self._ctx = ctx or mx.cpu()
        # Fused operators and control flow exist only inside a compiled graph.
        interpreted = interpreted and not any(node.subgraphs for node in graph.sort_topologically())
        with MXNET_LOCK:
            self._arrays = create_parameter_arrays(graph, self._ctx)
            self._program = GraphInterpreter(graph) if interpreted else CachedOpExecutor(graph)

    def __call__(self, *batches: np.ndarray) -> list[np.ndarray]:
        return run_on_mxnet_thread(lambda: self._run(*batches))

    def _run(self, *batches: np.ndarray) -> list[np.ndarray]:
        with self._ctx, mx.autograd.pause():
            outputs = self._program(self._arrays | name_inputs(map(mx.nd.array, batches)))
            return [output.asnumpy() for output in outputs]
