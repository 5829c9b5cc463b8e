"""Walking a graph, and wrapping the result as a model."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from senet_gluon.backends.onnx import (
    arithmetic,  # noqa: F401  (they fill the table)
    layers,  # noqa: F401  (they fill the table)
    shape_operators,  # noqa: F401  (they fill the table)
)
from senet_gluon.backends.onnx.builder import CONVERTERS, Builder, NotConvertibleError
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.ir import GET_ITEM, Graph, Node, generalize_batch_size
from senet_gluon.graph.operators import is_random

OPSET = 13
_IR_VERSION = 7  # the one that came with that opset
_MIN_EXTERNAL_ELEMENT_COUNT = 4096  # values
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def to_onnx(
    graph: Graph,
    metadata: Mapping[str, str] | None = None,
    dynamic_spatial_axes: bool = False,
    output_names: Sequence[str] = ("logits",),
) -> bytes:
    """A model with a free batch size, whose further outputs are named `output_1`, `output_2`..."""
    model, weights = _build_model(graph, dynamic_spatial_axes, output_names)
    if sum(value.nbytes for value in weights.values()) > _MAX_BYTES:
        raise NotConvertibleError("weights, which take over 2 GB")
    for name, value in weights.items():
        _declare(model, name, value).raw_data = value.tobytes()
    onnx.helper.set_model_props(model, dict(metadata or {}))
    return bytes(model.SerializeToString())


def to_onnx_with_external_data(graph: Graph) -> tuple[bytes, dict[str, np.ndarray]]:
    """The same model without its large weights, and those, which saves copying them four times."""
    model, weights = _build_model(graph)
    external = {}
    for name, value in weights.items():
        tensor = _declare(model, name, value)
        if value.size < _MIN_EXTERNAL_ELEMENT_COUNT:
            tensor.raw_data = value.tobytes()
        else:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
            external[name] = np.ascontiguousarray(value)
    return model.SerializeToString(), external


def _declare(model: onnx.ModelProto, name: str, value: np.ndarray) -> onnx.TensorProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return model.graph.initializer.add(name=name, data_type=kind, dims=value.shape)


def _build_model(
    graph: Graph, dynamic_spatial_axes: bool = False, output_names: Sequence[str] = ("logits",)
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    graph = generalize_batch_size(graph)
    builder = Builder(graph, dynamic_spatial_axes)
    results = _convert(graph, builder)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(builder.nodes, "senet_gluon", [], []),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="senet_gluon",
    )
    for name, shape in graph.input_shapes.items():
        model.graph.input.append(
            _create_value_info(
                name, [-1, *shape[1:2], *(-1 if dynamic_spatial_axes else n for n in shape[2:])]
            )
        )
    for index, node in enumerate(graph.outputs):
        name = output_names[index] if index < len(output_names) else f"output_{index}"
        model.graph.node.append(onnx.helper.make_node("Identity", [results[node]], [name]))
        model.graph.output.append(_create_value_info(name, builder.get_dynamic_shape(node)))
    read = {name for node in model.graph.node for name in node.input}
    return model, {name: value for name, value in builder.constants.items() if name in read}


def _create_value_info(name: str, shape: list[int]) -> onnx.ValueInfoProto:
    axes = [size if size >= 0 else None if axis else "batch" for axis, size in enumerate(shape)]
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, axes)


def _convert(graph: Graph, builder: Builder) -> dict[Node, str]:
    """Each node's name in the ONNX graph."""
    names, constants = graph.compute_unique_names(), _fold_constants(graph)
    builder.constants.update({f"weights/{names[node]}": value for node, value in constants.items()})
    results: dict[Node, list[str]] = {}
    for node, name in names.items():
        builder.scope = name
        if node.is_data:
            results[node] = [name]
        elif node in constants:
            results[node] = [f"weights/{name}"]
        elif node.op == GET_ITEM and node.get_integer("index") < len(results[node.inputs[0]]):
            results[node] = [results[node.inputs[0]][node.get_integer("index")]]
        elif node.op in CONVERTERS:
            outputs = CONVERTERS[node.op](builder, node, *(results[source][0] for source in node.inputs))
            results[node] = [outputs] if isinstance(outputs, str) else outputs
        else:
            raise NotConvertibleError(f"operator {node.op}")
    return {node: outputs[0] for node, outputs in results.items()}


def _fold_constants(graph: Graph) -> dict[Node, np.ndarray]:
    """The weights, and whatever is computed from them alone, with any operator."""
    input_dependent: set[Node] = set()
    for node in graph.sort_topologically():
        if is_random(node, training=False):
            raise NotConvertibleError(f"operator {node.op}, which may be random")
        # These take their shape from the nodes that read them.
        unshaped = not node.inputs and 0 in np.atleast_1d(node.get("shape", 1))
        if node.is_data or unshaped or any(source in input_dependent for source in node.inputs):
            input_dependent.add(node)
    values = {node: node.value for node in graph.sort_topologically() if node.value is not None}
    if computed := [
        node for node in graph.sort_topologically() if node not in input_dependent and node not in values
    ]:
        run = Executable(graph.with_outputs(computed), interpreted=True)
        values.update(zip(computed, run(np.zeros(1, np.float32))))
    return values
