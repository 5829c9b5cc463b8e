"""SE block matching: a feature map multiplied by gates that are computed from a global pool."""

import math
from dataclasses import dataclass

from senet_gluon.environment import log
from senet_gluon.graph.attributes import parse_reduction_axes
from senet_gluon.graph.ir import VARIABLE, Graph, Node, Shape, find_ancestors, op
from senet_gluon.graph.operators import ADAPTIVE_POOL, EXPANSIONS, MULTIPLIES, RESHAPES, get_value_range


@dataclass(frozen=True)
class SEBlockMatch:
    features: Node  # the map, (N, C, ...)
    squeeze: Node  # the global average or maximum that the gates are computed from; the first, of several
    squeezed: Node  # the map that is pooled: `features`, unless the gates come from another
    gates: Node  # N x C values, with any trailing axes of length 1
    scale: Node  # the product
    layers: tuple[Node, ...]  # from the squeeze to the gates, in order

    @property
    def name(self) -> str:
        return self.scale.name.removesuffix(".broadcast_mul")

    @property
    def weighted_layers(self) -> list[Node]:
        return [layer for layer in self.layers if get_weights(layer)]

    @property
    def range(self) -> tuple[float, float]:
        """The minimum and maximum gate values. Either may be infinite."""
        return get_value_range(self.gates)

    def log_skipped_pass(self, rewrite: str, reason: str) -> None:
        log.debug("%s leaves %s alone: %s.", rewrite, self.name, reason)


def get_weights(layer: Node) -> list[Node]:
    return [source for source in layer.inputs if source.op == VARIABLE and not source.is_data]


def is_feature_map(shape: Shape) -> bool:
    return math.prod(shape[2:]) > 1


def get_global_pooling_type(node: Node, shapes: dict[Node, Shape]) -> str | None:
    """Which kind, such as avg or max, if a node pools each channel over all of its positions."""
    if node.op not in ("Pooling", ADAPTIVE_POOL, "mean", "max"):
        return None
    before, after = shapes[node.inputs[0]], shapes[node]
    if len(before) < 3 or after[:2] != before[:2] or is_feature_map(after):
        return None
    if node.op in ("mean", "max"):
        chosen = {axis % len(before) for axis in node.get_integers("axis")}
        is_global = chosen == ({0, 1} if node.get("exclude") else set(range(2, len(before))))
        return {"mean": "avg", "max": "max"}[node.op] if is_global else None
    if node.op == "Pooling":
        whole = node.get("kernel") == before[2:] and not any(node.get("pad", ()))
        channels_first = node.get("layout", "NC").startswith("NC")
        return node.get("pool_type", "max") if channels_first and (node.get("global_pool") or whole) else None
    return "avg"


def is_global_average(node: Node, shapes: dict[Node, Shape]) -> bool:
    return get_global_pooling_type(node, shapes) == "avg"


def skip_reshapes(node: Node, shapes: dict[Node, Shape]) -> Node:
    """The node behind any copies, and reshapes that keep the batch and channel axes."""
    while _is_copy(node) or (node.op in RESHAPES and shapes[node.inputs[0]][:2] == shapes[node][:2]):
        node = node.inputs[0]
    return node


def _is_copy(node: Node) -> bool:
    return node.op == "_mul_scalar" and node.get("scalar") == 1


def find_se_blocks(graph: Graph, shapes: dict[Node, Shape] | None = None) -> list[SEBlockMatch]:
    """The graph's SE blocks, first to last."""
    shapes = shapes or graph.infer_shapes()
    nodes, se_blocks = graph.sort_topologically(), []
    input_dependent, pooled = _classify_input_dependence(nodes, shapes)
    for scale in nodes:
        if scale.op not in MULTIPLIES or len(shapes[scale]) < 3:
            continue
        for features, gates in (scale.inputs, scale.inputs[::-1]):
            while gates.op in EXPANSIONS:
                gates = gates.inputs[0]
            per_channel = shapes[scale][:2] + (1,) * (len(shapes[scale]) - 2)
            if gates not in pooled or shapes[gates] != per_channel or shapes[features] != shapes[scale]:
                continue
            if features in pooled:  # a product of two vectors, as in a SiLU
                continue
            layers = _find_gate_layers(gates, input_dependent, shapes)
            squeeze = next(layer for layer in layers if get_global_pooling_type(layer, shapes))
            squeezed = skip_reshapes(squeeze.inputs[0], shapes)
            se_blocks.append(
                SEBlockMatch(skip_reshapes(features, shapes), squeeze, squeezed, gates, scale, layers)
            )
            break
    return se_blocks


def _get_value_inputs(node: Node) -> list[Node]:
    return node.inputs[:1] if node.op in ("reshape_like", "broadcast_like") else node.inputs


def _classify_input_dependence(nodes: list[Node], shapes: dict[Node, Shape]) -> tuple[set[Node], set[Node]]:
    """The nodes that depend on the input, and of those, the ones that do so only through global pools."""
    input_dependent: set[Node] = set()
    pooled: set[Node] = set()
    for node in nodes:
        sources = [source for source in _get_value_inputs(node) if source in input_dependent]
        if node.is_data or sources:
            input_dependent.add(node)
        if sources and (get_global_pooling_type(node, shapes) or pooled.issuperset(sources)):
            pooled.add(node)
    return input_dependent, pooled


def _find_gate_layers(gates: Node, input_dependent: set[Node], shapes: dict[Node, Shape]) -> tuple[Node, ...]:
    def sources(node: Node) -> list[Node]:
        return (
            []
            if get_global_pooling_type(node, shapes)
            else [n for n in _get_value_inputs(node) if n in input_dependent]
        )

    return tuple(find_ancestors([gates], sources))


def merge_consecutive_means(graph: Graph) -> None:
    """A squeeze may be written as one mean for each axis. As a single mean, it can be matched."""
    for node in graph.sort_topologically():
        if node.op == "mean" and (inner := node.inputs[0]).op == "mean":
            rank = len(graph.infer_shapes()[inner.inputs[0]])
            axes = parse_reduction_axes(inner, rank)
            remaining = [axis for axis in range(rank) if inner.get("keepdims") or axis not in axes]
            if remaining and bool(node.get("keepdims")) == bool(inner.get("keepdims")):
                axes += [remaining[axis] for axis in parse_reduction_axes(node, len(remaining))]
                node.replace_with(
                    op(
                        "mean",
                        "",
                        inner.inputs[0],
                        axis=tuple(sorted(set(axes))),
                        keepdims=bool(node.get("keepdims")),
                    )
                )
