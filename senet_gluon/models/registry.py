"""The named models."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Unpack

from senet_gluon.blocks.functional import NormLayer
from senet_gluon.dataclass_fields import replace_fields
from senet_gluon.errors import SenetError, format_list
from senet_gluon.graph.tracing import trace_structure
from senet_gluon.models.complexity import count_graph_complexity
from senet_gluon.models.mobilenet import MobileNetConfig
from senet_gluon.models.resnet import ClassificationNetwork, ResNetConfig, Stem, StructureOptions
from senet_gluon.runtime import Context, nn

SMALL_DEFAULT = "se_resnet_small"
SMALL_COLOR_DEFAULT = "se_resnet_wide"
FEW_PHOTOS_DEFAULT = "se_resnet10"
LARGE_DEFAULT = "se_resnet18"

_BASIC = ResNetConfig((2, 2, 2, 2), (64, 128, 256, 512))
_BOTTLENECK = ResNetConfig((3, 4, 6, 3), (256, 512, 1024, 2048), bottleneck=True)
_RESNEXT = replace(_BOTTLENECK, groups=32, inner_ratios=(1 / 2, 1 / 2))
_CIFAR = ResNetConfig((3, 3, 3), (16, 32, 64), stem="small")

_MODELS_WITH_BASELINE = {
    "se_resnet_small": ResNetConfig((1, 2), (32, 64), stem="pooled", reduction=4),
    "se_resnet_wide": ResNetConfig((1, 1, 1), (64, 128, 256), stem="pooled", reduction=4),
    "se_resnet_medium": ResNetConfig((2, 2), (64, 128), stem="pooled", reduction=4),
    "se_resnet_large": ResNetConfig((2, 2, 1), (64, 128, 256), stem="pooled", reduction=4),
    "se_resnet20": _CIFAR,
    "se_resnet56": replace(_CIFAR, depths=(9, 9, 9)),
    "se_resnet110": replace(_CIFAR, depths=(18, 18, 18)),
    "se_resnet10": replace(_BASIC, depths=(1, 1, 1, 1)),
    "se_resnet18_blog": replace(_BASIC, variant="blog", reduction=1),
    "se_resnet18": _BASIC,
    "se_resnet34": replace(_BASIC, depths=(3, 4, 6, 3)),
    "se_resnet50": _BOTTLENECK,
    "se_resnet101": replace(_BOTTLENECK, depths=(3, 4, 23, 3)),
    "se_resnet152": replace(_BOTTLENECK, depths=(3, 8, 36, 3)),
    "se_resnext50_32x4d": _RESNEXT,
    "se_resnext101_32x4d": replace(_RESNEXT, depths=(3, 4, 23, 3)),
}
MODELS: dict[str, ResNetConfig | MobileNetConfig] = {
    **_MODELS_WITH_BASELINE,
    "senet154": replace(
        _BOTTLENECK,
        depths=(3, 8, 36, 3),
        stem="deep",
        stem_width=128,
        groups=64,
        inner_ratios=(1 / 2, 1),
        shortcut_kernel=3,
    ),
    **{
        name.removeprefix("se_"): replace(spec, reduction=None)
        for name, spec in _MODELS_WITH_BASELINE.items()
    },
    "efficientnet_b0": MobileNetConfig("efficientnet"),
    "efficientnet_b1": MobileNetConfig("efficientnet", width=1.0, depth=1.1),
    "efficientnet_b2": MobileNetConfig("efficientnet", width=1.1, depth=1.2),
    "efficientnet_b3": MobileNetConfig("efficientnet", width=1.2, depth=1.4),
    "efficientnet_b4": MobileNetConfig("efficientnet", width=1.4, depth=1.8),
    "mobilenetv3_small": MobileNetConfig("mobilenetv3_small"),
    "mobilenetv3_large": MobileNetConfig("mobilenetv3_large"),
}


class ModelOptions(StructureOptions, total=False):
    """The fields of a named model that `get_model` can change.

    depths: The number of blocks in each stage.
    widths: The output channels of each stage.
    stem: imagenet, deep, small or pooled.
    reduction: The ratio of a gate's channels to its hidden width, or None for no gates.
    width: The channel multiplier of an EfficientNet.
    depth: The block count multiplier of an EfficientNet.
    """

    depths: Sequence[int]
    widths: Sequence[int]
    stem: Stem
    reduction: int | None
    width: float
    depth: float


def list_models() -> list[str]:
    """The names that `get_model` takes."""
    return list(MODELS)


def get_model_config(name: str) -> ResNetConfig | MobileNetConfig:
    if name not in MODELS:
        hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, MODELS, 1))
        raise SenetError(f"Unknown model {name!r}.{hint} `senet-gluon models` lists them.")
    return MODELS[name]


def is_for_small_images(name: str) -> bool:
    return get_model_config(name).stem in ("small", "pooled")


def get_model(
    name: str,
    classes: int | None = None,
    in_channels: int = 3,
    *,
    norm_layer: NormLayer = nn.BatchNorm,
    norm_kwargs: dict[str, object] | None = None,
    prefix: str | None = None,
    pretrained: bool = False,
    ctx: Context | Sequence[Context] | None = None,
    **options: Unpack[ModelOptions],
) -> ClassificationNetwork:
    """An uninitialized named model. `options` are those of `se_resnet`.

    `classes` is 10 for the small-image models and 1,000 for the others, unless given.
    As in GluonCV, `ctx` only says where pretrained weights go, so here it does nothing.
    """
    if pretrained:
        raise SenetError("Pretrained weights come from load(), as in load('timm/resnet50.a1_in1k').net.")
    if classes is None:
        classes = 10 if is_for_small_images(name) else 1000
    return ClassificationNetwork(
        override_model_config(name, options), classes, in_channels, norm_layer, norm_kwargs, prefix
    )


def override_model_config(name: str, changes: Mapping[str, object]) -> ResNetConfig | MobileNetConfig:
    spec = get_model_config(name)
    known = [field.name for field in fields(spec)]
    if unknown := sorted(changes.keys() - set(known)):
        raise SenetError(f"{name} has no option {format_list(unknown)}. It has: {format_list(known, 20)}.")
    return replace_fields(spec, changes)


def compute_model_complexity(name: str) -> tuple[int, int, int]:
    """A model's usual input size, its trainable parameters and its multiply-adds for one image."""
    size = 32 if is_for_small_images(name) else 224
    return size, *count_graph_complexity(trace_structure(get_model(name), (1, 3, size, size)))
