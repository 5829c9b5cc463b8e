"""An MXNet symbol as linked nodes that passes can edit."""

import ast
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypedDict, overload

import numpy as np
import numpy.typing as npt

from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.runtime import mx

Shape = tuple[int, ...]
Nesting = int | list["Nesting"]
_VERIFICATION_MACS = 10**9  # of one forward pass
VARIABLE = "null"
# Selects an operator's second or later output, so that every input is a node.
GET_ITEM = "<output>"


class StoredNode(TypedDict, total=False):
    attrs: dict[str, str]


class Subgraph(TypedDict):
    """A symbol's JSON, as far as we read it."""

    nodes: list[StoredNode]


@dataclass(eq=False)
class Node:
    op: str
    name: str
    inputs: list["Node"] = field(default_factory=list, repr=False)
    attrs: dict[str, str] = field(default_factory=dict)
    value: np.ndarray | None = field(default=None, repr=False)  # of a parameter
    subgraphs: list[Subgraph] = field(default_factory=list, repr=False)  # of a fused operator

    @overload
    def get(self, key: str) -> object: ...

    @overload
    def get[T](self, key: str, default: T) -> T: ...

    def get(self, key: str, default: object = None) -> object:
        """An attribute as a Python value, which has the type of its default."""
        text = self.attrs.get(key, "None")
        try:
            value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            return text
        if value in (None, ()):
            return default
        return tuple(value) if isinstance(value, list) else value

    def get_integer(self, key: str) -> int:
        return int(self.attrs[key])

    def get_float(self, key: str) -> float:
        return float(self.attrs[key])

    def get_integers(self, key: str) -> tuple[int, ...]:
        """MXNet takes one number where it takes a tuple. A slice's open ends are None."""
        value: int | tuple[int, ...] = self.get(key, ())
        return value if isinstance(value, tuple) else (value,)

    @property
    def array(self) -> np.ndarray:
        assert self.value is not None, f"{self.name} is not a parameter"
        return self.value

    @property
    def is_data(self) -> bool:
        return self.op == VARIABLE and self.value is None and bool(re.fullmatch(r"data\d*", self.name))

    def clone(self) -> "Node":
        return replace(self, inputs=list(self.inputs), attrs=dict(self.attrs))

    def replace_with(self, other: "Node") -> None:
        """Take the operator, inputs and attributes of `other`, keeping this node's name and consumers."""
        vars(self).update(vars(other.clone()), name=self.name)


def op(kind: str, name: str, *inputs: Node, **attrs: object) -> Node:
    return Node(kind, name, list(inputs), {key: str(value) for key, value in attrs.items()})


def parameter(name: str, value: npt.ArrayLike, trainable: bool = True) -> Node:
    attrs = {} if trainable else {"__grad_req__": "null"}
    return Node(VARIABLE, name, attrs=attrs, value=np.ascontiguousarray(value, np.float32))


def find_ancestors(
    outputs: Iterable[Node], sources: Callable[[Node], list[Node]] = lambda node: node.inputs
) -> list[Node]:
    """The nodes and all that they depend on, inputs first."""
    order, visited = [], set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in visited:
            visited.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(sources(node)))
    return order


def name_inputs[T](values: Iterable[T]) -> dict[str, T]:
    return {f"data{index or ''}": value for index, value in enumerate(values)}


@dataclass
class Graph:
    """A network, and the shapes that it is analyzed at. Its inputs are named `data`, `data1`, `data2`..."""

    outputs: list[Node]
    input_shape: Shape
    other_inputs: tuple[Shape, ...] = ()
    nesting: Nesting = 0  # of the outputs, in Gluon's notation

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return name_inputs((self.input_shape, *self.other_inputs))

    def with_outputs(self, outputs: list[Node]) -> "Graph":
        """The same nodes, with other outputs."""
        return Graph(outputs, self.input_shape, self.other_inputs)

    def resized(self, resize: Callable[[Shape], Shape]) -> "Graph":
        """The same nodes, at other input shapes."""
        return replace(
            self, input_shape=resize(self.input_shape), other_inputs=tuple(map(resize, self.other_inputs))
        )

    @classmethod
    def from_symbol(cls, symbol: mx.sym.Symbol, params: dict[str, np.ndarray], input_shape: Shape) -> "Graph":
        document = json.loads(symbol.tojson())
        nodes: list[Node] = []

        def resolve(entry: list[int]) -> Node:
            node, index = nodes[entry[0]], entry[1]
            return op(GET_ITEM, f"{node.name}.{index}", node, index=index) if index else node

        for raw in document["nodes"]:
            inputs = [resolve(entry) for entry in raw["inputs"]]
            value = params.get(raw["name"]) if raw["op"] == VARIABLE else None
            attrs, subgraphs = raw.get("attrs", {}), raw.get("subgraphs", [])
            nodes.append(Node(raw["op"], raw["name"], inputs, attrs, value, subgraphs))
        return cls([resolve(head) for head in document["heads"]], tuple(input_shape))

    def sort_topologically(self) -> list[Node]:
        return find_ancestors(self.outputs)

    def get_parameters(self) -> dict[str, np.ndarray]:
        return {
            name: node.value for node, name in self.compute_unique_names().items() if node.value is not None
        }

    def find_consumers(self) -> dict[Node, list[Node]]:
        """The consumers of each node. A graph output counts as its own consumer."""
        consumer_nodes = defaultdict(list)
        for node in self.sort_topologically():
            for source in node.inputs:
                consumer_nodes[source].append(node)
        for node in self.outputs:
            consumer_nodes[node].append(node)
        return consumer_nodes

    def copy(self, batch: int | None = None) -> "Graph":
        """A copy to edit, with unique names. Parameter values are shared: replace them, never write."""
        node_map: dict[Node, Node] = {}
        for node, name in self.compute_unique_names().items():
            inputs = [node_map[source] for source in node.inputs]
            node_map[node] = replace(node, name=name, inputs=inputs, attrs=dict(node.attrs))
        clone = replace(self, outputs=[node_map[node] for node in self.outputs])
        return clone.resized(lambda shape: (batch, *shape[1:])) if batch else clone

    def assign_unique_names(self) -> None:
        for node, name in self.compute_unique_names().items():
            node.name = name

    def compute_unique_names(self) -> dict[Node, str]:
        """Variables with no value are bound by name and keep theirs. The rest are numbered if they clash."""
        nodes = self.sort_topologically()
        names = {node: node.name for node in nodes}
        bound = {node for node in nodes if node.op == VARIABLE and node.value is None}
        taken = {node.name for node in bound}
        for node in nodes:
            if node not in bound:
                name_outputs = (f"{node.name}_{n}" if n else node.name for n in itertools.count())
                names[node] = next(name for name in name_outputs if name not in taken)
                taken.add(names[node])
        return names

    def to_symbol(self) -> mx.sym.Symbol:
        entries: dict[Node, list[int]] = {}
        nodes: list[dict[str, object]] = []
        for node, name in self.compute_unique_names().items():
            inputs = [entries[source] for source in node.inputs]
            if node.op == GET_ITEM:
                entries[node] = [inputs[0][0], node.get_integer("index"), 0]
                continue
            entries[node] = [len(nodes), 0, 0]
            attrs = dict(node.attrs)
            if node.value is not None:
                attrs["__shape__"] = str(node.value.shape)
            nodes.append({"op": node.op, "name": name, "attrs": attrs, "inputs": inputs})
            if node.subgraphs:
                nodes[-1]["subgraphs"] = node.subgraphs
        document = {
            "nodes": nodes,
            "arg_nodes": [index for index, node in enumerate(nodes) if node["op"] == VARIABLE],
            "heads": [entries[node] for node in self.outputs],
            "attrs": {"mxnet_version": ["int", 10901]},  # else MXNet "upgrades" the graph
        }
        return mx.sym.load_json(json.dumps(document))

    def infer_shapes(self) -> dict[Node, Shape]:
        nodes = self.sort_topologically()
        try:
            used = {node.name for node in nodes if node.is_data}
            known = {name: tuple(shape) for name, shape in self.input_shapes.items() if name in used}
            _, shapes, _ = self.with_outputs(nodes).to_symbol().infer_shape_partial(**known)
        except mx.MXNetError as error:
            raise SenetError(
                f"The network can't take input of shape {self.input_shape}: {get_error_summary(error)}"
            ) from error
        return {node: tuple(shape or ()) for node, shape in zip(nodes, shapes)}


def count_macs(graph: Graph) -> dict[Node, int]:
    """Of each convolution and dense layer, for one image."""
    shapes = graph.infer_shapes()
    layers = [node for node in graph.sort_topologically() if node.op in ("Convolution", "FullyConnected")]
    return {
        node: math.prod(shapes[node]) * math.prod(shapes[node.inputs[1]][1:]) // graph.input_shape[0]
        for node in layers
    }


def reduce_batch_size(graph: Graph) -> Graph:
    """The graph at a batch size that is cheap to verify, if its outputs follow the batch size."""
    batch_size = graph.input_shape[0]
    reduced_size = max(2, _VERIFICATION_MACS // max(1, sum(count_macs(graph).values())))
    if reduced_size >= batch_size or any(shape[0] != batch_size for shape in graph.other_inputs):
        return graph
    reduced = graph.resized(lambda shape: (reduced_size, *shape[1:]))
    with suppress(SenetError):
        shapes = reduced.infer_shapes()
        if all(shapes[node][:1] == (reduced_size,) for node in graph.outputs):
            return reduced
    return graph


def generalize_batch_size(graph: Graph, batch_size: int = 2) -> Graph:
    """The graph at `batch_size`, if it accepts that. At size 1, the batch axis looks broadcast."""
    with suppress(SenetError):
        resized = graph.resized(lambda shape: (batch_size, *shape[1:]))
        shapes = resized.infer_shapes()
        reshapes = [
            node for node in shapes if node.op == "Reshape"
        ]  # MXNet checks their sizes only when it runs
        if all(math.prod(shapes[node]) == math.prod(shapes[node.inputs[0]]) for node in reshapes):
            return resized
    return graph
