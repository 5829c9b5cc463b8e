"""One builder for every SE-ResNet: a stem, stages of residual blocks, and a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Literal, TypedDict, Unpack, get_args

from senet_gluon.blocks import Attention, Bottleneck, GlobalAvgPool, Residual, SEResidual
from senet_gluon.blocks.attention import Excitation, GateFactory, Squeeze, reshape_to_column
from senet_gluon.blocks.dimensions import CONVOLUTIONS, MAX_POOLS, VolumeNorm, expand_signal
from senet_gluon.blocks.functional import NormLayer
from senet_gluon.blocks.residual import ResidualOptions
from senet_gluon.errors import SenetError
from senet_gluon.models.mobilenet import MobileNetConfig
from senet_gluon.runtime import Tensor, nn

Stem = Literal["imagenet", "deep", "small", "pooled"]
Variant = Literal["standard", "original", "preact", "blog"]
STEMS, VARIANTS = get_args(Stem), get_args(Variant)


@dataclass(frozen=True)
class ResNetConfig:
    """An architecture. docs/models.md describes each field."""

    depths: Sequence[int]
    widths: Sequence[int]
    stem: Stem = "imagenet"
    reduction: int | None = 16
    variant: Variant = "standard"
    bottleneck: bool = False
    groups: int = 1
    inner_ratios: tuple[float, float] = (1 / 4, 1 / 4)
    shortcut_kernel: int = 1
    stem_width: int | None = None
    strides: Sequence[int] | None = None
    se_stages: Sequence[int] | None = None
    hidden_multiple: int = 1
    squeeze: Squeeze = "avg"
    excitation: Excitation = "sigmoid"
    gate: GateFactory | None = None
    spatial_dims: int = 2

    def __post_init__(self) -> None:
        count = len(self.depths)
        if not count or len(self.widths) != count or min(*self.depths, *self.widths) < 1:
            raise SenetError("depths and widths need one positive number for each stage.")
        if self.strides is not None and len(self.strides) != count:
            raise SenetError("strides needs one number for each stage.")
        if self.spatial_dims not in CONVOLUTIONS:
            raise SenetError(f"spatial_dims must be 1, 2 or 3; got {self.spatial_dims}.")
        if self.stem not in STEMS:
            raise SenetError(f"Unknown stem {self.stem!r}. Use one of: {', '.join(STEMS)}.")
        if self.variant not in VARIANTS:
            raise SenetError(f"Unknown variant {self.variant!r}. Use one of: {', '.join(VARIANTS)}.")
        if self.reduction is not None and self.reduction < 1:
            raise SenetError("reduction must be at least 1, or None for a network without SE.")
        if not set(self.se_stages or ()) <= set(range(1, count + 1)):
            raise SenetError(f"se_stages are numbered from 1 to {count}; got {self.se_stages}.")

    def get_gate_factory(self, stage: int) -> GateFactory | None:
        """What makes a stage's gates, if it has any."""
        if self.se_stages is not None and stage not in self.se_stages:
            return None
        if self.gate is not None or self.reduction is None:
            return self.gate
        step = self.hidden_multiple
        hidden = max(step, (int(self.widths[stage - 1] // self.reduction) + step // 2) // step * step)
        return partial(Attention, squeeze=self.squeeze, excitation=self.excitation, hidden=hidden)

    def create_layers(self, in_channels: int, norm: NormLayer) -> tuple[list[nn.HybridBlock], int]:
        """The layers from images to vectors, and the vectors' length."""
        channels = self.stem_width or (64 if self.bottleneck else self.widths[0])
        strides = self.strides or [1] + [2] * (len(self.depths) - 1)
        norm = partial(VolumeNorm, norm) if self.spatial_dims == 3 else norm
        layers = [nn.HybridLambda(expand_signal)] if self.spatial_dims == 1 else []
        layers += _create_stem(self, channels, in_channels, norm)
        for number, (depth, width, stride) in enumerate(zip(self.depths, self.widths, strides), 1):
            stage = nn.HybridSequential()
            stage.add(_create_block(self, number, stride, stride > 1 or channels != width, norm))
            stage.add(*(_create_block(self, number, 1, False, norm) for _ in range(depth - 1)))
            layers.append(stage)
            channels = width
        if self.variant == "preact":
            layers += [norm(), nn.Activation("relu")]
        if self.spatial_dims == 3:
            layers.append(nn.HybridLambda(reshape_to_column))
        return [*layers, GlobalAvgPool(), nn.Flatten()], channels


class StructureOptions(TypedDict, total=False):
    """The structure of a ResNet. docs/models.md has the defaults.

    variant: standard, original, preact or blog.
    bottleneck: Whether the blocks have three convolutions, with narrow inner layers.
    groups: The number of groups in a bottleneck's 3x3 convolution.
    inner_ratios: A bottleneck's two inner widths, as fractions of its output width.
    shortcut_kernel: The kernel size of a bottleneck's strided shortcut.
    stem_width: The stem's output channels.
    strides: The stride of each stage.
    se_stages: The stages that get gates, counted from 1.
    hidden_multiple: A gate's hidden width is rounded to a multiple of this.
    squeeze: avg or max.
    excitation: sigmoid, hard_sigmoid, tanh or relu.
    gate: A function from a channel count to a block that gives (N, C) gates.
    spatial_dims: 1 for signals, 2 for images or 3 for volumes.
    """

    variant: Variant
    bottleneck: bool
    groups: int
    inner_ratios: tuple[float, float]
    shortcut_kernel: int
    stem_width: int | None
    strides: Sequence[int] | None
    se_stages: Sequence[int] | None
    hidden_multiple: int
    squeeze: Squeeze
    excitation: Excitation
    gate: GateFactory | None
    spatial_dims: int


class ClassificationNetwork(nn.HybridBlock):
    """`features` maps images to vectors, and `output` maps those to logits."""

    def __init__(
        self,
        spec: ResNetConfig | MobileNetConfig,
        classes: int,
        in_channels: int = 0,
        norm_layer: NormLayer = nn.BatchNorm,
        norm_kwargs: dict[str, object] | None = None,
        prefix: str | None = None,
    ) -> None:
        super().__init__(prefix=prefix)
        if classes < 1:
            raise SenetError(f"classes must be at least 1; got {classes}.")
        self.spec = spec
        with self.name_scope():
            self.features = nn.HybridSequential()
            layers, width = spec.create_layers(in_channels, partial(norm_layer, **(norm_kwargs or {})))
            self.features.add(*layers)
            self.output = nn.Dense(classes, in_units=width)

    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        return self.output(self.features(x))


def _create_stem(
    spec: ResNetConfig, width: int, in_channels: int, norm: Callable[..., nn.HybridBlock]
) -> list[nn.HybridBlock]:
    def create_unit(channels: int, kernel: int, stride: int = 1, inputs: int = 0) -> list[nn.HybridBlock]:
        options = {"use_bias": spec.variant == "blog", "in_channels": inputs}
        conv = CONVOLUTIONS[spec.spatial_dims](channels, kernel, stride, kernel // 2, **options)
        return [conv, norm(), nn.Activation("relu")]

    # GluonCV's v2 networks begin by normalizing the input.
    layers = [norm(scale=False, center=False)] if spec.variant == "preact" else []
    if spec.stem == "small":
        return layers + create_unit(width, 3, 1, in_channels)
    if spec.stem == "pooled":
        # Pooling first leaves the norm and the ReLU a quarter of the work.
        conv, *rest = create_unit(width, 3, 1, in_channels)
        return [*layers, conv, MAX_POOLS[spec.spatial_dims](2, 2, ceil_mode=True), *rest]
    if spec.stem == "deep":
        layers += (
            create_unit(width // 2, 3, 2, in_channels) + create_unit(width // 2, 3) + create_unit(width, 3)
        )
    else:
        layers += create_unit(width, 7, 2, in_channels)
    original = spec.variant == "original"
    return [*layers, MAX_POOLS[spec.spatial_dims](3, 2, padding=0 if original else 1, ceil_mode=original)]


def _create_block(
    spec: ResNetConfig, stage: int, stride: int, project: bool, norm: NormLayer
) -> nn.HybridBlock:
    width, gate = spec.widths[stage - 1], spec.get_gate_factory(stage)
    preact = spec.variant == "preact"
    if spec.bottleneck:
        first, second = (max(1, int(width * ratio)) for ratio in spec.inner_ratios)
        # The authors' ResNets have the stride on the first 1x1, but their grouped networks don't.
        strides = (stride, 1) if spec.variant == "original" and spec.groups == 1 else (1, stride)
        kernel = spec.shortcut_kernel if stride > 1 else 1
        return Bottleneck(
            (first, second, width),
            strides,
            groups=spec.groups,
            shortcut_kernel=kernel if project else None,
            gate=gate,
            preact=preact,
            norm_layer=norm,
            conv_layer=CONVOLUTIONS[spec.spatial_dims],
        )
    options = ResidualOptions(
        use_bias=spec.variant == "blog",
        shortcut_norm=spec.variant in ("standard", "original"),
        preact=preact,
        branch_relu=spec.variant == "original",
        norm_layer=norm,
        conv_layer=CONVOLUTIONS[spec.spatial_dims],
    )
    if gate is None:
        return Residual(width, project, stride, **options)
    return SEResidual(width, project, stride, gate=gate, **options)


def se_resnet(
    depths: Sequence[int] = (2, 2, 2, 2),
    widths: Sequence[int] = (64, 128, 256, 512),
    classes: int = 1000,
    stem: Stem = "imagenet",
    reduction: int | None = 16,
    *,
    in_channels: int = 0,
    norm_layer: NormLayer = nn.BatchNorm,
    norm_kwargs: dict[str, object] | None = None,
    prefix: str | None = None,
    **structure: Unpack[StructureOptions],
) -> ClassificationNetwork:
    """An uninitialized SE-ResNet, or its baseline if `reduction` is None.

    With `in_channels` 0, the first batch decides.
    """
    spec = ResNetConfig(depths, widths, stem, reduction, **structure)
    return ClassificationNetwork(spec, classes, in_channels, norm_layer, norm_kwargs, prefix)
