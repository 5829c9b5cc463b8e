"""Replacing a trained network's first or last layer."""

import numpy as np

from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import Graph, Node, Shape, op, parameter
from senet_gluon.graph.se_blocks import find_se_blocks, is_feature_map
from senet_gluon.graph.tracing import GraphBlock, assign_parameter, get_named_parameters, trace
from senet_gluon.models.injection import clone_block
from senet_gluon.models.resnet import ClassificationNetwork
from senet_gluon.runtime import gluon, mx, nn

_WITH_SQUEEZES = "features_and_squeezes"


def find_head(graph: Graph) -> Node:
    layers = [node for node in graph.sort_topologically() if node.op in ("FullyConnected", "Convolution")]
    if not layers or is_feature_map(graph.infer_shapes()[graph.outputs[0]]):
        raise SenetError("The model doesn't end in a classifier, so its head can't be replaced.")
    return layers[-1]


def find_feature_node(head: Node) -> Node:
    """The head's input, excluding any concatenated squeezes."""
    read = head.inputs[0]
    return read.inputs[0] if read.name == _WITH_SQUEEZES else read


def adapt_stem(net: gluon.Block, shape: Shape, channels: int) -> gluon.Block:
    """A copy for another number of input channels. The first filters are repeated, at an equal sum."""
    graph = trace(net, shape)
    data = next(node for node in graph.sort_topologically() if node.is_data)
    stem, *others = graph.find_consumers()[data]
    if others or stem.op != "Convolution" or stem.get("num_group", 1) != 1:
        raise SenetError(
            f"The model doesn't start with a convolution, so it can't be adapted to {channels} bands."
        )
    sources = np.arange(channels) % shape[1]
    weight = stem.inputs[1].array[:, sources] / np.bincount(sources)[sources, None, None]
    stem.inputs[1].replace_with(parameter("", weight))
    data.attrs.pop("__shape__", None)
    return GraphBlock(graph)


def extend_head(net: gluon.Block, shape: Shape, classes: int, kept_rows: list[int]) -> gluon.Block:
    """A copy with more classes. Its old rows move to `kept_rows`, and each new row is their mean."""
    old_head = find_head(trace(net, shape))
    extended = replace_head(net, shape, classes)
    parameters = get_named_parameters(extended)
    for old, new in zip(old_head.inputs[1:], find_head(trace(extended, shape)).inputs[1:]):
        values = np.repeat(old.array.mean(axis=0, keepdims=True), classes, axis=0)
        values[kept_rows] = old.array
        assign_parameter(parameters[new.name], values)
    return extended


def replace_head(net: gluon.Block, shape: Shape, classes: int, read_squeezes: bool = False) -> gluon.Block:
    """A copy with a fresh last layer. With `read_squeezes`, that also reads the average behind every gate."""
    # Its weights are small but not zero, so that the layers below get a gradient from the first step.
    if isinstance(net, ClassificationNetwork) and not read_squeezes:
        clone = clone_block(net)
        with clone.name_scope():
            clone.output = nn.Dense(classes, in_units=net.output.weight.shape[1])
        clone.output.initialize(mx.init.Normal(0.01))
        return clone
    graph = trace(net, shape)
    head, shapes = find_head(graph), graph.infer_shapes()
    head.attrs["num_hidden" if head.op == "FullyConnected" else "num_filter"] = str(classes)
    weight_shape = (classes, *shapes[head.inputs[1]][1:])
    if read_squeezes and head.op == "FullyConnected":
        squeezes = [se_block.squeeze for se_block in find_se_blocks(graph, shapes)]
        vectors = [op("Flatten", f"{node.name}.flat", node) for node in (head.inputs[0], *squeezes)]
        head.inputs[0] = op("Concat", _WITH_SQUEEZES, *vectors, num_args=len(vectors), dim=1)
        weight_shape = (classes, weight_shape[1] + sum(shapes[node][1] for node in squeezes))
    head.inputs[1].replace_with(parameter("", mx.nd.random.normal(scale=0.01, shape=weight_shape).asnumpy()))
    for bias in head.inputs[2:]:
        bias.replace_with(parameter("", np.zeros(classes)))
    return GraphBlock(graph)
