"""Opening a run directory, an export directory, a timm directory or a hub name."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from senet_gluon import equivalence
from senet_gluon.backends.runners import InferenceConfig, Runtime, compile_onnx
from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.inference_only_model import InferenceOnlyModel
from senet_gluon.classifier.manifest import MANIFEST, Manifest, read_model
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.equivalence import Precision
from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.objective import ObjectiveName
from senet_gluon.storage import PathLike

if TYPE_CHECKING:
    from senet_gluon.classifier.trainable_model import TrainableModel
    from senet_gluon.devices import Devices


def load(
    model: PathLike,
    *,
    ctx: "Devices" = None,
    runtime: Runtime = "auto",
    precision: Precision = "float32",
    known_fraction: float | None = None,
) -> Classifier:
    """Open a model, on the CPU unless `ctx` says otherwise.

    The runtime `auto` is ONNX Runtime on the CPU, OpenVINO for bfloat16 or Python 3.15, and else MXNet.
    On a GPU that MXNet can't drive it is `torch`, which takes a GPU by default.
    `known_fraction` of the images like the training data get `is_unknown=False`; the default is 0.95.
    Only a name that starts with "timm/" or "hf:" is downloaded, so a mistyped path stays private.
    """
    classifier = _load(model, _create_inference_config(ctx, runtime, precision))
    if known_fraction is not None:
        if classifier.ood_detector is None:
            raise SenetError(f"known_fraction can't be applied: {model} gives no ood_score.")
        classifier.ood_detector.compute_threshold(known_fraction)
        classifier.known_fraction = known_fraction
    return classifier


def _load(model: PathLike, target: InferenceConfig) -> Classifier:
    directory = Path(model).expanduser()
    if not directory.exists() and (hub := re.fullmatch(r"(?:hf:|(?=timm/))([\w.-]+/[\w.-]+)", str(model))):
        directory = _download(hub[1])
    if (directory / MANIFEST).exists():
        manifest, contents = read_model(directory)
        if manifest.preprocessing is None or "logits" not in manifest.outputs:
            raise SenetError(f"{directory} holds no classifier. Run its files with MXNet or an ONNX runtime.")
        network, objective = _open(manifest, manifest.preprocessing, contents, target)
        opened = Classifier(
            network, manifest.labels, manifest.preprocessing, objective=objective, target=target
        )
        opened.trained_on, opened.known_fraction = manifest.trained_on, manifest.known_fraction
        opened.ood_detector = manifest.ood_detector
        return opened
    if (directory / "config.json").exists():
        return _load_timm(directory, target)
    if not directory.is_dir():
        raise SenetError(
            f"{model} is not a directory. Give the --out of train or export, a timm directory, "
            "or a hub name such as timm/resnet18.a1_in1k."
        )
    hint = (
        " Its training hasn't finished: run it with --resume." if (directory / "checkpoints").exists() else ""
    )
    raise SenetError(f"{directory / MANIFEST} is missing, so the directory holds no model.{hint}")


def as_classifier(model: Classifier | PathLike) -> Classifier:
    if isinstance(model, Classifier):
        return model
    if isinstance(model, str | Path):
        return load(model)
    raise SenetError(f"Expected a Classifier or what load() takes; got a {type(model).__name__}.")


def _open(
    manifest: Manifest, preprocessing: Preprocessing, contents: list[bytes], target: InferenceConfig
) -> "tuple[TrainableModel | InferenceOnlyModel, ObjectiveName]":
    if manifest.kind in ("onnx", "int8_onnx"):
        tolerance = equivalence.INT8 if manifest.kind == "int8_onnx" else None
        runner = compile_onnx(contents[0], preprocessing.shape, target, tolerance)
        indices = tuple(
            manifest.outputs.index(name) for name in ("logits", "ood_score") if name in manifest.outputs
        )
        return InferenceOnlyModel(runner, preprocessing, indices), manifest.objective

    from senet_gluon.backends.compilation import compile_int8
    from senet_gluon.classifier.trainable_model import TrainableModel
    from senet_gluon.graph.head import remove_output_sigmoid
    from senet_gluon.graph.passes.normalization import shift_and_scale_input
    from senet_gluon.graph.serialization import deserialize

    graph = deserialize(contents[:2], (1, *preprocessing.shape))
    if manifest.kind == "int8":
        return InferenceOnlyModel(compile_int8(graph, target), preprocessing), manifest.objective
    if len(manifest.outputs) > 1:
        graph = graph.with_outputs([graph.outputs[manifest.outputs.index("logits")]])
    objective = "multi_label" if remove_output_sigmoid(graph) else manifest.objective
    if manifest.kind == "symbol":
        mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
        graph = shift_and_scale_input(graph, -mean / std, 1 / std, "denormalise")
    return TrainableModel(graph, preprocessing.shape, target.block_context, manifest.architecture), objective


def _create_inference_config(ctx: "Devices", runtime: Runtime, precision: Precision) -> InferenceConfig:
    if ctx == "cpu" or (ctx is None and runtime != "torch"):  # an ONNX export then needs no MXNet
        return InferenceConfig(runtime, precision)
    from senet_gluon.backends.selection import select_placement

    placement = select_placement(ctx, runtime if runtime in ("auto", "torch") else "mxnet")
    return InferenceConfig(
        "torch" if placement.backend == "torch" else runtime, precision, placement.contexts[0]
    )


def _download(name: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        config = Path(hf_hub_download(name, "config.json"))
        hf_hub_download(name, "model.safetensors", revision=config.parent.name)
    except Exception as error:  # the client raises its own errors and its HTTP library's
        raise SenetError(
            f"Can't download {name} from huggingface.co: {get_error_summary(error)}. Check the name and the "
            "connection, or give a directory with its config.json and model.safetensors."
        ) from error
    return config.parent


def _convert_to_pixel_scale(values: list[float], channels: int) -> tuple[float, ...]:
    """From 0..1 to 0..255. A checkpoint with another `in_chans` often keeps ImageNet's three values."""
    values = values if len(values) == channels else [sum(values) / len(values)] * channels
    return tuple(255 * value for value in values)


def _load_timm(directory: Path, target: InferenceConfig) -> Classifier:
    from senet_gluon.classifier.trainable_model import TrainableModel
    from senet_gluon.graph.tracing import trace
    from senet_gluon.models.timm_weights import read_timm

    net, labels, settings = read_timm(directory)
    try:
        _, height, width = settings["input_size"]
        mean, std = (
            _convert_to_pixel_scale(each, settings["in_chans"])
            for each in (settings["mean"], settings["std"])
        )
        crop = (settings.get("crop_pct", 0.875), settings["interpolation"])
    except KeyError as error:
        raise SenetError(f"{directory / 'config.json'} doesn't give the preprocessing's {error}.") from error
    if settings.get("crop_mode", "center") not in ("center", "squash"):
        raise SenetError(f"The checkpoint's crop_mode {settings['crop_mode']!r} isn't supported.")
    preprocessing = Preprocessing(
        height,
        width,
        mean,
        std,
        *crop,
        value_range=settings.get("value_range"),
        stretch=settings.get("crop_mode") == "squash",
    )
    graph = trace(net, (1, *preprocessing.shape))
    if target.block_context is not None:
        net.collect_params().reset_ctx(target.block_context)
    return Classifier(
        TrainableModel.from_private_block(net, graph),
        labels,
        preprocessing,
        objective=settings.get("objective", "single_label"),
        target=target,
    )
