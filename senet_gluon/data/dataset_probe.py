"""A cheap model that estimates a data set's difficulty, and whether flips preserve its labels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.loaders import iterate_sequential_batches
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.equivalence import is_significantly_worse

_SAMPLE_COUNT, _SIDE, _KERNEL_SIZE, _FILTER_COUNT = 2000, 24, 5, 32
_RIDGE = 0.1  # of a feature's variance, for each image
_MAX_PAIR_COUNT, _PAIR_SAMPLE_COUNT, _PAIR_Z_THRESHOLD = 8, 400, 2.5


@dataclass(frozen=True)
class ProbeResult:
    """Accuracies are on images that the model wasn't fitted on."""

    accuracy: float
    flip_invariant_accuracy: float  # for a model that can't tell an image from its mirror image
    is_flip_safe: bool


def probe_dataset(samples: ImageDataset, preprocessing: Preprocessing, classes: int) -> ProbeResult:
    """Fit ridge regression on random convolution features, with all features and with flip-invariant ones."""
    chosen = samples.draw_subset(_SAMPLE_COUNT)
    symmetric, antisymmetric = _extract_mirror_features(chosen, preprocessing)
    targets = chosen.objective.create_targets(chosen.labels, classes)
    present = np.flatnonzero(targets.any(axis=0))
    targets = targets[:, present]
    scores = _compute_leave_one_out_scores(np.hstack([symmetric, antisymmetric]), targets)
    invariant_scores = _compute_leave_one_out_scores(symmetric, targets)
    correct, invariant_correct = (
        chosen.objective.predict_classes(each - 0.5) == (targets > 0) for each in (scores, invariant_scores)
    )
    accuracy, invariant_accuracy = (float(each.all(axis=1).mean()) for each in (correct, invariant_correct))
    overall = _has_more_errors(invariant_correct.all(axis=1), correct.all(axis=1), ratio=1.5, z_threshold=2)
    any_class = any(
        _has_more_errors(b, f, ratio=2, z_threshold=3.5) for b, f in zip(invariant_correct.T, correct.T)
    )
    # A model at chance level is no evidence that flips are safe, and omitting them costs little.
    _, sizes = np.unique(targets, axis=0, return_counts=True)
    chance = sizes.max() / len(targets)
    is_above_chance = invariant_accuracy > chance + 2 * np.sqrt(chance * (1 - chance) / len(targets))
    is_safe = bool(is_above_chance and not overall and not any_class) and all(
        _can_separate(samples, present[pair], preprocessing)
        for pair in _find_confused_pairs(invariant_scores, targets)
    )
    return ProbeResult(accuracy, invariant_accuracy, is_safe)


def _load_thumbnails(samples: ImageDataset, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    thumbnail = replace(preprocessing, height=_SIDE, width=_SIDE, stretch=True)
    return (batch.inputs for batch in iterate_sequential_batches(samples, thumbnail, 125))


def extract_probe_features(samples: ImageDataset, preprocessing: Preprocessing) -> np.ndarray:
    return np.concatenate([*map(_extract_features, _load_thumbnails(samples, preprocessing))])


def _extract_mirror_features(
    samples: ImageDataset, preprocessing: Preprocessing
) -> tuple[np.ndarray, np.ndarray]:
    """The features that a flip preserves, and those whose sign it inverts."""
    batches = list(_load_thumbnails(samples, preprocessing))
    original = np.concatenate([_extract_features(inputs) for inputs in batches])
    mirrored = np.concatenate([_extract_features(inputs[..., ::-1]) for inputs in batches])
    return original + mirrored, original - mirrored


def _find_confused_pairs(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Pairs of classes that the probe tells from the others, but not significantly from each other.

    They may be mirror images, in a detail that is too small for the probe.
    """
    confusion = targets.T @ (scores == scores.max(axis=1, keepdims=True)).astype(np.float32)
    sizes, diagonal = targets.sum(axis=0), confusion.diagonal()
    correct, confused = np.add.outer(diagonal, diagonal), confusion + confusion.T
    z_scores = (correct - confused) / np.sqrt(np.maximum(correct + confused, 1))
    pairs = np.argwhere(
        np.triu(
            (correct + confused >= np.add.outer(sizes, sizes) / 2)
            & (z_scores < _PAIR_Z_THRESHOLD)
            & (confused >= correct / 2),
            1,
        )
    )
    return pairs[np.argsort(z_scores[*pairs.T], kind="stable")[:_MAX_PAIR_COUNT]]


def _can_separate(samples: ImageDataset, pair: np.ndarray, preprocessing: Preprocessing) -> bool:
    """Whether flip-invariant features beat chance on two classes, with more of their images."""
    labels = samples.labels
    first, second = (labels == index if labels.ndim == 1 else labels[:, index] > 0 for index in pair)
    groups = [np.flatnonzero(first & ~second), np.flatnonzero(second & ~first)]
    count = min(*map(len, groups), _PAIR_SAMPLE_COUNT)
    if not count:
        return True
    features = [
        _extract_mirror_features(samples.subset(group).draw_subset(count), preprocessing)[0]
        for group in groups
    ]
    signs = np.repeat([[1.0], [-1.0]], count, axis=0)
    margins = _compute_leave_one_out_scores(np.concatenate(features), signs) * signs
    return bool(np.sign(margins).sum() > _PAIR_Z_THRESHOLD * np.sqrt(2 * count))


def _has_more_errors(
    correct: np.ndarray, baseline_correct: np.ndarray, ratio: float, z_threshold: float
) -> bool:
    """Whether the error count increased by the factor `ratio`, and significantly."""
    has_grown = (~correct).sum() >= ratio * (~baseline_correct).sum()
    return bool(has_grown) and is_significantly_worse(correct, baseline_correct, z_threshold)


def _extract_features(inputs: np.ndarray) -> np.ndarray:
    """Random filters, their positive and negative parts averaged over each quarter of the image."""
    count, channels = inputs.shape[:2]
    filters = np.random.default_rng(0).standard_normal(
        (channels * _KERNEL_SIZE**2, _FILTER_COUNT), np.float32
    )
    filters[:, 4:] -= filters[:, 4:].mean(axis=0)  # most look at edges, and a few at brightness
    windows = np.lib.stride_tricks.sliding_window_view(inputs, (1, 1, _KERNEL_SIZE, _KERNEL_SIZE))[
        ..., 0, 0, :, :
    ]
    half = windows.shape[2] // 2
    maps = windows.transpose(0, 2, 3, 1, 4, 5).reshape(-1, len(filters)) @ filters
    maps = maps.reshape(count, 2, half, 2, half, _FILTER_COUNT)
    parts = [np.maximum(sign * maps, 0).sum(axis=2).sum(axis=3) for sign in (1, -1)]
    strongest = [maps.max(axis=2).max(axis=(1, 2, 3)), maps.min(axis=2).min(axis=(1, 2, 3))]
    return np.hstack([*(np.sqrt(part).reshape(count, -1) for part in parts), *strongest])


def _compute_leave_one_out_scores(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Leave-one-out predictions of ridge regression, in closed form."""
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-3 * features.std() + 1e-12)
    design = np.hstack([features, np.full((len(features), 1), 10)]).astype(np.float64)
    gram = design.T @ design + _RIDGE * max(len(design) / 10, 100) * np.eye(design.shape[1])
    solved = design @ np.linalg.inv(gram)
    leverage = (solved * design).sum(axis=1, keepdims=True)
    return (solved @ (design.T @ targets) - leverage * targets) / (1 - leverage)
