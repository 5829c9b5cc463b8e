"""A trainable network, held as a Gluon block, as a graph, or as both."""

import ctypes
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np
import xxhash

from senet_gluon.backends.compilation import compile_graph
from senet_gluon.backends.runners import InferenceConfig, Runner, run_in_batches
from senet_gluon.data.hashing import hash_pixels
from senet_gluon.environment import log
from senet_gluon.errors import SenetError
from senet_gluon.graph.execution import MXNET_LOCK, as_list, run_on_mxnet_thread
from senet_gluon.graph.head import ends_in_sigmoid
from senet_gluon.graph.ir import Graph, Shape
from senet_gluon.graph.passes.pipelines import PORTABLE, rewrite
from senet_gluon.graph.trace_verification import trace_and_verify
from senet_gluon.graph.tracing import (
    GraphBlock,
    NotHybridizableError,
    get_context,
    iterate_children,
    remove_loss_layer,
)
from senet_gluon.models.architecture import Architecture, describe_architecture, rebuild_network
from senet_gluon.runtime import Context, NDArray, gluon, mx

_PLAIN = (bool, int, float, str, type(None))


class TrainableModel:
    """Once `net` has been accessed, the block may be modified, and the graph is traced again if it is."""

    def __init__(
        self,
        source: gluon.Block | Graph,
        shape: Shape,
        ctx: Context | None = None,
        architecture: Architecture | None = None,
    ) -> None:
        self._architecture = architecture
        self._shape, self._ctx = (1, *shape), ctx
        self._block = None if isinstance(source, Graph) else remove_loss_layer(source)
        self._graph = source if isinstance(source, Graph) else None
        self._shared = self._block is not None
        self._cached_fingerprint: Hashable = None

    @classmethod
    def from_private_block(cls, block: gluon.Block, graph: Graph) -> "TrainableModel":
        """For a block with no other reference, so that predictions needn't check it for changes."""
        weights = cls(graph, graph.input_shape[1:])
        weights._block = block
        return weights

    @property
    def net(self) -> gluon.Block:
        with MXNET_LOCK:
            if self._block is None:
                self._block = self._create_block()
            if not self._shared:
                self._shared, self._cached_fingerprint = True, _compute_fingerprint(self._block)
            return self._block

    def _create_block(self) -> gluon.Block:
        graph, ctx = self.get_graph(), self.get_device()
        own = rebuild_network(self._architecture, graph, ctx) if self._architecture else None
        return own or GraphBlock(rewrite(graph, PORTABLE if ctx.device_type == "gpu" else ()), ctx)

    def get_architecture(self) -> Architecture | None:
        return self._architecture if self._block is None else describe_architecture(self._block)

    def get_version(self) -> Hashable:
        """A value that changes whenever the network does."""
        if not self._shared:
            return None
        with MXNET_LOCK:
            return _compute_fingerprint(self._block)

    def get_graph(self) -> Graph:
        """The network as it is now."""
        with MXNET_LOCK:
            if self._graph is None or self.get_version() != self._cached_fingerprint:
                self._graph = trace_and_verify(self._block, self._shape)
                self._cached_fingerprint = self.get_version()
            return self._graph

    def compute_digest(self) -> int:
        """Of the weights alone."""
        return sum(
            hash_pixels(np.atleast_1d(values)) for values in self.get_graph().get_parameters().values()
        )

    def get_device(self) -> Context:
        return (self._block is not None and get_context(self._block)) or self._ctx or mx.cpu()

    def compile(self, target: InferenceConfig, graph: Graph | None = None) -> Runner:
        """A runner for the network or, on its device, for a graph made from it."""
        if target.runtime != "torch":
            target = replace(target, ctx=self.get_device())
        try:
            if ends_in_sigmoid(self.get_graph()):
                raise SenetError(
                    "The network ends in a sigmoid. Remove it, and pass objective='multi_label'."
                )
            return compile_graph(graph or self.get_graph(), target)
        except NotHybridizableError as error:
            if target.runtime not in ("auto", "mxnet") or target.requests_openvino:
                raise SenetError(f"{error} Use the runtime mxnet, in float32.") from error
            log.info("Running the unoptimized graph: %s", error)
            return run_in_batches(lambda inputs: run_on_mxnet_thread(partial(self._run_block, inputs)), 32)

    def _run_block(self, inputs: np.ndarray) -> list[np.ndarray]:
        assert self._block is not None
        with mx.autograd.pause():
            return [
                output.asnumpy() for output in as_list(self._block(mx.nd.array(inputs, self.get_device())))
            ]


def _compute_fingerprint(net: gluon.Block) -> Hashable:
    """The layers, their plain settings and the weights' bytes. Gluon keeps no record of changes."""
    mx.nd.waitall()  # a backward pass may still be writing BatchNorm's statistics
    digest, layers = xxhash.xxh3_128(), []
    for path, block in [("", net), *iterate_children(net)]:
        settings = [
            item for item in vars(block).items() if isinstance(item[1], _PLAIN) and item[0][:7] != "_cached"
        ]
        layers.append((path, block, *settings, str(getattr(block, "_kwargs", ""))))
        for param in block.params.values():
            if param._data:
                digest.update(_get_buffer(param._data[0]))
    return digest.digest(), tuple(layers), get_context(net)


def _get_buffer(array: NDArray) -> "ctypes.Array[ctypes.c_char] | bytes":
    """On the CPU, without the copy that `asnumpy` makes."""
    if array.context.device_type != "cpu" or array.stype != "default":
        return bytes(array.asnumpy().tobytes())
    address = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return (ctypes.c_char * (array.size * np.dtype(array.dtype).itemsize)).from_address(address.value or 0)
