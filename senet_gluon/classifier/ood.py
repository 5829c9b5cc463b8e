"""Out-of-distribution detection: the cosine distance to the nearest of a few centers for each class."""

import math
import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy

from senet_gluon.errors import SenetError

DEFAULT_KNOWN_FRACTION = 0.95
_MIN_HELD_OUT_COUNT = 200
_CENTERS_PER_CLASS, _MAX_CENTER_COUNT = 16, 2048
_FOLD_COUNT = 5
_MIN_SAMPLE_COUNT = 10


@dataclass(frozen=True)
class OodDetector:
    centers: np.ndarray  # (center_count, feature_count), of unit length
    known_scores: np.ndarray  # sorted, of known images that the centers weren't fitted on

    def compute_threshold(self, known_fraction: float) -> float:
        """The conformal quantile: a new known image scores no higher with at least that probability."""
        if not 0 < known_fraction <= 1:
            raise SenetError(f"known_fraction must be above 0 and at most 1; got {known_fraction}.")
        count = len(self.known_scores)
        return float(self.known_scores[min(math.ceil(known_fraction * (count + 1)), count) - 1])

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(
            {name: np.ascontiguousarray(values, np.float32) for name, values in vars(self).items()}
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(**safetensors.numpy.load(content))


def fit_ood_detector(
    features: np.ndarray, classes: np.ndarray, held_out_features: np.ndarray, is_tuned: bool = False
) -> OodDetector | None:
    """`classes` has a class index for each row of `features`. Too few or non-finite features give None.

    `is_tuned` says that the features were trained on these images.
    """
    if len(features) < _MIN_SAMPLE_COUNT or not (
        np.isfinite(features).all() and np.isfinite(held_out_features).all()
    ):
        return None
    centers = _fit_centers(features, classes)
    scores = _compute_scores(held_out_features, centers)
    if len(scores) < _MIN_HELD_OUT_COUNT:
        folded = cross_validate_scores(features, classes, np.arange(len(features)) % _FOLD_COUNT)
        # A network maps its own training images closer to the centers than new ones.
        ratio = (
            np.median(scores) / max(np.median(folded), 1e-9)
            if is_tuned and len(scores) >= _MIN_SAMPLE_COUNT
            else 1
        )
        scores = np.concatenate([scores, folded * max(1, ratio)])
    return OodDetector(centers, np.sort(scores).astype(np.float32))


def cross_validate_scores(features: np.ndarray, classes: np.ndarray, folds: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(features), np.float32)
    for fold in np.unique(folds):
        held_out = folds == fold
        scores[held_out] = _compute_scores(
            features[held_out], _fit_centers(features[~held_out], classes[~held_out])
        )
    return scores


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.sqrt(np.square(rows).sum(axis=1, keepdims=True) + 1e-10)


def _compute_scores(features: np.ndarray, centers: np.ndarray) -> np.ndarray:
    return 1 - (_normalize_rows(features) @ centers.T).max(axis=1)


def _fit_centers(features: np.ndarray, classes: np.ndarray) -> np.ndarray:
    from scipy.cluster.vq import kmeans2

    present, centers = np.unique(classes), []
    max_count = int(np.clip(_MAX_CENTER_COUNT // len(present), 1, _CENTERS_PER_CLASS))
    for index in present:
        members = _normalize_rows(features[classes == index])
        # At least three members on average, so that a stray image rarely gets a center of its own.
        initial = members[
            np.random.default_rng(0).permutation(len(members))[: min(max_count, len(members) // 3 or 1)]
        ]
        with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which keeps its center
            centers.append(kmeans2(members, initial, iter=5, minit="matrix", check_finite=False)[0])
    return _normalize_rows(np.concatenate(centers))
