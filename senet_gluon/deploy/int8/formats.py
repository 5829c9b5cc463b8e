"""What differs between int8 as a symbol and int8 as ONNX."""

import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from senet_gluon.backends.compilation import compile_int8
from senet_gluon.backends.runners import (
    InferenceConfig,
    Runner,
    compile_onnx,
    create_onnx_runtime_runner,
    import_onnx_runtime,
    pad_to_static_batch_size,
)
from senet_gluon.classifier.manifest import Kind, Manifest
from senet_gluon.deploy.float_formats import convert_to_onnx
from senet_gluon.deploy.int8.calibration import ActivationObserver, correct_bias
from senet_gluon.errors import SenetError
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.ir import VARIABLE, Graph, Node, op, parameter
from senet_gluon.graph.passes import pipelines
from senet_gluon.graph.passes.fusion import fuse_for_int8, is_grouped
from senet_gluon.graph.se_blocks import find_se_blocks, is_feature_map
from senet_gluon.graph.serialization import deserialize, serialize
from senet_gluon.runtime import mx

CALIBRATION_BATCH = 4


class Format(ABC):
    """`graph` is in float. `layers` are its convolutions that could be in int8, and `maps` need a range."""

    kind: Kind
    weight_levels: int  # on each side of zero
    graph: Graph
    layers: list[Node]
    maps: list[Node]

    def create_activation_runner(self) -> Runner:
        maps = self.graph.with_outputs(self.maps)
        return pad_to_static_batch_size(lambda batch: Executable(maps.copy(batch)), CALIBRATION_BATCH)

    def quantize(self, layers: Sequence[Node], observers: dict[str, ActivationObserver]) -> list[bytes]:
        """The export's files, with those layers in int8."""
        graph, names = self.graph.copy(), {layer.name for layer in layers}
        for layer in graph.sort_topologically():
            if layer.name in names and len(layer.inputs) > 2 and layer.inputs[2].value is not None:
                weight, bias = layer.inputs[1:3]
                corrected = correct_bias(
                    weight.array, bias.array, observers[layer.inputs[0].name], self.weight_levels
                )
                layer.inputs[2] = parameter(bias.name, corrected)
        return self._convert(graph, names, observers)

    @abstractmethod
    def _convert(
        self, graph: Graph, layers: set[str], observers: dict[str, ActivationObserver]
    ) -> list[bytes]: ...

    @abstractmethod
    def get_runner(self, contents: list[bytes]) -> Runner:
        """Runs the files as their own runtime would."""


class Symbol(Format):
    kind, weight_levels = "int8", 127

    def __init__(self, portable: Graph, manifest: Manifest) -> None:
        if not mx.runtime.Features().is_enabled("MKLDNN"):
            raise SenetError("An int8 symbol needs an MXNet built with oneDNN. Use --format onnx.")
        self.graph = pipelines.rewrite(portable, pipelines.INT8_EXPORT)
        shapes, consumers = self.graph.infer_shapes(), self.graph.find_consumers()
        fused = [node for node in shapes if node.op == "_sg_mkldnn_conv" and len(shapes[node]) == 4]
        # An int8 add needs its requantization fused in, which a grouped convolution can't have.
        self.layers = [
            n
            for n in fused
            if is_feature_map(shapes[n.inputs[0]]) and not (is_grouped(n) and n.get("with_sum"))
        ]
        maps = [node for node in shapes if (node.op != VARIABLE or node.is_data) and len(shapes[node]) == 4]
        self.maps = [node for node in maps if set(fused) & {node, *consumers[node]}]

    def _convert(
        self, graph: Graph, layers: set[str], observers: dict[str, ActivationObserver]
    ) -> list[bytes]:
        from mxnet.contrib import quantization

        params = {name: mx.nd.array(value) for name, value in graph.get_parameters().items()}
        # Max pooling is exact in int8, and is converted only where its input is int8 already.
        operators = [node for node in graph.sort_topologically() if node.op != VARIABLE]
        excluded = [
            node.name for node in operators if node.name not in layers and node.get("pool_type") != "max"
        ]
        symbol, _, _, collector = quantization.quantize_graph(
            graph.to_symbol(),
            params,
            {},
            excluded_sym_names=excluded,
            calib_mode="naive",
            quantized_dtype="auto",
            quantize_mode="smart",
            quantize_granularity="channel-wise",
        )
        for name in collector.include_layer:
            collector.min_max_dict[name] = self._get_limits(observers[name.removesuffix("_output")])
        symbol, arrays, _ = quantization.calib_graph(symbol, params, {}, collector, "naive", logger=None)
        values = graph.get_parameters() | {name: array.asnumpy() for name, array in arrays.items()}
        return serialize(
            pipelines.rewrite(Graph.from_symbol(symbol, values, graph.input_shape), [fuse_for_int8])
        )

    @staticmethod
    def _get_limits(observers: ActivationObserver) -> tuple[float, float]:
        """Unsigned maps use 7 of their 8 bits: with all 8, the multiply saturates on CPUs without VNNI."""
        high = max(map(abs, observers.compute_limits(255 if observers.signed else 127)))
        return (-high, high) if observers.signed else (0.0, 2 * high)

    def get_runner(self, contents: list[bytes]) -> Runner:
        return compile_int8(deserialize(contents, self.graph.input_shape), InferenceConfig("mxnet"))


class Onnx(Format):
    """Weights use 7 bits, so that the multiplication doesn't saturate on CPUs without VNNI."""

    kind, weight_levels = "int8_onnx", 64

    def __init__(self, portable: Graph, manifest: Manifest) -> None:
        import_onnx_runtime()  # its quantizer writes the file
        self.graph, self._manifest = portable.copy(), manifest
        shapes = self.graph.infer_shapes()
        self.layers = [
            node
            for node in shapes
            if node.op == "Convolution"
            and len(shapes[node]) == 4
            and is_feature_map(shapes[node.inputs[0]])
            and node.inputs[1].value is not None
        ]
        self.maps = [
            node for node in shapes if (node.op != VARIABLE or node.is_data) and len(shapes[node]) == 4
        ]

    def create_activation_runner(self) -> Runner:
        from senet_gluon.backends.onnx import to_onnx_with_external_data

        return create_onnx_runtime_runner(*to_onnx_with_external_data(self.graph.with_outputs(self.maps)))

    def _convert(
        self, graph: Graph, layers: set[str], observers: dict[str, ActivationObserver]
    ) -> list[bytes]:
        import onnx
        from onnxruntime import quantization  # `read_maps` has loaded it, with its telemetry off

        chosen = _find_quantized_nodes(graph, layers)
        # With nothing after it, ONNX Runtime quantizes a float convolution itself, and coarsely.
        for node in graph.sort_topologically():
            if (
                node.op == "Convolution"
                and node.name not in layers
                and any(n.name == node.name for n in self.layers)
            ):
                inner = replace(node, name=f"{node.name}.float")
                node.replace_with(op("_maximum_scalar", "", inner, scalar=-1e30))
        model = onnx.load_from_string(convert_to_onnx(graph, self._manifest))
        # Each ONNX node is named after the node that it came from, and the last of those gives its value.
        made = {node.name.rpartition("/")[0]: node.name for node in model.graph.node} | {"data": "data"}
        ranges = {
            made[name]: [dict(zip(("rmin", "rmax"), map(np.float32, values.compute_limits(255))))]
            for name, values in observers.items()
            if name in made
        }

        class OneImage(quantization.CalibrationDataReader):
            """The quantizer requires a data reader, although the ranges are overridden."""

            batches = iter([{"data": np.zeros(graph.input_shape, np.float32)}])

            def get_next(self) -> dict[str, np.ndarray] | None:
                return next(self.batches, None)

        with tempfile.TemporaryDirectory() as temporary_directory, _quiet_root_logger():
            quantization.quantize_static(
                model,
                Path(temporary_directory, "model.onnx"),
                OneImage(),
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_quantize=[made[name] for name in chosen],
                extra_options={"TensorQuantOverrides": ranges},
            )
            return [Path(temporary_directory, "model.onnx").read_bytes()]

    def get_runner(self, contents: list[bytes]) -> Runner:
        return compile_onnx(contents[0], self.graph.input_shape[1:], InferenceConfig())


@contextmanager
def _quiet_root_logger() -> Iterator[None]:
    """The quantizer logs irrelevant advice, and would configure the root logger to do so."""
    root, placeholder, disabled = logging.getLogger(), logging.NullHandler(), logging.root.manager.disable
    root.addHandler(placeholder)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(disabled)
        root.removeHandler(placeholder)


def _find_quantized_nodes(graph: Graph, layers: set[str]) -> list[str]:
    """The layers, and the ReLUs, pools, adds and products that follow one, so that maps stay in int8."""
    se_blocks, chosen = find_se_blocks(graph), dict.fromkeys(sorted(layers))
    inside_gates = {layer for se_block in se_blocks for layer in se_block.layers[1:]}
    for node in graph.sort_topologically():
        follows = node.op in ("Pooling", "elemwise_add", "broadcast_mul") or node.get("act_type") == "relu"
        if follows and node not in inside_gates and any(source.name in chosen for source in node.inputs):
            chosen[node.name] = None
    return list(chosen)
