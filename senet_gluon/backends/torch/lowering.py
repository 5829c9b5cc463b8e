"""A graph, at fixed input shapes, as a pure function of PyTorch tensors."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from senet_gluon.backends.torch import arithmetic, layers, shape_operators  # noqa: F401  (registration)
from senet_gluon.backends.torch.moments import rewrite_with_moments
from senet_gluon.backends.torch.registry import (
    CONVERTERS,
    LoweringContext,
    Operation,
    UnsupportedByTorchError,
)
from senet_gluon.graph.execution import apply_operator
from senet_gluon.graph.ir import GET_ITEM, VARIABLE, Graph
from senet_gluon.runtime import mx

_CONSTANT_OPERATORS = ("_zeros", "_ones", "_full", "_arange", "_eye", "_linspace")


class _Step(NamedTuple):
    operation: Operation
    inputs: list[tuple[int, int]]  # (slot, output index)
    released_slots: list[int]


def to_tensor(values: np.ndarray, device: torch.device) -> Tensor:
    """A float32 copy. With four axes it is stored channels last, which the convolutions then propagate."""
    tensor = torch.tensor(values, dtype=torch.float32, device=device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


class LoweredGraph:
    """Slots hold the variables, the constants, the noise and then each step's outputs, in that order."""

    def __init__(
        self, graph: Graph, device: torch.device, training: bool, uses_moments: bool = False
    ) -> None:
        graph, self._device = graph.copy(), device
        context = LoweringContext(graph.infer_shapes(), training)
        if uses_moments:
            rewrite_with_moments(graph, context.shapes)
        nodes = graph.sort_topologically()
        variables = [node for node in nodes if node.op == VARIABLE]
        constants = [node for node in nodes if node.op in _CONSTANT_OPERATORS]
        operators = [node for node in nodes if node.op not in (VARIABLE, GET_ITEM, *_CONSTANT_OPERATORS)]
        if unsupported := sorted({node.op for node in operators} - CONVERTERS.keys()):
            raise UnsupportedByTorchError(f"the operator {', '.join(unsupported)}")
        operations = [CONVERTERS[node.op](node, context) for node in operators]

        self.variable_names = [node.name for node in variables]
        self._noise_shapes = list(context.noise_shapes.values())
        self._constants = []
        for node in constants:
            if "shape" in node.attrs:  # it may be inferred from the consumers
                node.attrs["shape"] = str(context.shapes[node])
            with mx.cpu():
                self._constants.append(to_tensor(apply_operator(node, [])[0].asnumpy(), device))
        noise_start = len(variables) + len(constants)
        sources = {node: (slot, 0) for slot, node in enumerate(variables + constants)}
        sources |= {
            node: (slot, 0) for slot, node in enumerate(operators, noise_start + len(self._noise_shapes))
        }
        sources |= {n: (sources[n.inputs[0]][0], n.get_integer("index")) for n in nodes if n.op == GET_ITEM}
        noise_sources = {node: [(slot, 0)] for slot, node in enumerate(context.noise_shapes, noise_start)}
        self._outputs = [sources[node] for node in graph.outputs]
        self._statistics = [
            (sources[norm][0], index) for norm in context.updating_norms for index in (-2, -1)
        ]
        # For each batch statistic that `__call__` returns: the running statistic, and the weight of the
        # update.
        self.running_updates = [
            (source.name, 1 - norm.get("momentum", 0.9))
            for norm in context.updating_norms
            for source in norm.inputs[3:]
        ]
        inputs = [
            [sources[source] for source in node.inputs] + noise_sources.get(node, []) for node in operators
        ]
        last_use = {slot: index for index, used in enumerate(inputs) for slot, _ in used}
        self._steps = [_Step(operation, used, []) for operation, used in zip(operations, inputs)]
        for slot in last_use.keys() - set(map(itemgetter(0), self._outputs + self._statistics)):
            self._steps[last_use[slot]].released_slots.append(slot)

    def draw_noise(self) -> list[Tensor]:
        return [torch.rand(shape, device=self._device) for shape in self._noise_shapes]

    def select_variables(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [tensors[name] for name in self.variable_names]

    def __call__(
        self, variables: Sequence[Tensor], noise: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the batch statistics in the order of `running_updates`."""
        slots: list[tuple[Tensor, ...]] = [(tensor,) for tensor in (*variables, *self._constants, *noise)]
        for operation, inputs, released_slots in self._steps:
            result = operation(*[slots[slot][index] for slot, index in inputs])
            slots.append(result if isinstance(result, tuple) else (result,))
            for slot in released_slots:
                slots[slot] = ()
        return [slots[s][i] for s, i in self._outputs], [slots[s][i] for s, i in self._statistics]
