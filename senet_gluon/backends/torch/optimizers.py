"""Muon, SGD, NAG and Adam on flat buffers, with the arithmetic and the state of MXNet's optimizers."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from senet_gluon.backends.mxnet.optimizers import get_optimizer_scalars
from senet_gluon.backends.protocol import Arrays
from senet_gluon.backends.torch.parameters import FlatLayout
from senet_gluon.backends.torch.registry import UnsupportedByTorchError
from senet_gluon.graph.ir import Shape
from senet_gluon.muon import (
    NEWTON_SCHULZ_COEFFICIENTS,
    NEWTON_SCHULZ_STEPS,
    Muon,
    UpdateRule,
    get_block_shape,
)
from senet_gluon.runtime import gluon, mx

_SUPPORTED = (Muon, mx.optimizer.SGD, mx.optimizer.NAG, mx.optimizer.Adam)


def validate_optimizer(kind: type) -> None:
    if kind not in _SUPPORTED:
        raise UnsupportedByTorchError(f"the optimizer {kind.__name__}, only muon, sgd, nag and adam")


class FlatOptimizer:
    """The MXNet optimizer only supplies the hyperparameters. `update` has no host-side state to capture."""

    def __init__(
        self,
        source: mx.optimizer.Optimizer,
        parameters: dict[str, gluon.Parameter],
        batch_size: int,
        device: torch.device,
    ) -> None:
        self._source, self._gradient_scale = source, source.rescale_grad / batch_size
        self._is_adam, self._is_muon = isinstance(source, mx.optimizer.Adam), isinstance(source, Muon)
        source.param_dict = dict(enumerate(parameters.values()))
        groups: dict[tuple[UpdateRule, Shape], dict[str, Shape]] = defaultdict(dict)
        for index, (name, parameter) in enumerate(parameters.items()):
            rule = (
                source.get_update_rule(index, parameter.shape)
                if self._is_muon
                else UpdateRule(False, 1.0, source._get_wd(index))
            )
            rule = rule._replace(lr_multiplier=rule.lr_multiplier * parameter.lr_mult)
            groups[rule, parameter.shape if rule.is_orthogonal else (math.prod(parameter.shape) % 8 == 0,)][
                name
            ] = parameter.shape
        self.layout = FlatLayout(list(groups.values()), device)
        self._groups = [(*key, part) for key, part in zip(groups, self.layout.group_slices)]
        self.weights, self.gradients = self.layout.create_buffer(), self.layout.create_buffer()
        suffixes = ("/0", "/1") if self._is_adam else ("",) if self._is_muon or source.momentum else ()
        self.states = {suffix: self.layout.create_buffer() for suffix in suffixes}
        self._learning_rate = torch.zeros((), device=device)

    def set_learning_rate(self, learning_rate: float, step_index: int) -> None:
        source, update_count = self._source, self._source.begin_num_update + step_index + 1
        if source.lr_scheduler is not None:
            learning_rate = source.lr_scheduler(update_count)
        if self._is_adam:
            learning_rate *= math.sqrt(1 - source.beta2**update_count) / (1 - source.beta1**update_count)
        self._learning_rate.fill_(learning_rate)

    def update(self) -> None:
        source, orthogonal = self._source, []
        for rule, shape, part in self._groups:
            weight, gradient = self.weights[part], self.gradients[part] * self._gradient_scale
            states, rate = (
                [state[part] for state in self.states.values()],
                self._learning_rate * rule.lr_multiplier,
            )
            if self._is_adam and rule.weight_decay:  # only Adam clips the sum
                gradient.add_(weight, alpha=rule.weight_decay)
            if source.clip_gradient is not None:
                gradient.clamp_(-source.clip_gradient, source.clip_gradient)
            if rule.is_orthogonal:
                torch.add(gradient, states[0], alpha=source.momentum, out=states[0])
                direction = gradient.add_(states[0], alpha=source.momentum).view(-1, *get_block_shape(shape))
                orthogonal.append(
                    (weight.view(-1, math.prod(shape)), direction, shape[0], rate, rule.weight_decay)
                )
            elif self._is_adam:
                states[0].lerp_(gradient, 1 - source.beta1)
                states[1].lerp_(gradient.square_(), 1 - source.beta2)
                weight.addcdiv_(states[0] * rate, states[1].sqrt().add_(source.epsilon), value=-1)
            else:
                self._update_with_momentum(weight, gradient, states, rate, rule.weight_decay)
        directions = orthogonalize([direction for _, direction, *_ in orthogonal])
        for (weight, _, filter_count, rate, decay), direction in zip(orthogonal, directions):
            direction = direction.reshape(weight.shape)
            if source.pretrained:
                direction *= weight.norm(dim=1, keepdim=True) / filter_count**0.5
            weight.addcmul_(direction.add_(weight, alpha=decay), rate, value=-1)

    def _update_with_momentum(
        self, weight: Tensor, gradient: Tensor, states: list[Tensor], rate: Tensor, decay: float
    ) -> None:
        """As in MXNet, the velocity includes the learning rate."""
        momentum = self._source.momentum
        if decay and self._is_muon:
            weight.addcmul_(weight, rate, value=-decay / (1 - momentum))
        elif decay:
            gradient.add_(weight, alpha=decay)
        step = gradient.mul_(-rate)
        for velocity in states:
            torch.add(step, velocity, alpha=momentum, out=velocity)
            step = (
                velocity
                if isinstance(self._source, mx.optimizer.SGD)
                else step.add_(velocity, alpha=momentum)
            )
        weight.add_(step)

    def get_state(self) -> Arrays:
        return get_optimizer_scalars(self._source) | {
            f"momentum/{name}{suffix}": values
            for suffix, buffer in self.states.items()
            for name, values in self.layout.read_arrays(buffer).items()
        }

    def load_state(self, state: Arrays) -> None:
        for suffix, buffer in self.states.items():
            names = self.layout.create_views(buffer)
            self.layout.write_arrays(buffer, {name: state[f"momentum/{name}{suffix}"] for name in names})


def orthogonalize(batches: list[Tensor]) -> list[Tensor]:
    """Newton-Schulz on the Gram matrices of the short sides. Those of one size iterate as one batch."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    products: dict[int, Tensor] = {}
    for size in {min(batch.shape[1:]) for batch in batches}:
        members = {
            i: x.mT if x.shape[1] > x.shape[2] else x
            for i, x in enumerate(batches)
            if min(x.shape[1:]) == size
        }
        gram = torch.cat([x @ x.mT for x in members.values()])
        squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-20
        gram, product = gram / squared_norm, torch.eye(size, device=gram.device) * squared_norm.rsqrt()
        for step in range(NEWTON_SCHULZ_STEPS):
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            polynomial.diagonal(dim1=1, dim2=2).add_(a)
            product = polynomial @ product
            if step + 1 < NEWTON_SCHULZ_STEPS:
                gram = polynomial @ gram @ polynomial
        products |= zip(members, product.split([len(x) for x in members.values()]))
    return [x @ products[i] if x.shape[1] > x.shape[2] else products[i] @ x for i, x in enumerate(batches)]
