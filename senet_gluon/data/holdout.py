"""The holdout: splitting one data set into training and validation images."""

import numpy as np
import xxhash

from senet_gluon.data.image_dataset import ImageDataset


def split_by_hash(
    samples: ImageDataset, clusters: np.ndarray, fraction: float, seed: int, pretraining_ids: np.ndarray
) -> np.ndarray:
    """Assign each cluster to a split by a hash of its id and `seed`, so adding files moves no other image.

    A cluster with one of `pretraining_ids` is never held out. Each class has a training image, and a
    validation image if it has two clusters.
    """
    draws = np.array([xxhash.xxh3_64_intdigest(each.tobytes(), seed) for each in clusters]) / 2**64
    draws[np.isin(clusters, clusters[np.isin(np.asarray(samples.ids), pretraining_ids)])] = np.inf
    forced_validation, forced_training = [], []
    for members in samples.group_indices_by_class():
        first, last = members[draws[members].argmin()], members[draws[members].argmax()]
        forced_training.append(last)
        if np.isfinite(draws[first]):
            forced_validation.append(first)
    is_validation = (draws < fraction) | np.isin(clusters, clusters[forced_validation])
    return is_validation & ~np.isin(clusters, clusters[forced_training])


def split_by_position(samples: ImageDataset, fraction: float, seed: int) -> np.ndarray:
    """The split of runs in format version 1: a seeded fraction of each class's files."""
    shuffled = np.random.default_rng(seed).permutation(len(samples))
    by_class = shuffled[np.argsort(samples.labels[shuffled], kind="stable")]
    validation = np.zeros(len(samples), bool)
    for members in np.split(by_class, np.cumsum(np.bincount(samples.labels))[:-1]):
        validation[members[: min(len(members) - 1, max(1, round(fraction * len(members))))]] = True
    return validation
