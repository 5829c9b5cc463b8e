"""Muon: Nesterov momentum whose update to each convolution is made nearly orthogonal."""

import math
from collections.abc import Hashable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from senet_gluon.runtime import NDArray, mx

# The quintic of Jordan et al., which lifts small singular values towards 1 in few steps.
NEWTON_SCHULZ_COEFFICIENTS = _A, _B, _C = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 5
# Wider layers are orthogonalized in blocks of this many filters, or it would outweigh the backward pass.
_BLOCK = 128
# At the full learning rate, a pretrained stem and its BatchNorms lose their features.
_PRETRAINED_LR_MULTIPLIER = 0.05


class ParameterGroup(Enum):
    """Parameter groups, each with its own update rule."""

    CONVOLUTION = auto()  # orthogonalized
    STEM_OR_DEPTHWISE = auto()  # stems and depthwise convolutions have too few inputs to gain from that
    DENSE = auto()
    BIAS = auto()  # biases and BatchNorm, which don't decay
    NORM = auto()  # BatchNorm's scale and shift, where they are known from other offsets
    GATE = auto()  # no decay, and a rate of their own

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "ParameterGroup":
        if len(shape) > 2:
            return cls.CONVOLUTION if len(shape) > 3 and shape[1] > 4 else cls.STEM_OR_DEPTHWISE
        return cls.DENSE if len(shape) == 2 else cls.BIAS


class UpdateRule(NamedTuple):
    is_orthogonal: bool
    lr_multiplier: float
    weight_decay: float


def get_block_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The matrices that a convolution's weight is orthogonalized in."""
    return _BLOCK if shape[0] % _BLOCK == 0 else shape[0], math.prod(shape[1:])


@mx.optimizer.register
class Muon(mx.optimizer.Optimizer):
    """Muon on convolutions and Nesterov SGD on the rest. The only state is one momentum array each.

    `conv_rate`, `gate_rate` and `norm_rate` multiply `learning_rate`. With a `conv_rate` of 0, convolutions
    take Nesterov SGD too. `parameter_groups` maps indices to groups. Others are grouped by shape.

    `pretrained` weights can have any scale, so Muon then steps in proportion to the filters' length,
    and narrow filters and offsets move slowly.
    """

    def __init__(
        self,
        momentum: float = 0.9,
        conv_rate: float = 0.25,
        conv_decay: float = 0.2,
        pretrained: bool = False,
        gate_rate: float = 1.0,
        norm_rate: float = 1.0,
        parameter_groups: Mapping[int, ParameterGroup] | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.momentum, self.conv_rate, self.conv_decay = momentum, conv_rate, conv_decay
        self.gate_rate, self.norm_rate = gate_rate, norm_rate
        self.pretrained, self.parameter_groups = pretrained, dict(parameter_groups or {})
        self._directions: dict[Hashable, mx.nd.CachedOp] = {}

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_directions": {}}  # compiled graphs can't be pickled

    def create_state(self, index: int, weight: NDArray) -> NDArray:
        return mx.nd.zeros_like(weight)

    def update(self, index: int, weight: NDArray, grad: NDArray, state: NDArray) -> None:
        self._update_count(index)
        if self.clip_gradient is not None:  # as in MXNet's optimizers, the limit applies after rescaling
            grad = grad.clip(-(limit := self.clip_gradient / self.rescale_grad), limit)
        is_orthogonal, multiplier, decay = self.get_update_rule(index, weight.shape)
        step = self._apply_orthogonal_step if is_orthogonal else self._apply_nesterov_step
        step(weight, grad, state, self._get_lr(index) * multiplier, decay)

    def get_update_rule(self, index: int, shape: tuple[int, ...]) -> UpdateRule:
        group = self.parameter_groups.get(index) or ParameterGroup.from_shape(shape)
        if group is ParameterGroup.CONVOLUTION and self.conv_rate:
            return UpdateRule(
                True, self.conv_rate, self.conv_decay * getattr(self.param_dict.get(index), "wd_mult", 1)
            )
        if group is ParameterGroup.GATE:
            return UpdateRule(False, self.gate_rate, 0)
        multiplier = self.norm_rate if group is ParameterGroup.NORM else 1
        if group is not ParameterGroup.DENSE and self.pretrained and self.conv_rate:
            multiplier *= _PRETRAINED_LR_MULTIPLIER
        return UpdateRule(
            False,
            multiplier,
            0 if group in (ParameterGroup.BIAS, ParameterGroup.NORM) else self._get_wd(index),
        )

    def _apply_orthogonal_step(
        self, weight: NDArray, grad: NDArray, velocity: NDArray, rate: float, decay: float
    ) -> None:
        key = (weight.shape, weight.context, self.momentum, self.rescale_grad)
        if key not in self._directions:
            self._directions[key] = _compile_direction(weight.shape, self.momentum, self.rescale_grad)
        direction, new_velocity = self._directions[key](grad, velocity)
        new_velocity.copyto(velocity)
        if self.pretrained:
            direction = direction * (weight.norm() / len(weight) ** 0.5)
        mx.nd.sgd_update(weight, direction, lr=rate, wd=decay, out=weight)

    def _apply_nesterov_step(
        self, weight: NDArray, grad: NDArray, velocity: NDArray, rate: float, decay: float
    ) -> None:
        if decay:  # not through the operator's own `wd`, whose rounding depends on the weight's memory layout
            weight *= 1 - rate * decay / (1 - self.momentum)
        options = {"momentum": self.momentum, "rescale_grad": self.rescale_grad}
        mx.nd.nag_mom_update(weight, grad, velocity, lr=rate, out=weight, **options)


def _compile_direction(shape: tuple[int, ...], momentum: float, rescale: float) -> mx.nd.CachedOp:
    """From (gradient, velocity) to (orthogonalized Nesterov step, new velocity).

    The Newton-Schulz steps run on the Gram matrix of the short side, so the long side is touched twice.
    """
    rows, columns = get_block_shape(shape)
    tall, linalg = rows > columns, mx.sym.linalg
    grad = rescale * mx.sym.var("grad")
    velocity = grad + momentum * mx.sym.var("velocity")
    update = (grad + momentum * velocity).reshape((-1, rows, columns))
    gram = linalg.syrk(update, transpose=tall)
    squared_norm = mx.sym.sum(linalg.extractdiag(gram), axis=1).reshape((-1, 1, 1)) + 1e-20
    gram = mx.sym.broadcast_div(gram, squared_norm)
    product = mx.sym.broadcast_div(mx.sym.eye(min(rows, columns)).expand_dims(0), mx.sym.sqrt(squared_norm))
    for _ in range(NEWTON_SCHULZ_STEPS):
        # With Z = A + B gram + C gram^2: product = Z product, and gram = Z gram Z.
        rest = linalg.gemm(gram, gram, gram, alpha=_C, beta=_B)
        product = linalg.gemm(rest, product, product, beta=_A)
        half = linalg.gemm(rest, gram, gram, beta=_A)
        gram = linalg.gemm(half, rest, half, beta=_A)
    result = linalg.gemm2(update, product) if tall else linalg.gemm2(product, update)
    outputs = mx.sym.Group([result.reshape(shape), velocity])
    assert outputs.list_inputs() == ["grad", "velocity"]
    return mx.nd.CachedOp(outputs, [("static_alloc", True)])
