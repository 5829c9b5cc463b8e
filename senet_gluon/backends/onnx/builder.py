"""The ONNX graph under construction, as each operator's converter sees it."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import onnx

from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import Graph, Node, Shape


class NotConvertibleError(SenetError):
    def __init__(self, what: str) -> None:
        super().__init__(f"ONNX can't express this network's {what}.")


class Builder:
    """`shapes` are for the graph's own batch size. Those at a second size show which axes are free."""

    def __init__(self, graph: Graph, dynamic_spatial_axes: bool = False) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.shapes = graph.infer_shapes()
        self.dynamic_spatial_axes = dynamic_spatial_axes

        def other(shape: Shape) -> Shape:
            return (shape[0] + 1, *shape[1:2], *((1 + dynamic_spatial_axes) * side for side in shape[2:]))

        try:
            self.other_shapes = graph.resized(other).infer_shapes()
        except SenetError as error:
            raise NotConvertibleError("fixed input shape") from error
        self.scope = ""

    def add(self, kind: str, *inputs: str, **attributes: float | str | Sequence[int]) -> str:
        name = f"{self.scope}/{kind}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def add_constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike = np.float32) -> str:
        name = f"{self.scope}/constant_{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add_integers(self, values: Sequence[int]) -> str:
        return self.add_constant(values, np.int64)

    def get_dynamic_shape(self, node: Node) -> list[int]:
        """A node's shape, with -1 for each axis that is free."""
        return [
            size if size == other else -1 for size, other in zip(self.shapes[node], self.other_shapes[node])
        ]

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        if list(shape).count(-1) > 1:
            raise NotConvertibleError("reshape with several free axes")
        return self.add("Reshape", x, self.add_integers(shape))

    def reshape_as(self, x: str, node: Node) -> str:
        """To a node's shape, from that of its input. A 0 keeps an axis as it is."""
        shape, source = self.get_dynamic_shape(node), node.inputs[0]
        pairs = zip(
            self.shapes[node], self.shapes[source], self.other_shapes[node], self.other_shapes[source]
        )
        for axis, (size, before, other, other_before) in enumerate(pairs):
            if shape[axis] == -1 and (size, other) == (before, other_before):
                shape[axis] = 0
        return self.reshape(x, shape)

    def require_fixed_size(self, node: Node) -> None:
        if -1 in self.get_dynamic_shape(node.inputs[0])[1:]:
            raise NotConvertibleError(f"{node.op} at a free size")


# Called with the builder, the node and the names of its inputs. Gives the name of each output.
Converter = Callable[..., str | list[str]]
CONVERTERS: dict[str, Converter] = {}


def register_converter[C: Converter](*operators: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register
