"""Identity initialization of a new gate."""

import numpy as np

from senet_gluon.equivalence import generate_random_inputs
from senet_gluon.errors import SenetError
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.ir import VARIABLE, Graph, op, parameter
from senet_gluon.graph.se_blocks import SEBlockMatch, get_weights


def compute_identity_parameters(graph: Graph, se_block: SEBlockMatch) -> tuple[dict[str, np.ndarray], float]:
    """Parameters for the gate's last layer that make every gate one positive constant, and that constant.

    The weight is zero and still gets a gradient. The bias is zero unless the gates would then be zero.
    """
    if not se_block.weighted_layers:
        raise SenetError("This gate has no weights, so it can't start by leaving the map as it is.")
    weight, *others = get_weights(se_block.weighted_layers[-1])
    for start in (0, 1):
        values = {weight.name: np.zeros_like(weight.array)}
        values |= {bias.name: np.full_like(bias.array, start) for bias in others[:1]}
        gates = _evaluate_gates(graph, se_block, values)
        if gates.min() > 0.01 and np.ptp(gates) < 1e-6:
            return values, float(gates.flat[0])
    raise SenetError(
        "This gate can't start by leaving the map as it is: with its last layer at zero, it must give one "
        "positive number for every image and channel. End it in a sigmoid, or in a layer with a bias."
    )


def _evaluate_gates(graph: Graph, se_block: SEBlockMatch, values: dict[str, np.ndarray]) -> np.ndarray:
    """The gate alone, so that the layers before it needn't run."""
    shape = (2, *graph.infer_shapes()[se_block.squeezed][1:])
    node_map = {se_block.squeezed: op(VARIABLE, "data")}
    for node in Graph([se_block.gates], shape).sort_topologically():
        if node.name in values:
            node_map[node] = parameter(node.name, values[node.name])
        elif node not in node_map:
            node_map[node] = node.clone()
            node_map[node].inputs = [node_map[source] for source in node.inputs]
    return Executable(Graph([node_map[se_block.gates]], shape), interpreted=True)(
        generate_random_inputs(shape, 1)[0]
    )[0]
