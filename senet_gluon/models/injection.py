"""Injection of gates into a clone of an existing block."""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from types import ModuleType

from senet_gluon.blocks.attention import GateFactory, reshape_to_column
from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.graph.ir import VARIABLE, Graph, Node
from senet_gluon.graph.tracing import Call, GraphBlock, iterate_children
from senet_gluon.models.insertion_points import InsertionPoint
from senet_gluon.runtime import Tensor, gluon, mx


class AddedGate(gluon.HybridBlock):
    """Scales a map by `factor` times its gates."""

    def __init__(self, factory: GateFactory, channels: int, rank: int, prefix: str) -> None:
        super().__init__(prefix=prefix)
        self.rank, self.factor = rank, 1.0
        self.path = self.saved_as = ""
        with self.name_scope():
            self.gate = factory(channels)

    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        gates = self.factor * self.gate(x if self.rank == 4 else reshape_to_column(F, x))
        return F.broadcast_mul(x, gates.reshape((0, 0) + (1,) * (self.rank - 2)))

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, gluon.Parameter]:
        """In files, a gate is named after the operator that it follows, whichever block holds it."""
        if self.path and prefix.endswith(self.path):
            prefix = prefix.removesuffix(self.path) + self.saved_as
        return self.gate._collect_params_with_prefix(prefix)


class _Gated(gluon.Block):
    """Mixed into a block's class. Its gates are children, but its own `forward` doesn't see them."""

    def forward(self, *inputs: Tensor) -> Tensor:
        gates = {name: self._children.pop(name) for name in _GATE_NAMES if name in self._children}
        was_active, self._active = getattr(self, "_active", False), False  # or it would compile without them
        try:
            return self._forward_with_gates(gates, *inputs)
        finally:
            self._active = was_active
            self._children.update(gates)

    def _forward_with_gates(self, gates: dict[str, AddedGate], first: Tensor, *others: Tensor) -> Tensor:
        original, marked = getattr(self, "ungated_input", None) or (None, None)
        if first is marked:
            first = original
        if _BEFORE in gates:
            first = gates[_BEFORE](first)
        ungated_blocks = [
            block for path, block in iterate_children(self) if path in getattr(self, "ungated_paths", ())
        ]
        if _SHORTCUT in gates:
            # The block gets the gated map, and the layers that start its branch get the map as it was.
            pair = (first, gates[_SHORTCUT](first))
            first = pair[1]
            for block in ungated_blocks:
                block.ungated_input = pair
        try:
            output = super().forward(first, *others)
        finally:
            for block in ungated_blocks:
                block.ungated_input = None
        return gates[_AFTER](output) if _AFTER in gates else output

    def __repr__(self) -> str:
        text = super().__repr__()
        unseen = [
            name
            for name, child in self._children.items()
            if isinstance(child, AddedGate) and f"({name}):" not in text
        ]
        return text + "".join(
            f"\n  ({name}): {self._children[name]!r}".replace("\n  ", "\n    ") for name in unseen
        )


_GATE_NAMES = _BEFORE, _SHORTCUT, _AFTER = "se_before", "se_shortcut", "se"


@cache
def _create_gated_class(base: type) -> type:
    return (
        base
        if issubclass(base, _Gated)
        else type(base.__name__, (_Gated, base), {"__module__": base.__module__})
    )


def _make_gated(block: gluon.Block) -> None:
    block.__class__ = _create_gated_class(block.__class__)


def clone_block(net: gluon.Block) -> gluon.Block:
    """With its own Parameters, and without what can't be copied: compiled graphs and the Trainer."""
    blocks, params = [net, *(block for _, block in iterate_children(net))], net.collect_params().values()
    excluded = [getattr(block, "_cached_op", None) for block in blocks] + [param._trainer for param in params]
    mx.nd.waitall()
    arrays = {id(a): a.copy() for param in params for a in (*(param._data or ()), *(param._grad or ()))}
    try:
        clone = copy.deepcopy(net, arrays | {id(item): None for item in excluded})
    except TypeError as error:
        raise SenetError(f"{type(net).__name__} can't be copied: {get_error_summary(error)}.") from error
    for param in clone.collect_params().values():
        if param._data:
            param._init_grad()
    clear_cached_graphs(clone)
    return clone


def clear_cached_graphs(net: gluon.Block) -> None:
    net.apply(lambda block: block._clear_cached_op() if isinstance(block, gluon.HybridBlock) else None)


class GateInjector:
    """Edits `net`, of which `graph` and `calls` are a trace. Inner blocks come first in `calls`."""

    def __init__(self, net: gluon.Block, graph: Graph, calls: list[Call]) -> None:
        self._graph, self._consumers = graph, graph.find_consumers()
        self._blocks = {"": net, **dict(iterate_children(net))}
        by_block = defaultdict(list)
        for call in calls:
            by_block[call.block].append(call)
        # A block that is called twice would apply its gate twice. A container's layers hold their own.
        self._calls = [
            call for call in calls if len(by_block[call.block]) == 1 and not _is_symbol_block(call.block)
        ]

    def insert_gate(self, point: InsertionPoint, make_gate: Callable[[str], AddedGate]) -> bool:
        """False if the insertion point is inside a block's own forward code."""
        for path, block in self._blocks.items():
            if _is_symbol_block(block) and self._splice(path, block, point, make_gate):
                return True
        if point.consumer_nodes is None:
            return self._after(point, make_gate)
        return self._insert_before(point, make_gate) or self._insert_on_shortcut(point, make_gate)

    def _after(self, point: InsertionPoint, make_gate: Callable[[str], AddedGate]) -> bool:
        node = point.node
        while not (calls := [call for call in self._calls if call.output_node is node]):
            # The nearest earlier block serves, if only such steps as a ReLU or a factor lie between.
            if len(node.inputs) != 1 or len(self._consumers[node.inputs[0]]) > 1 or node.op == "Pooling":
                return False
            node = node.inputs[0]
        self._attach(calls[0], _AFTER, point, make_gate)
        return True

    def _find_consumer_calls(self, node: Node, consumer_nodes: list[Node]) -> list[Call] | None:
        """For each reader, the innermost block that takes `node` and holds that reader."""
        takers = [call for call in self._calls if call.input_node is node]
        found = [
            next((c for c in takers if consumer.name.startswith(f"{c.path}.")), None)
            for consumer in consumer_nodes
        ]
        return None if None in found else [call for call in found if call]

    def _insert_before(self, point: InsertionPoint, make_gate: Callable[[str], AddedGate]) -> bool:
        consumer_calls = self._find_consumer_calls(point.node, list(point.consumer_nodes or ())) or []
        others = [
            consumer
            for consumer in self._consumers[point.node]
            if consumer not in (point.consumer_nodes or ())
        ]
        if len(consumer_calls) != 1 or any(
            consumer.name.startswith(f"{consumer_calls[0].path}.") for consumer in others
        ):
            return False
        self._attach(consumer_calls[0], _BEFORE, point, make_gate)
        return True

    def _insert_on_shortcut(self, point: InsertionPoint, make_gate: Callable[[str], AddedGate]) -> bool:
        owners = self._find_consumer_calls(point.node, list(point.consumer_nodes or ()))
        if not owners:
            return False
        owner = owners[0]
        inside = [
            consumer for consumer in self._consumers[point.node] if consumer.name.startswith(f"{owner.path}.")
        ]
        consumer_calls = self._find_consumer_calls(
            point.node, [consumer for consumer in inside if consumer not in (point.consumer_nodes or ())]
        )
        if not consumer_calls or owner in consumer_calls:
            return False
        self._attach(owner, _SHORTCUT, point, make_gate)
        owner.block.ungated_paths = [call.path.removeprefix(f"{owner.path}.") for call in consumer_calls]
        for call in consumer_calls:
            _make_gated(call.block)
        return True

    def _attach(
        self, call: Call, name: str, point: InsertionPoint, make_gate: Callable[[str], AddedGate]
    ) -> None:
        _make_gated(call.block)
        _register_gate(call.block, call.path, name, point, make_gate)

    def _splice(
        self, path: str, block: gluon.Block, point: InsertionPoint, make_gate: Callable[[str], AddedGate]
    ) -> bool:
        """An imported symbol has no code to run, so there the graph itself is edited."""
        is_ours = isinstance(block, GraphBlock)
        inner = Graph.from_symbol(block._symbol if is_ours else block._cached_graph[1], {}, ())
        by_name = {node.name: node for node in inner.sort_topologically() if node.op != VARIABLE}
        target = by_name.get(point.node.name)
        if target is None or any(consumer.name not in by_name for consumer in point.consumer_nodes or ()):
            return False
        gate = _register_gate(block, path, f"se{len(block._children)}", point, make_gate)
        addition = Graph.from_symbol(gate(mx.sym.var("gated map")), {}, ())
        for node in addition.sort_topologically():
            node.inputs = [target if source.name == "gated map" else source for source in node.inputs]
        (scaled,) = addition.outputs
        scaled.name = f"{target.name}.se"
        consumer_nodes = (
            [by_name[consumer.name] for consumer in point.consumer_nodes]
            if point.consumer_nodes
            else by_name.values()
        )
        for consumer in consumer_nodes:
            consumer.inputs = [scaled if source is target else source for source in consumer.inputs]
        if point.consumer_nodes is None:
            inner.outputs = [scaled if output is target else output for output in inner.outputs]
        if is_ours:
            block._symbol = inner.to_symbol()
        else:
            block._cached_graph = (block._cached_graph[0], inner.to_symbol())
            _make_gated(block)  # only so that printing it shows its gates
        return True


def _is_symbol_block(block: gluon.Block) -> bool:
    return isinstance(block, gluon.SymbolBlock | GraphBlock)


def _register_gate(
    block: gluon.Block, path: str, name: str, point: InsertionPoint, make_gate: Callable[[str], AddedGate]
) -> AddedGate:
    gate = make_gate(f"{block.prefix}{name}_")
    gate.path = f"{path}.{name}".lstrip(".")
    gate.saved_as = f"{point.node.name}.se" if point.consumer_nodes is None else gate.path
    setattr(block, name, gate)
    return gate
