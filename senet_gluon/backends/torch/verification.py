"""Whether the torch backend supports a network and a loss, and computes what MXNet computes on the CPU."""

from functools import partial

import numpy as np
import torch

from senet_gluon.backends.task import Loss, takes_class_indices
from senet_gluon.backends.torch.cuda import configure_cudnn
from senet_gluon.backends.torch.lowering import LoweredGraph, to_tensor
from senet_gluon.backends.torch.registry import UnsupportedByTorchError
from senet_gluon.equivalence import (
    GRADIENTS,
    Computation,
    Results,
    VerificationError,
    generate_random_inputs,
    name_outputs,
)
from senet_gluon.graph.gradient_verification import Mode, verify_gradients
from senet_gluon.graph.ir import Graph, Shape, name_inputs, reduce_batch_size
from senet_gluon.graph.passes import pipelines
from senet_gluon.graph.trace_verification import require_hybrid_blocks, trace_and_verify_structure
from senet_gluon.graph.tracing import NotHybridizableError, get_named_parameters
from senet_gluon.runtime import gluon, mx, nn


def trace_for_torch(block: gluon.Block, shapes: list[Shape], training: bool, role: str) -> Graph:
    """`role` names the block in the error, if it has no graph or has an unsupported operator."""
    try:
        require_hybrid_blocks(block)
        graph = trace_and_verify_structure(block, shapes, mx.cpu(), training)
    except NotHybridizableError as error:
        raise UnsupportedByTorchError(
            f"this {role}, which can't be traced ({str(error).rstrip('.')})"
        ) from error
    LoweredGraph(graph, torch.device("cpu"), training)
    return graph


def create_gradient_function(
    graph: Graph, values: Results, trainable: list[str], device: torch.device, uses_moments: bool = False
) -> Computation:
    """The counterpart of the MXNet function in `verify_gradients`, in float32."""
    lowered = LoweredGraph(graph, device, training=True, uses_moments=uses_moments)
    parameters = {
        name: to_tensor(value, device).requires_grad_(name in trainable) for name, value in values.items()
    }

    def compute_gradients(*batches: np.ndarray) -> Results:
        inputs = name_inputs(to_tensor(batch, device).requires_grad_() for batch in batches)
        targets = inputs | {name: parameters[name] for name in trainable}
        with configure_cudnn():
            outputs, _ = lowered(lowered.select_variables(parameters | inputs), lowered.draw_noise())
            terms = [y * to_tensor(generate_random_inputs(y.shape, 1)[0], device) for y in outputs]
            terms += [0 * x for x in inputs.values()]  # the outputs may be constant
            total = torch.stack([term.sum() for term in terms]).sum()
            gradients = torch.autograd.grad(total, list(targets.values()), materialize_grads=True)
        results = name_outputs([output.detach().cpu().numpy() for output in outputs])
        return results | {f"the gradient of {name}": g.cpu().numpy() for name, g in zip(targets, gradients)}

    return compute_gradients


def verify_lowering(graph: Graph, block: gluon.Block, device: torch.device, role: str) -> None:
    graph = reduce_batch_size(graph)
    reference, mode = (
        pipelines.rewrite(graph, pipelines.TRAINABLE),
        Mode(mx.cpu(), training=True, recording=True),
    )
    try:
        verify_gradients(
            graph,
            reference,
            get_named_parameters(block),
            mode,
            GRADIENTS,
            partial(create_gradient_function, device=device),
        )
    except VerificationError as error:
        raise UnsupportedByTorchError(f"this {role}, since it differs from MXNet: {error}") from error


def trace_loss(loss: Loss, batch_size: int, class_count: int, weight_width: int) -> tuple[gluon.Block, Graph]:
    block = nn.HybridLambda(lambda F, *arguments: loss(*arguments))
    shapes: list[Shape] = [
        (batch_size, class_count),
        (batch_size,) if takes_class_indices(loss) else (batch_size, class_count),
    ]
    return block, trace_for_torch(
        block, shapes + [(batch_size, weight_width)] * bool(weight_width), True, "loss"
    )
