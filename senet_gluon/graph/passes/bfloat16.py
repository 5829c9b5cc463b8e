"""Training in bfloat16: convolutions, and the layers between them. Weights, gates and the loss stay exact."""

from collections.abc import Callable
from functools import cache

from senet_gluon.graph.ir import VARIABLE, Graph, Node, Shape, count_macs, op
from senet_gluon.graph.se_blocks import is_feature_map

_BLOCK = 16  # oneDNN's; at other widths a map is in the plain layout, where bfloat16 is slower
_MIN_MAC_FRACTION = 0.6  # of the multiply-adds


def compute_in_bfloat16(graph: Graph) -> None:
    """Cast each suitable convolution's inputs, and cast back only before an operator that can't follow."""
    shapes = graph.infer_shapes()
    bfloat16_nodes: set[Node] = set()
    to_bfloat16, to_float = _create_caster("bfloat16"), _create_caster("float32")
    for node in graph.sort_topologically():
        if _is_suitable(node, shapes) or (node.op == "elemwise_add" and bfloat16_nodes & set(node.inputs)):
            node.inputs = [
                source if source in bfloat16_nodes else to_bfloat16(source) for source in node.inputs
            ]
            bfloat16_nodes.add(node)
        elif (
            _can_follow(node) and node.inputs[0] in bfloat16_nodes
        ):  # BatchNorm's own weights stay in float32
            bfloat16_nodes.add(node)
        else:
            node.inputs = [to_float(source) if source in bfloat16_nodes else source for source in node.inputs]
    graph.outputs = [to_float(node) if node in bfloat16_nodes else node for node in graph.outputs]


def should_use_bfloat16(graph: Graph) -> bool:
    """Decided from shapes, not timings, so that the result is the same for every run and rank."""
    shapes, work = graph.infer_shapes(), count_macs(graph)
    suitable = sum(amount for node, amount in work.items() if _is_suitable(node, shapes))
    return suitable > _MIN_MAC_FRACTION * sum(work.values())


def _create_caster(dtype: str) -> Callable[[Node], Node]:
    """One cast serves all of a node's consumers."""

    def cast(node: Node) -> Node:
        if node.get("__grad_req__") == "add":  # oneDNN's cast drops a gradient that should be accumulated
            node = op("_mul_scalar", f"{node.name}.copy", node, scalar=1)
        return op("amp_cast", f"{node.name}.{dtype}", node, dtype=dtype)

    return cache(cast)


def _is_suitable(node: Node, shapes: dict[Node, Shape]) -> bool:
    """Not a stem, a gate's layer or a grouped convolution."""
    if node.op != "Convolution" or len(shapes[node]) != 4 or node.inputs[1].op != VARIABLE:
        return False
    whole_blocks = shapes[node][1] % _BLOCK == shapes[node.inputs[0]][1] % _BLOCK == 0
    dense = node.get("num_group", 1) == 1 and node.get("layout", "NCHW") == "NCHW"
    return whole_blocks and dense and is_feature_map(shapes[node.inputs[0]])


def _can_follow(node: Node) -> bool:
    if node.op == "BatchNorm":
        return node.get("axis", 1) == 1 and not node.get("output_mean_var")
    if node.op == "Pooling":
        plain = node.get("pooling_convention", "valid") == "valid" and not node.get("global_pool")
        return plain and node.get("pool_type", "max") in ("max", "avg")
    return node.op == "Activation" and node.get("act_type") == "relu"
