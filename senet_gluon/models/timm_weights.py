"""Reading timm's checkpoints, without PyTorch and without unpickling."""

import json
from pathlib import Path
from typing import TypedDict

import numpy as np
import safetensors

from senet_gluon.errors import SenetError, format_list, get_error_summary
from senet_gluon.graph.tracing import get_named_parameters, trace_structure
from senet_gluon.imagenet import get_imagenet_classes
from senet_gluon.models.registry import get_model
from senet_gluon.models.resnet import ClassificationNetwork
from senet_gluon.models.timm_names import ARCHITECTURES, get_timm_parameters
from senet_gluon.objective import ObjectiveName
from senet_gluon.runtime import mx

# Other arguments can change the structure without changing any tensor's shape.
_NON_STRUCTURAL_ARGUMENTS = {"num_classes", "in_chans", "drop_rate", "drop_path_rate"}
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


class TimmSettings(TypedDict, total=False):
    """timm's `pretrained_cfg`, and what our own exports add to it."""

    input_size: list[int]
    in_chans: int
    mean: list[float]
    std: list[float]
    crop_pct: float
    crop_mode: str
    interpolation: str
    value_range: tuple[float, float] | None
    objective: ObjectiveName


def read_timm(directory: Path) -> tuple[ClassificationNetwork, list[str], TimmSettings]:
    """The network with its weights, its labels, and timm's `pretrained_cfg`."""
    try:
        config = json.loads((directory / "config.json").read_bytes())
        architecture, settings = config["architecture"], config.get("pretrained_cfg", config)
        arguments = config.get("model_args") or {}
        classes, channels = config["num_classes"], arguments.get("in_chans") or settings["input_size"][0]
    except (ValueError, KeyError, TypeError) as error:
        raise SenetError(f"{directory / 'config.json'} is not a timm configuration: {error!r}.") from error
    if architecture not in ARCHITECTURES:
        raise SenetError(
            f"The architecture {architecture!r} isn't built here. These are: {', '.join(ARCHITECTURES)}."
        )
    changes = set(arguments) - _NON_STRUCTURAL_ARGUMENTS
    name, options = ARCHITECTURES[architecture]
    if changes or config.get("global_pool", "avg") != "avg":
        raise SenetError(f"This {architecture} changes {format_list(sorted(changes) or ['global_pool'])}.")
    net = get_model(name, classes, channels, **options)
    _assign(net, _read_tensors(directory / "model.safetensors"), channels)
    return (
        net,
        _parse_labels(config.get("label_names") or settings.get("label_names"), classes),
        settings | config.get("senet_gluon", {}) | {"in_chans": channels},
    )


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        stored = safetensors.deserialize(path.read_bytes())
        return {
            name: _decode_tensor(view["data"], view["dtype"]).reshape(view["shape"])
            for name, view in stored
            if not name.endswith("num_batches_tracked")
        }
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise SenetError(f"Can't read {path}: {get_error_summary(error)}.") from error


def _decode_tensor(data: bytes, dtype: str) -> np.ndarray:
    if dtype == "BF16":  # the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, _TYPES[dtype])


def _assign(net: ClassificationNetwork, tensors: dict[str, np.ndarray], channels: int) -> None:
    by_timm_name = get_timm_parameters(net)
    for problem, names in (
        ("lacks", by_timm_name.keys() - tensors),
        ("has left over", tensors.keys() - by_timm_name),
    ):
        if names:
            raise SenetError(f"The checkpoint {problem} these tensors: {format_list(sorted(names))}.")
    params = get_named_parameters(net)
    shapes = trace_structure(net, (1, channels, 64, 64)).infer_shapes()
    expected = {params[node.name]: shape for node, shape in shapes.items() if node.name in params}
    for name, param in by_timm_name.items():
        value, shape = tensors[name], expected[param]
        # timm's gates are 1x1 convolutions, where ours are dense.
        if value.shape not in (shape, (*shape, 1, 1)):
            raise SenetError(f"The checkpoint's {name} has shape {value.shape}; expected {shape}.")
        param._load_init(mx.nd.array(value.reshape(shape), dtype="float32"), mx.cpu())


def _parse_labels(names: list[str] | dict[str, str] | None, classes: int) -> list[str]:
    if isinstance(names, dict):  # by the logit's number, with gaps for those that are unused
        return [str(names.get(str(index), index)) for index in range(classes)]
    if names:
        return [str(name) for name in names]
    return (
        list(get_imagenet_classes().values()) if classes == 1000 else [str(index) for index in range(classes)]
    )
