"""The steps of an int8 export, which are the same for both formats."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from senet_gluon.backends.compilation import compile_graph
from senet_gluon.backends.runners import InferenceConfig, Runner
from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.outputs import as_logits
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.image_directory import iterate_image_files, list_visible_paths
from senet_gluon.data.loaders import iterate_sequential_batches
from senet_gluon.data.sources import DataSource, read_splits, select_evaluation_split
from senet_gluon.deploy.int8.calibration import calibrate
from senet_gluon.deploy.int8.formats import CALIBRATION_BATCH, Format, Onnx, Symbol
from senet_gluon.environment import log
from senet_gluon.errors import SenetError
from senet_gluon.graph.ir import Graph, Node
from senet_gluon.objective import Objective

MAX_LOSS = 1.0  # points of top-1 accuracy
MAX_LOGIT_ERROR = 0.15  # of the largest logit
MIN_IMAGES = 16
_CALIBRATION_IMAGES, _TRIAL_IMAGES, _CHECK_IMAGES = 64, 192, 10_000
_GROUPS = 8  # of neighboring convolutions
_ACCEPTABLE_LIMIT_FRACTION = 0.6  # of the two limits, on the trial's images


@dataclass(frozen=True)
class QuantizationError:
    logit_error: float  # as a fraction of the largest logit, which doesn't shrink with many classes
    changed: float  # percent of the predictions
    estimated_loss: float  # points

    @classmethod
    def estimate(cls, actual: np.ndarray, expected: np.ndarray, objective: Objective) -> "QuantizationError":
        """Without labels, the float model's probabilities estimate each prediction's accuracy.

        So a change between two nearly tied classes adds little to `estimated_loss`.
        """
        probabilities, rows = objective.compute_probabilities(expected), np.arange(len(expected))
        lost = probabilities.max(axis=1) - probabilities[rows, actual.argmax(axis=1)]
        changed = (objective.predict_classes(actual) != objective.predict_classes(expected)).any(axis=1)
        # A shift of all of an image's logits changes no softmax.
        actual, expected = (logits - logits.mean(axis=1, keepdims=True) for logits in (actual, expected))
        error = np.std(actual - expected) / max(abs(expected).max(axis=1).mean(), 1e-30)
        return cls(float(error), 100 * float(changed.mean()), 100 * float(lost.mean()))

    @property
    def fraction_of_limit(self) -> float:
        return max(self.estimated_loss / MAX_LOSS, self.logit_error / MAX_LOGIT_ERROR)


def write_int8(
    portable: Graph, source: Classifier, convert_to_onnx: bool, data: DataSource, directory: Path
) -> None:
    """`portable` is the float export's graph, which takes pixels."""
    calibration, trial, test_images = _split_calibration_data(_read_calibration_splits(data))
    batches = _load_pixel_batches(source, calibration, CALIBRATION_BATCH)
    manifest = source.create_manifest("int8_onnx" if convert_to_onnx else "int8")
    format = (Onnx if convert_to_onnx else Symbol)(portable, manifest)
    float_runner = compile_graph(portable, InferenceConfig())
    contents = _select_quantization(
        format, source, batches, _load_pixel_batches(source, trial, 32), float_runner
    )
    _check(source, float_runner, format.get_runner(contents), test_images)
    manifest.write(directory, contents)


def _select_quantization(
    format: Format,
    source: Classifier,
    batches: list[np.ndarray],
    trial: list[np.ndarray],
    float_runner: Runner,
) -> list[bytes]:
    """Keep more layers in float, the most sensitive first, until the error is acceptable."""
    if not format.layers:
        raise SenetError("The network has no convolution that int8 could speed up.")
    observers = calibrate(format.create_activation_runner(), format.maps, batches)
    expected = [_compute_logits(float_runner, source, [batch]) for batch in trial]

    def attempt(layers: list[Node], batch_count: int = len(trial)) -> tuple[list[bytes], QuantizationError]:
        contents = format.quantize(layers, observers)
        actual = _compute_logits(format.get_runner(contents), source, trial[:batch_count])
        quantization_error = QuantizationError.estimate(
            actual, np.concatenate(expected[:batch_count]), source.objective
        )
        log.debug("With %d convolutions in int8: %s", len(layers), quantization_error)
        return contents, quantization_error

    best = None
    for layers in _generate_layer_subsets(format.layers, lambda layers: attempt(layers, 1)[1].logit_error):
        contents, quantization_error = attempt(layers)
        if (
            best is None or quantization_error.fraction_of_limit < 0.7 * best[0]
        ):  # more float layers need a clear improvement
            best = (quantization_error.fraction_of_limit, len(layers), contents)
        if quantization_error.fraction_of_limit <= _ACCEPTABLE_LIMIT_FRACTION:
            break
    assert best is not None
    log.info(
        "Int8: %d of %d convolutions. The rest, the gates and the head stay in float.",
        best[1],
        len(format.layers),
    )
    return best[2]


def _generate_layer_subsets(
    layers: list[Node], error_with: Callable[[list[Node]], float]
) -> Iterator[list[Node]]:
    """Yield all the layers, then subsets without the most sensitive groups, down to half.

    Adjacent layers are grouped, since a shared feature map is quantized if any of its consumers is.
    """
    yield layers
    if len(layers) < 2:
        return

    def exclude_layers(positions: np.ndarray) -> list[Node]:
        return [layer for position, layer in enumerate(layers) if position not in positions]

    groups = np.array_split(np.arange(len(layers)), min(_GROUPS, len(layers)))
    groups.sort(key=lambda group: error_with(exclude_layers(group)))
    for count in range(1, len(groups) // 2 + 1):
        yield exclude_layers(np.concatenate(groups[:count]))


def _read_calibration_splits(data: DataSource) -> dict[str, ImageDataset]:
    """A directory of unlabeled images is accepted too."""
    if isinstance(data, str | os.PathLike) and os.path.isdir(data):
        paths = list(iterate_image_files(Path(data)))
        if paths and set(paths) <= set(list_visible_paths(Path(data))):
            return {
                "train": ImageDataset.create(
                    paths, np.zeros(len(paths)), data, class_names=("",), describe_key=paths.__getitem__
                )
            }
    return read_splits(data)


def _split_calibration_data(
    splits: dict[str, ImageDataset],
) -> tuple[ImageDataset, ImageDataset, ImageDataset]:
    """Separate images to calibrate on, to choose the float layers with, and to check the result on."""
    if "train" not in splits or len(splits["train"]) < MIN_IMAGES:
        raise SenetError(f"int8 needs data with at least {MIN_IMAGES} training images.")
    train, random = splits["train"], np.random.default_rng(0)
    chunks = 3 if len(splits) == 1 else 2
    first, second = (
        min(max_count, len(train) // chunks) for max_count in (_CALIBRATION_IMAGES, _TRIAL_IMAGES)
    )
    calibration, trial, rest = map(
        train.subset, np.split(random.permutation(len(train)), [first, first + second])
    )
    test_images = rest if len(splits) == 1 else select_evaluation_split(splits)
    return calibration, trial, test_images.subset(random.permutation(len(test_images))[:_CHECK_IMAGES])


def _load_pixel_batches(source: Classifier, samples: ImageDataset, batch_size: int) -> list[np.ndarray]:
    batches = iterate_sequential_batches(samples, source.preprocessing, batch_size)
    return [source.preprocessing.denormalize(batch.inputs) for batch in batches]


def _compute_logits(run: Runner, source: Classifier, batches: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([*map(as_logits(run, source.preprocessing.shape), batches)])


def _check(source: Classifier, float_runner: Runner, int8_runner: Runner, test_images: ImageDataset) -> None:
    """Log the quantization error, and raise if it exceeds MAX_LOSS or MAX_LOGIT_ERROR."""
    chunks = np.array_split(np.arange(len(test_images)), math.ceil(len(test_images) / 256))
    batches = (_load_pixel_batches(source, test_images.subset(piece), 256) for piece in chunks)
    pairs = [[_compute_logits(run, source, each) for run in (float_runner, int8_runner)] for each in batches]
    expected, actual = map(np.concatenate, zip(*pairs))
    quantization_error = QuantizationError.estimate(actual, expected, source.objective)
    report = (
        f"On {len(test_images)} images not used for calibration, int8 moves the logits by "
        f"{quantization_error.logit_error:.1%} of the largest, changes {quantization_error.changed:.2f}% "
        f"of the predictions, "
        f"and is estimated to lose {quantization_error.estimated_loss:.2f} points."
    )
    if accuracies := _compute_accuracies(source, test_images, expected, actual):
        report += " Accuracy is {1:.2f}% against {0:.2f}% in float.".format(*accuracies)
        quantization_error = replace(quantization_error, estimated_loss=accuracies[0] - accuracies[1])
    if not quantization_error.fraction_of_limit <= 1:
        limit = (
            f"{MAX_LOSS:g} point"
            if quantization_error.estimated_loss > MAX_LOSS
            else f"{MAX_LOGIT_ERROR:.0%} of the largest logit"
        )
        raise SenetError(
            f"{report} That is more than {limit}, so nothing was exported. Use the float export, or give "
            "more images like those that the model was trained on."
        )
    log.info("%s", report)


def _compute_accuracies(source: Classifier, samples: ImageDataset, *logits: np.ndarray) -> list[float] | None:
    """In percent, if the images are labeled with the model's classes."""
    objective = source.objective
    try:
        labels = samples.remap_labels(source.labels, "The model", objective).labels
    except SenetError:
        return None
    accuracies = [
        100 * objective.compute_correct(each, objective.create_targets(labels, len(source.labels))).mean()
        for each in logits
    ]
    # A model that is no better than chance on these labels was not trained on them.
    return accuracies if accuracies[0] > 150 / len(source.labels) else None
