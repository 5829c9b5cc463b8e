"""The forward and backward pass at one input shape: eager, or compiled and captured."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from senet_gluon.backends.torch.images import augment_images
from senet_gluon.backends.torch.lowering import LoweredGraph
from senet_gluon.graph.ir import name_inputs
from senet_gluon.objective import MIN_PROBABILITY

type Tensors = dict[str, Tensor]


@dataclass
class ForwardPass:
    """`batch` has `inputs`, or the arguments of `augment_images`. For the loss it has `targets` and
    `loss_weights`.
    """

    network: LoweredGraph
    parameters: Tensors
    uses_bfloat16: bool
    ends_in_softmax: bool
    compiles: bool = False

    def __post_init__(self) -> None:
        self._run: Callable[..., tuple[Tensor, list[Tensor]]] = self._compute_logits
        if self.compiles:
            # The limit counts compilations of one function, which all networks and shapes share here.
            torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
            self._run = torch.compile(self._compute_logits, fullgraph=True, dynamic=False)

    def _compute_logits(self, batch: Tensors, noise: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if "inputs" in batch:
            x = batch["inputs"]
            x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        else:
            x = augment_images(
                batch["pixels"], batch["transforms"], batch["mean"], batch["std"], batch.get("mixup_lambda")
            )
        with torch.autocast(x.device.type, torch.bfloat16, self.uses_bfloat16, cache_enabled=False):
            outputs, statistics = self.network(
                self.network.select_variables({**self.parameters, "data": x}), noise
            )
        logits = outputs[0].flatten(1).float()
        return (logits + MIN_PROBABILITY).log() if self.ends_in_softmax else logits, statistics

    def __call__(self, batch: Tensors) -> tuple[Tensor, list[Tensor]]:
        return self._run(batch, self.network.draw_noise())


def compute_gradients(forward: ForwardPass, loss: LoweredGraph, batch: Tensors, gradients: Tensors) -> Tensor:
    """Write `gradients` and update the running statistics. Returns the logits, then a row with the loss."""
    logits, statistics = forward(batch)
    arguments = name_inputs([logits, *(batch[key] for key in ("targets", "loss_weights") if key in batch)])
    total = loss(loss.select_variables(arguments), loss.draw_noise())[0][0].sum()
    results = torch.autograd.grad(
        total, [forward.parameters[name] for name in gradients], materialize_grads=True
    )
    with torch.no_grad():
        # One fused copy needs equal strides, which differ harmlessly on axes of length 1.
        sources = [_flatten_in_memory_order(result) for result in results]
        torch._foreach_copy_([_flatten_in_memory_order(view) for view in gradients.values()], sources)
        _update_running_statistics(forward.parameters, forward.network.running_updates, statistics)
        return torch.cat([logits, total.expand(1, logits.shape[1])])


def _flatten_in_memory_order(tensor: Tensor) -> Tensor:
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).reshape(-1)


def _update_running_statistics(
    parameters: Tensors, updates: list[tuple[str, float]], statistics: list[Tensor]
) -> None:
    targets, weights = [parameters[name] for name, _ in updates], [weight for _, weight in updates]
    if len(dict(updates)) == len(updates) and len(set(weights)) == 1:
        torch._foreach_lerp_(targets, statistics, weights[0])
    else:  # a BatchNorm that is called twice must be updated in order
        for target, value, weight in zip(targets, statistics, weights):
            target.lerp_(value, weight)
