"""timm's names for our architectures and their layers."""

from collections.abc import Iterator

from senet_gluon.blocks import Bottleneck, Residual
from senet_gluon.blocks.inverted_residual import InvertedResidual
from senet_gluon.models.registry import MODELS, ModelOptions, is_for_small_images
from senet_gluon.models.resnet import ClassificationNetwork, ResNetConfig
from senet_gluon.runtime import gluon, nn

_TENSOR_NAMES = {"gamma": "weight", "beta": "bias"}
Layers = Iterator[tuple[str, gluon.Block]]


def _list_architectures() -> dict[str, tuple[str, ModelOptions]]:
    """timm's names, each with ours and the options that give timm's structure."""
    table: dict[str, tuple[str, ModelOptions]] = {}
    for name, spec in MODELS.items():
        if not isinstance(spec, ResNetConfig):
            table[f"{name}_100" if name.startswith("mobilenet") else name] = (name, {})
        elif not is_for_small_images(name) and spec.variant == "standard" and min(spec.depths) > 1:
            table[name.replace("se_", "se")] = (name, {"hidden_multiple": 8})
            if spec.reduction:
                table["legacy_" + name.replace("se_", "se")] = (name, {"variant": "original"})
    return table


ARCHITECTURES = _list_architectures()


def get_timm_parameters(net: ClassificationNetwork) -> dict[str, gluon.Parameter]:
    """Each parameter under the name of timm's tensor."""
    layers = (
        _iterate_resnet_layers(net, net.spec.variant == "original")
        if isinstance(net.spec, ResNetConfig)
        else _iterate_mobilenet_layers(net)
    )
    return {
        f"{path}.{_TENSOR_NAMES.get(kind, kind)}": param
        for path, layer in layers
        for kind, param in layer._reg_params.items()
    }


def _iterate_blocks(net: ClassificationNetwork) -> Iterator[tuple[int, int, gluon.Block]]:
    stages = [layer for layer in net.features if isinstance(layer, nn.HybridSequential)]
    return (
        (number, index, block) for number, stage in enumerate(stages) for index, block in enumerate(stage)
    )


def _get_stem_and_head_layers(net: ClassificationNetwork) -> list[gluon.Block]:
    return [layer for layer in net.features if isinstance(layer, nn.Conv2D | nn.BatchNorm)]


def _iterate_resnet_layers(net: ClassificationNetwork, legacy: bool) -> Layers:
    stem = _get_stem_and_head_layers(net)
    if legacy:
        paths = [f"layer0.{kind}{number}" for number in (1, 2, 3) for kind in ("conv", "bn")]
    elif len(stem) == 2:
        paths = ["conv1", "bn1"]
    else:
        paths = ["conv1.0", "conv1.1", "conv1.3", "conv1.4", "conv1.6", "bn1"]
    yield from zip(paths, stem)
    for number, index, block in _iterate_blocks(net):
        for path, layer in _get_residual_layers(block, "se_module" if legacy else "se").items():
            yield f"layer{number + 1}.{index}.{path}", layer
    yield "last_linear" if legacy else "fc", net.output


def _get_residual_layers(block: Residual | Bottleneck, gate: str) -> dict[str, gluon.Block]:
    layers = dict(block._children)
    if isinstance(block, Bottleneck):
        shortcut = list(layers.pop("downsample", []))
    else:
        shortcut = [layers.pop(name) for name in ("conv3", "bn3") if name in layers]
    layers.update(zip(("downsample.0", "downsample.1"), shortcut))
    if attention := layers.pop("weight", None):
        layers.update({f"{gate}.fc1": attention[1], f"{gate}.fc2": attention[3]})
    return layers


def _iterate_mobilenet_layers(net: ClassificationNetwork) -> Layers:
    for number, index, block in _iterate_blocks(net):
        yield from (
            (f"blocks.{number}.{index}.{path}", layer)
            for path, layer in _iterate_inverted_residual_layers(block)
        )
    outside = _get_stem_and_head_layers(net)
    last = f"blocks.{number + 1}.0"  # where MobileNetV3 keeps its widest convolution
    ending = ["conv_head", "bn2"] if len(outside) == 4 else [f"{last}.conv", f"{last}.bn1", "conv_head"]
    yield from zip(["conv_stem", "bn1", *ending], outside)
    yield "classifier", net.output


def _iterate_inverted_residual_layers(block: InvertedResidual) -> Layers:
    units = [unit for unit in (block.expand, block.depthwise, block.project) if len(unit)]
    names = ["conv_pw", "conv_dw", "conv_pwl"] if len(units) == 3 else ["conv_dw", "conv_pw"]
    for number, (name, unit) in enumerate(zip(names, units), 1):
        yield name, unit[0]
        yield f"bn{number}", unit[1]
    if block.weight is not None:
        yield "se.conv_reduce", block.weight[1]
        yield "se.conv_expand", block.weight[3]
