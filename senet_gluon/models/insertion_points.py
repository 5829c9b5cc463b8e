"""Finding the insertion points for new gates."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import VARIABLE, Graph, Node, find_ancestors
from senet_gluon.graph.operators import ADDS, ALIASES, MULTIPLIES, RESHAPES, is_elementwise
from senet_gluon.graph.se_blocks import find_se_blocks, is_feature_map, skip_reshapes

Placement = Literal["branch", "pre", "post", "identity"]
_CONVOLUTIONS = ("Convolution", "Deconvolution")
_RESAMPLERS = (*_CONVOLUTIONS, "Pooling", "UpSampling", "_contrib_BilinearResize2D")
_NORMS = {"BatchNorm", "_contrib_SyncBatchNorm", "InstanceNorm", "GroupNorm", "LRN"}
_KEEP_CHANNELS = {
    *_RESAMPLERS,
    *_NORMS,
    *ADDS,
    *MULTIPLIES,
    *ALIASES,
    "Concat",
    "LeakyReLU",
    "Pad",
    "reshape_like",
}


@dataclass(frozen=True)
class InsertionPoint:
    """A feature map to scale, for all of its consumers or only for `consumer_nodes`."""

    node: Node
    consumer_nodes: tuple[Node, ...] | None = None


@dataclass(frozen=True)
class _Unit:
    """A residual unit."""

    add: Node
    end: Node  # of the branch
    shortcut: Node
    branch: set[Node]


class InsertionPointFinder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.shapes, self.consumers = graph, graph.infer_shapes(), graph.find_consumers()
        self._scales = {se_block.scale for se_block in find_se_blocks(graph, self.shapes)}
        self._features: set[Node] = set()  # maps of channels, unlike a detector's tables of boxes
        for node in graph.sort_topologically():
            carries = (node.op in _KEEP_CHANNELS or is_elementwise(node)) and self._features & set(
                node.inputs
            )
            if len(self.shapes[node]) > 2 and (node.op in _CONVOLUTIONS or carries):
                self._features.add(node)
        self._units = self._find_residual_units()

    def find_points(self, placement: Placement) -> list[InsertionPoint]:
        if placement not in get_args(Placement):
            raise SenetError(
                f"Unknown placement {placement!r}. Use one of: {', '.join(get_args(Placement))}."
            )
        if self._units:
            return [self._locate_point(unit, placement) for unit in self._units]
        if placement != "branch":
            raise SenetError(
                f"The placement {placement!r} is within a residual unit, and the network has none."
            )
        (output, *others) = self.graph.outputs
        ends = (
            self._find_resampled_maps()
            if others or is_feature_map(self.shapes[output])
            else self._find_stage_outputs()
        )
        return [
            InsertionPoint(node)
            for node in ends
            if node in self._features and not self._reaches_an_output(node)
        ]

    def has_gate(self, point: InsertionPoint) -> bool:
        """Whether the map is gated already, or lies in a residual unit that is."""
        node = skip_reshapes(point.node, self.shapes)
        if self._scales.intersection(point.consumer_nodes or ()):
            return True
        if any(
            node in (scale, *(skip_reshapes(n, self.shapes) for n in scale.inputs)) for scale in self._scales
        ):
            return point.consumer_nodes is None
        for unit in self._units:
            inside = set(point.consumer_nodes or [node]) <= unit.branch or point == self._locate_point(
                unit, "identity"
            )
            if (inside or point == self._locate_point(unit, "post")) and unit.branch & self._scales:
                return True
        return False

    def _locate_point(self, unit: _Unit, placement: Placement) -> InsertionPoint:
        if placement == "branch":
            return InsertionPoint(unit.end)
        if placement == "identity":
            alone = len(self.consumers[unit.shortcut]) == 1
            return InsertionPoint(unit.shortcut, None if alone else (unit.add,))
        if placement == "post":
            consumer, *others = self.consumers[unit.add]
            return InsertionPoint(consumer if is_elementwise(consumer) and not others else unit.add)
        first = next(
            node for node in self.graph.sort_topologically() if node in unit.branch and node.op != VARIABLE
        )
        entry = first.inputs[0]
        return InsertionPoint(
            entry, tuple(consumer for consumer in self.consumers[entry] if consumer in unit.branch)
        )

    def _find_residual_units(self) -> list[_Unit]:
        """Of an add's inputs, the branch is the one with more convolutions after their common ancestor."""
        units = []
        for add in self.graph.sort_topologically():
            if add.op not in ADDS or not self._features.issuperset(add.inputs):
                continue
            left, right = (set(find_ancestors([source])) for source in add.inputs)
            sides = [left - right, right - left]
            depths = [sum(node.op == "Convolution" for node in side) for side in sides]
            deeper = int(depths[1] > depths[0])
            # A feature pyramid's merge brings a smaller map back up.
            is_merge = any(
                1 < self._compute_area(node) < self._compute_area(add)
                for node in sides[deeper] & self._features
            )
            if depths[0] != depths[1] and any(node.is_data for node in left & right) and not is_merge:
                units.append(_Unit(add, add.inputs[deeper], add.inputs[1 - deeper], sides[deeper]))
        return units

    def _compute_area(self, node: Node) -> int:
        return math.prod(self.shapes[node][2:])

    def _find_stage_outputs(self) -> list[Node]:
        """At each resolution of a classifier, the last feature map that is an articulation point."""
        nodes = [node for node in self.graph.sort_topologically() if node.op != VARIABLE or node.is_data]
        position = {node: index for index, node in enumerate(nodes)}
        ends: list[Node] = []
        max_consumer_index = 0
        for index, node in enumerate(nodes):
            is_articulation_point = max_consumer_index <= index and node.op not in (
                *RESHAPES,
                "Pooling",
                "Dropout",
            )
            if is_articulation_point and node in self._features and is_feature_map(self.shapes[node]):
                # Unpadded convolutions trim a map a little, and that starts no new stage.
                if ends and self._compute_area(ends[-1]) < 2 * self._compute_area(node):
                    ends.pop()
                ends.append(node)
            max_consumer_index = max(
                max_consumer_index, *(position[consumer] for consumer in self.consumers[node])
            )
        return ends

    def _find_resampled_maps(self) -> list[Node]:
        """In a network with skips or several heads, each map whose resolution is about to change."""
        ends = []
        for node in self.graph.sort_topologically():
            areas = [
                self._compute_area(consumer)
                for consumer in self.consumers[node]
                if consumer.op in _RESAMPLERS
            ]
            changes = any(not 0.6 < area / max(self._compute_area(node), 1) < 1.7 for area in areas)
            if changes and node.op not in (*ADDS, "Concat") and is_feature_map(self.shapes[node]):
                ends.append(node)
        return ends

    def _reaches_an_output(self, node: Node) -> bool:
        """With no layer in between. In a classifier, a last convolution that is only pooled counts too."""

        def sources(consumer: Node) -> list[Node]:
            return [] if consumer.op in (*_CONVOLUTIONS, "FullyConnected") else consumer.inputs

        return node in find_ancestors(self.graph.outputs, sources)
