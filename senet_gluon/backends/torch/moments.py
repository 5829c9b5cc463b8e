"""The moments pass: BatchNorm and the SE block after it from one reduction and one multiply-add.

The squeeze of a BatchNorm's output is an affine function of each image's channel means. Those means also
give the batch statistics. The normalization and the gates are then one (N, C) scale and one (N, C) shift.
It is only faster if a compiler fuses the elementwise operations.
"""

import torch
from torch import Tensor

from senet_gluon.backends.torch.registry import LoweringContext, Operation, register_converter
from senet_gluon.graph.attributes import parse_epsilon
from senet_gluon.graph.ir import GET_ITEM, Graph, Node, Shape, op
from senet_gluon.graph.se_blocks import find_se_blocks, is_feature_map, is_global_average

_MOMENTS, _SCALE_AND_SHIFT = "<moments>", "<scale and shift>"


def rewrite_with_moments(graph: Graph, shapes: dict[Node, Shape]) -> None:
    """MXNet can't infer the shapes of the new operators, so `shapes` must be inferred before."""
    consumers = graph.find_consumers()
    se_blocks = {match.features: match for match in find_se_blocks(graph, shapes)}
    for norm in graph.sort_topologically():
        is_training_norm = (
            norm.op == "BatchNorm" and norm.get("axis", 1) == 1 and not norm.get("use_global_stats")
        )
        if not is_training_norm or norm.get("output_mean_var") or not is_feature_map(shapes[norm]):
            continue
        moments = Node(_MOMENTS, f"{norm.name}.moments", list(norm.inputs), dict(norm.attrs))
        affine = [op(GET_ITEM, f"{moments.name}.{index}", moments, index=index) for index in (1, 2)]
        match = se_blocks.get(norm)
        if (
            match
            and set(consumers[norm]) == {match.squeeze, match.scale}
            and is_global_average(match.squeeze, shapes)
        ):
            match.scale.replace_with(op(_SCALE_AND_SHIFT, "", norm.inputs[0], *affine, match.gates))
            match.squeeze.replace_with(op("Reshape", "", moments))
        else:
            norm.replace_with(op(_SCALE_AND_SHIFT, "", norm.inputs[0], *affine))


@register_converter(_MOMENTS)
def _convert_moments(node: Node, context: LoweringContext) -> Operation:
    """Returns the squeeze, the scale, the shift, the batch mean and the batch variance."""
    axes, epsilon = list(range(2, len(context.shapes[node.inputs[0]]))), parse_epsilon(node)
    is_gamma_fixed = node.get("fix_gamma", True)
    context.updating_norms.append(node)

    def compute_moments(x: Tensor, gamma: Tensor, beta: Tensor, *running: Tensor) -> tuple[Tensor, ...]:
        image_means, mean_squares = x.float().mean(axes), x.float().square().mean(axes)
        mean = image_means.mean(0)
        variance = (mean_squares.mean(0) - mean.square()).clamp_min(0)
        scale = torch.rsqrt(variance + epsilon) * (1 if is_gamma_fixed else gamma)
        shift = beta - mean * scale
        return image_means * scale + shift, scale, shift, mean.detach(), variance.detach()

    return compute_moments


@register_converter(_SCALE_AND_SHIFT)
def _convert_scale_and_shift(node: Node, context: LoweringContext) -> Operation:
    shape = (-1, context.shapes[node][1]) + (1,) * (len(context.shapes[node]) - 2)

    def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor, gates: Tensor | None = None) -> Tensor:
        if gates is not None:
            scale, shift = scale * gates.flatten(1), shift * gates.flatten(1)
        return (x * scale.reshape(shape) + shift.reshape(shape)).to(x.dtype)

    return scale_and_shift
