"""Import of a symbol and parameters that Module, Gluon or GluonCV saved."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from senet_gluon.errors import SenetError, format_list, get_error_summary
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.head import find_output_node, remove_output_sigmoid
from senet_gluon.graph.ir import VARIABLE, Graph, Node, Shape, find_ancestors, op, parameter
from senet_gluon.graph.se_blocks import is_feature_map, merge_consecutive_means
from senet_gluon.runtime import mx

_SOFTMAX_OPERATORS = {"SoftmaxOutput", "Softmax", "softmax", "SoftmaxActivation"}


@dataclass(frozen=True)
class Imported:
    graph: Graph  # from NCHW, in RGB, to logits
    normalization: tuple[np.ndarray, np.ndarray] | None  # the mean and deviation, if the symbol had its own
    is_multi_label: bool


def read_checkpoint_graph(path: Path, shape: Shape, bgr: bool) -> Imported:
    symbol_file, params_file = _find_checkpoint_files(path)
    try:
        symbol = mx.sym.load_json(symbol_file.read_text("utf-8-sig"))
        arrays = mx.nd.load_frombuffer(params_file.read_bytes())
    except (mx.MXNetError, ValueError) as error:
        raise SenetError(
            f"{symbol_file} or {params_file.name} is corrupt: {get_error_summary(error)}"
        ) from error
    params = {
        re.sub("^(arg|aux):", "", name): a.asnumpy().astype(np.float32) for name, a in dict(arrays).items()
    }
    graph = Graph.from_symbol(symbol, params, shape)
    if len(graph.outputs) > 1:
        raise SenetError(f"{symbol_file} has {len(graph.outputs)} outputs, and a classifier has one.")
    if (last := find_output_node(graph)).op in _SOFTMAX_OPERATORS:
        graph.outputs = [last.inputs[0]]
    is_multi_label = remove_output_sigmoid(graph)
    for node in graph.sort_topologically():
        node.attrs.pop("__dtype__", None)
        if node.op in ("Cast", "amp_cast") and node.get("dtype") == "float16":  # the weights are float32 now
            node.attrs["dtype"] = "float32"
        node.op = node.op.removesuffix("_v1")
        node.attrs.pop("__shape__", None)
    unset = [node for node in graph.sort_topologically() if node.op == VARIABLE and node.value is None]
    if len(unset) != 1:
        raise SenetError(
            f"{params_file} leaves these without a value: {format_list([node.name for node in unset])}. "
            "A classifier has one input, and the file must come from export or save_checkpoint."
        )
    unset[0].name = "data"
    normalization = _remove_channels_last_prefix(graph)
    merge_consecutive_means(graph)
    if bgr:
        _swap_channels(graph)
    if is_feature_map(graph.infer_shapes()[graph.outputs[0]]):
        raise SenetError(
            f"{symbol_file} gives a map at this size, and not a score for each class. Check --size."
        )
    return Imported(graph, normalization, is_multi_label)


def _find_checkpoint_files(path: Path) -> tuple[Path, Path]:
    """Given either file, or their prefix. Of several epochs, the last."""
    prefix = re.sub(r"-symbol\.json$|-\d{4,}\.params$", "", path.name)
    symbol = path.with_name(f"{prefix}-symbol.json")
    if not symbol.is_file():
        raise SenetError(f"{symbol} doesn't exist. Give NAME-symbol.json, with NAME-0000.params beside it.")
    epochs = [
        file
        for file in path.parent.iterdir()
        if re.fullmatch(rf"{re.escape(prefix)}-\d{{4,}}\.params", file.name)
    ]
    if not epochs:
        raise SenetError(f"There is no {prefix}-NNNN.params beside {symbol}.")
    return symbol, path if path in epochs else max(epochs, key=lambda file: (len(file.name), file.name))


def _remove_channels_last_prefix(graph: Graph) -> tuple[np.ndarray, np.ndarray] | None:
    """GluonCV's exports take NHWC pixels, normalize them and transpose them. That becomes preprocessing."""
    first_layer = next((node for node in graph.sort_topologically() if node.op == "Convolution"), None)
    before = find_ancestors(first_layer.inputs[:1]) if first_layer else []
    turn = next(
        (node for node in before if node.op == "transpose" and node.get("axes") == (0, 3, 1, 2)), None
    )
    if turn is None:
        return None
    shape = (1, 1, 1, graph.input_shape[1])
    run = Executable(Graph([turn], shape), interpreted=True)
    black, white = (run(np.full(shape, level, np.float32))[0].ravel().astype(float) for level in (0, 255))
    turn.replace_with(op(VARIABLE, ""))
    turn.name = "data"
    deviation = 255 / (white - black)
    return None if (black == 0).all() and (deviation == 1).all() else (-black * deviation, deviation)


def _swap_channels(graph: Graph) -> None:
    """In the first filters if that is possible, where it costs nothing."""
    data = next(node for node in graph.sort_topologically() if node.is_data)
    consumer_nodes = graph.find_consumers()[data]
    if all(consumer.op == "Convolution" and consumer.get("num_group", 1) == 1 for consumer in consumer_nodes):
        for consumer in consumer_nodes:
            consumer.inputs[1] = parameter(consumer.inputs[1].name, consumer.inputs[1].array[:, ::-1])
    else:
        swapped: Node = op("reverse", "to_bgr", data, axis=1)
        for consumer in consumer_nodes:
            consumer.inputs = [swapped if source is data else source for source in consumer.inputs]
