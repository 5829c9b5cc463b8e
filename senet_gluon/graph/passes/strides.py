"""Moving a stride to earlier layers, which then skip the positions that nothing reads."""

from senet_gluon.graph.ir import Graph, Node, op
from senet_gluon.graph.operators import ADDS, MULTIPLIES, is_elementwise
from senet_gluon.graph.passes.inference import is_convolution
from senet_gluon.graph.se_blocks import is_feature_map


def hoist_strides(graph: Graph) -> None:
    """In the original ResNet, a stage's output is read only by 1x1 convolutions of stride 2."""
    shapes, consumers = graph.infer_shapes(), graph.find_consumers()

    def get_map_inputs(node: Node) -> list[Node]:
        """Of an operator that treats each position on its own. A gate is not a map."""
        maps = [source for source in node.inputs if is_feature_map(shapes[source])]
        is_pointwise = is_elementwise(node) or node.op in ADDS | MULTIPLIES
        is_aligned = all(len(shapes[source]) == 4 for source in node.inputs) and all(
            shapes[source] == shapes[node] for source in maps
        )
        return maps if is_pointwise and is_aligned else []

    def can_absorb_stride(node: Node) -> bool:
        if is_convolution(node):
            return node.get("stride", (1, 1)) == (1, 1)
        return any(
            len(consumers[source]) == 1 and can_absorb_stride(source) for source in get_map_inputs(node)
        )

    def subsample(node: Node, stride: tuple[int, ...]) -> None:
        if is_convolution(node):
            node.attrs["stride"] = str(stride)
            return
        for source in dict.fromkeys(get_map_inputs(node)):
            if len(consumers[source]) == 1 and can_absorb_stride(source):
                subsample(source, stride)
            else:
                pool = op("Pooling", f"{source.name}.strided", source, kernel=(1, 1), stride=stride)
                node.inputs = [pool if each is source else each for each in node.inputs]

    for node in reversed(graph.sort_topologically()):
        stride, *other_strides = {_get_subsampling_stride(consumer) for consumer in consumers[node]}
        if not other_strides and stride != (1, 1) and node not in graph.outputs and can_absorb_stride(node):
            subsample(node, stride)
            for consumer in consumers[node]:
                consumer.attrs["stride"] = "(1, 1)"


def _get_subsampling_stride(node: Node) -> tuple[int, ...]:
    is_subsampling = is_convolution(node) and node.get("kernel") == (1, 1) and not any(node.get("pad", ()))
    return node.get("stride", (1, 1)) if is_subsampling else (1, 1)
