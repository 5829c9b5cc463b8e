"""Locating the last layer of a classifier."""

from senet_gluon.graph.ir import VARIABLE, Graph, Node
from senet_gluon.graph.operators import ADAPTIVE_POOL, ALIASES, RESHAPES

SOFTMAXES = {"softmax", "log_softmax", "SoftmaxActivation"}
# Scaling their input by a positive number scales their output by the same.
_HOMOGENEOUS = RESHAPES | ALIASES | {"Pooling", ADAPTIVE_POOL, "mean", "sum", "max", "relu", "_mul_scalar"}


def find_output_node(graph: Graph) -> Node:
    """The node that computes the output, behind any reshapes and copies."""
    node = graph.outputs[0]
    while node.op in RESHAPES | ALIASES:
        node = node.inputs[0]
    return node


def find_logit_scale_parameters(graph: Graph) -> list[str]:
    """The parameters that, scaled together, scale the logits and nothing else; none if there are no such."""
    consumers, node = graph.find_consumers(), find_output_node(graph)
    if node.op in SOFTMAXES:
        node = node.inputs[0]
    while node.op in _HOMOGENEOUS or node.get("act_type") == "relu":
        node = node.inputs[0]
    is_linear = node.op in ("FullyConnected", "Convolution") or node.get("fix_gamma") is False
    params = node.inputs[1:3] if is_linear else []
    unshared = all(param.op == VARIABLE and len(consumers[param]) == 1 for param in params)
    return [param.name for param in params] if unshared else []


def ends_in_sigmoid(graph: Graph) -> bool:
    last = find_output_node(graph)
    return last.get("act_type", last.op) in ("sigmoid", "LogisticRegressionOutput")


def remove_output_sigmoid(graph: Graph) -> bool:
    """Make the graph return logits, and report whether it was a multi-label network's probabilities."""
    if has_sigmoid := ends_in_sigmoid(graph):
        graph.outputs = [find_output_node(graph).inputs[0]]
    return has_sigmoid
