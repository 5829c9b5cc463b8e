"""Splitting a graph into a frozen backbone, for any inference runtime, and a trainable subgraph."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from senet_gluon.graph.ir import VARIABLE, Graph, Node, find_ancestors, op
from senet_gluon.graph.operators import is_random
from senet_gluon.graph.se_blocks import get_weights, is_feature_map


@dataclass(frozen=True)
class SplitGraph:
    """The backbone's outputs, flattened and concatenated, are the input of `trainable`."""

    backbone: Graph
    trainable: Graph


def split_at_frozen(graph: Graph, frozen: Collection[str]) -> SplitGraph | None:
    """None if a trainable layer consumes the input. `frozen` includes BatchNorm's statistics."""
    graph = graph.copy()
    fixed: set[Node] = set()
    input_dependent: set[Node] = set()
    for node in graph.sort_topologically():
        if node.is_data or input_dependent.intersection(node.inputs):
            input_dependent.add(node)
        is_constant = (
            node.is_data or node.name in frozen if node.op == VARIABLE else fixed.issuperset(node.inputs)
        )
        if is_constant and not is_random(node, training=True):
            fixed.add(node)
    shapes, consumers = graph.infer_shapes(), graph.find_consumers()
    # Packing concatenates anyway, and a head's fit needs to know the parts of its input.
    fixed -= {node for node in fixed if node.op == "Concat" and fixed.isdisjoint(consumers[node])}
    boundary_nodes = [
        node
        for node in graph.sort_topologically()
        if node in fixed & input_dependent and not fixed.issuperset(consumers[node])
    ]
    batch = graph.input_shape[0]
    if not boundary_nodes or any(node.is_data or shapes[node][0] != batch for node in boundary_nodes):
        return None
    backbone = Graph(boundary_nodes, graph.input_shape).copy()
    packed, start = op(VARIABLE, "data"), 0
    for node in boundary_nodes:
        end = start + math.prod(shapes[node][1:])
        part = op("slice_axis", f"{node.name}.part", packed, axis=1, begin=start, end=end)
        node.replace_with(op("Reshape", "", part, shape=(0, *shapes[node][1:])))
        start = end
    return SplitGraph(backbone, Graph(graph.outputs, (batch, start)))


def find_early_parameters(graph: Graph, features: Node) -> set[str]:
    """The parameters before the last stage, which starts at the last articulation point of its input size."""
    shapes = graph.infer_shapes()
    nodes = [node for node in find_ancestors([features]) if node.op != VARIABLE or node.is_data]
    last_read = {source: index for index, node in enumerate(nodes) for source in node.inputs}
    backbone, max_consumer_index = [], 0
    for index, node in enumerate(nodes):
        if max_consumer_index <= index and is_feature_map(shapes[node]):
            backbone.append(node)
        max_consumer_index = max(max_consumer_index, last_read.get(node, index))
    areas = sorted({math.prod(shapes[node][2:]) for node in backbone})
    if len(areas) < 2:
        return set()
    before_last = [node for node in backbone if math.prod(shapes[node][2:]) == areas[1]]
    cut = min(reversed(before_last), key=lambda node: shapes[node][1])
    return {weight.name for node in find_ancestors([cut]) for weight in get_weights(node)}


def fix_statistics(graph: Graph, norms: Collection[str]) -> None:
    """Make the BatchNorms whose running mean is among `norms` use it in training too."""
    for node in graph.sort_topologically():
        if node.op == "BatchNorm" and node.inputs[3].name in norms:
            node.attrs["use_global_stats"] = "True"
