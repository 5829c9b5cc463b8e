"""One builder for EfficientNet (Tan and Le, 2019) and MobileNetV3 (Howard et al., 2019)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from senet_gluon.blocks import Attention, GlobalAvgPool
from senet_gluon.blocks.attention import Excitation, GateFactory, Squeeze
from senet_gluon.blocks.functional import NormLayer
from senet_gluon.blocks.inverted_residual import ActivationLayer, HardSwish, InvertedResidual, SiLU
from senet_gluon.runtime import nn

Family = Literal["efficientnet", "mobilenetv3_small", "mobilenetv3_large"]
_RELU = partial(nn.Activation, "relu")


class _BlockConfig(NamedTuple):
    wide: int
    out: int
    kernel: int
    stride: int = 1
    gated: bool = True
    activation: ActivationLayer = HardSwish


# Expansion, channels, kernel, stride and blocks of each stage of B0.
_EFFICIENTNET = (
    (1, 16, 3, 1, 1),
    (6, 24, 3, 2, 2),
    (6, 40, 5, 2, 2),
    (6, 80, 3, 2, 3),
    (6, 112, 5, 1, 3),
    (6, 192, 5, 2, 4),
    (6, 320, 3, 1, 1),
)
_MOBILENETS = {
    "mobilenetv3_small": [
        [_BlockConfig(16, 16, 3, 2, True, _RELU)],
        [_BlockConfig(72, 24, 3, 2, False, _RELU), _BlockConfig(88, 24, 3, 1, False, _RELU)],
        [_BlockConfig(96, 40, 5, 2), _BlockConfig(240, 40, 5), _BlockConfig(240, 40, 5)],
        [_BlockConfig(120, 48, 5), _BlockConfig(144, 48, 5)],
        [_BlockConfig(288, 96, 5, 2), _BlockConfig(576, 96, 5), _BlockConfig(576, 96, 5)],
    ],
    "mobilenetv3_large": [
        [_BlockConfig(16, 16, 3, 1, False, _RELU)],
        [_BlockConfig(64, 24, 3, 2, False, _RELU), _BlockConfig(72, 24, 3, 1, False, _RELU)],
        [
            _BlockConfig(72, 40, 5, 2, True, _RELU),
            _BlockConfig(120, 40, 5, 1, True, _RELU),
            _BlockConfig(120, 40, 5, 1, True, _RELU),
        ],
        [
            _BlockConfig(240, 80, 3, 2, False),
            *(_BlockConfig(wide, 80, 3, 1, False) for wide in (200, 184, 184)),
        ],
        [_BlockConfig(480, 112, 3), _BlockConfig(672, 112, 3)],
        [_BlockConfig(672, 160, 5, 2), _BlockConfig(960, 160, 5), _BlockConfig(960, 160, 5)],
    ],
}


def _round_channels(channels: float) -> int:
    """The nearest multiple of 8, but never a tenth too few."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)


@dataclass(frozen=True)
class MobileNetConfig:
    """`width` and `depth` scale an EfficientNet. The gates' options are those of `ResNetConfig`."""

    family: Family
    width: float = 1.0
    depth: float = 1.0
    reduction: int | None = 4
    se_stages: Sequence[int] | None = None
    squeeze: Squeeze = "avg"
    excitation: Excitation | None = None
    gate: GateFactory | None = None
    stem = "imagenet"

    def create_layers(self, in_channels: int, norm: NormLayer) -> tuple[list[nn.HybridBlock], int]:
        """The layers from images to vectors, and the vectors' length."""
        is_efficient = self.family == "efficientnet"
        channels, activation = (_round_channels(32 * self.width), SiLU) if is_efficient else (16, HardSwish)
        layers = [nn.Conv2D(channels, 3, 2, 1, use_bias=False, in_channels=in_channels), norm(), activation()]
        for number, rows in enumerate(
            self._create_stage_configs(channels) if is_efficient else _MOBILENETS[self.family], 1
        ):
            layers.append(nn.HybridSequential())
            for row in rows:
                gate = (
                    self._get_gate_factory(channels, row.wide)
                    if row.gated and number in (self.se_stages or [number])
                    else None
                )
                widths = (channels, row.wide, row.out)
                layers[-1].add(InvertedResidual(widths, row.kernel, row.stride, row.activation, gate, norm))
                channels = row.out
        channels = _round_channels(1280 * self.width) if is_efficient else 6 * channels
        layers += [nn.Conv2D(channels, 1, use_bias=False), norm(), activation(), GlobalAvgPool()]
        if not is_efficient:
            channels = 1024 if self.family == "mobilenetv3_small" else 1280
            layers += [nn.Conv2D(channels, 1), activation()]
        return [*layers, nn.Flatten()], channels

    def _create_stage_configs(self, channels: int) -> list[list[_BlockConfig]]:
        stages: list[list[_BlockConfig]] = []
        for expansion, out, kernel, stride, blocks in _EFFICIENTNET:
            out = _round_channels(out * self.width)
            rest = [_BlockConfig(expansion * out, out, kernel, 1, True, SiLU)] * (
                math.ceil(blocks * self.depth) - 1
            )
            stages.append([_BlockConfig(expansion * channels, out, kernel, stride, True, SiLU), *rest])
            channels = out
        return stages

    def _get_gate_factory(self, narrow: int, wide: int) -> GateFactory | None:
        if self.gate is not None or self.reduction is None:
            return self.gate
        if self.family == "efficientnet":
            hidden, excitation = max(1, round(narrow / self.reduction)), self.excitation or "sigmoid"
            return lambda width: Attention(
                width, 1, self.squeeze, excitation, hidden=hidden, activation=SiLU()
            )
        hidden = _round_channels(wide / self.reduction)
        return partial(
            Attention, squeeze=self.squeeze, excitation=self.excitation or "hard_sigmoid", hidden=hidden
        )
