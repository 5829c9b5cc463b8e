"""A labeled image data set, backed by any store."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import numpy.typing as npt

from senet_gluon.data.class_names import match_class_indices
from senet_gluon.data.decoding import Source, decode
from senet_gluon.data.tensors import read_tensor
from senet_gluon.errors import SenetError, format_list
from senet_gluon.objective import SINGLE_LABEL, Objective, infer_objective

MAX_CLASSES = 100_000


class Store(Protocol):
    """An NHWC array, a list of paths, a RecordIO file or a Gluon Dataset's images."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Source: ...


@dataclass(frozen=True)
class ImageDataset:
    """Image `i` is `store[keys[i]]`, so a subset shares its parent's store.

    `labels` has a class number for each image or, for several labels an image, a row of booleans.
    For regression it has a row of floats. With `tensors`, samples are channels-first arrays and not images.
    """

    store: Store
    keys: np.ndarray
    labels: np.ndarray
    class_names: tuple[str, ...] | None = None
    describe_key: Callable[[int], str] = "image {}".format
    tensors: bool = False
    threadsafe: bool = True
    ids: np.ndarray | None = None  # set by `scan_images`
    groups: np.ndarray | None = None  # from a table's group column
    clusters: np.ndarray | None = None  # the smallest id among an image's near-duplicates and its group
    is_from_table: bool = False
    has_content_ids: bool = True  # False if a random transform makes the ids meaningless outside this run

    @classmethod
    def create(
        cls,
        store: Store,
        labels: npt.ArrayLike,
        origin: object,
        *,
        class_names: tuple[str, ...] | None = None,
        describe_key: Callable[[int], str] = "image {}".format,
        tensors: bool = False,
        threadsafe: bool = True,
        is_regression: bool = False,
    ) -> "ImageDataset":
        checked = (
            validate_targets(labels, origin)
            if is_regression
            else validate_labels(labels, origin, len(class_names or ()) or MAX_CLASSES)
        )
        if len(checked) != len(store) or not len(checked):
            raise SenetError(f"{origin} has {len(store)} images and {len(checked)} labels.")
        return cls(store, np.arange(len(checked)), checked, class_names, describe_key, tensors, threadsafe)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def in_memory(self) -> bool:
        return isinstance(self.store, np.ndarray)

    @property
    def objective(self) -> Objective:
        return infer_objective(self.labels)

    def get_source(self, index: int) -> Source:
        return self.store[int(self.keys[index])]

    def get_name(self, index: int) -> str:
        return self.describe_key(int(self.keys[index]))

    def read_tensor(self, index: int) -> np.ndarray:
        return read_tensor(self.get_source(index), self.get_name(index))

    def subset(self, indices: np.ndarray) -> "ImageDataset":
        ids, groups, clusters = (
            None if a is None else a[indices] for a in (self.ids, self.groups, self.clusters)
        )
        return replace(
            self,
            keys=self.keys[indices],
            labels=self.labels[indices],
            ids=ids,
            groups=groups,
            clusters=clusters,
        )

    def draw_subset(self, count: int) -> "ImageDataset":
        """At most `count` samples, in their order. The choice is random, and the same in every call."""
        return self.subset(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))

    def pixels(self) -> np.ndarray:
        """These images as one array: NHWC, or NCHW tensors. Files must all have one size."""
        if isinstance(self.store, np.ndarray):
            return self.store[self.keys]
        if self.tensors:
            return np.array([self.read_tensor(index) for index in range(len(self))])
        images = [
            np.atleast_3d(np.asarray(decode(self.get_source(index), self.get_name(index)).image))
            for index in range(len(self))
        ]
        if len({image.shape for image in images}) > 1:
            raise SenetError(
                "The images differ in size or color. Give each `get_source(i)` to `Preprocessing.load_image`."
            )
        return np.array(images)

    def sample_tensors(self) -> np.ndarray:
        """Up to 64 evenly spaced samples, for estimating the value range. Of files, whose sizes vary, one."""
        if isinstance(self.store, list):
            return self.read_tensor(0)[None]
        return np.array([self.read_tensor(index) for index in range(0, len(self), -(-len(self) // 64))])

    def count_per_class(self, classes: int = 0) -> np.ndarray:
        return np.bincount(self.objective.get_label_indices(self.labels)[1], minlength=classes)

    def group_indices_by_class(self) -> Iterator[np.ndarray]:
        """The indices of each class that has any."""
        images, classes = self.objective.get_label_indices(self.labels)
        groups = np.split(images[np.argsort(classes, kind="stable")], np.cumsum(np.bincount(classes))[:-1])
        return filter(len, groups)

    def remap_labels(
        self, classes: Sequence[str], owner: str, objective: Objective = SINGLE_LABEL
    ) -> "ImageDataset":
        """The same images, with labels that index `classes` in the objective's form."""
        if not (objective.has_classes and self.objective.has_classes):
            return self._select_targets(classes, owner, objective)
        images, own = self.objective.get_label_indices(self.labels)
        positions = match_class_indices(self.class_names, own, classes, owner)
        labels = objective.create_labels(images, positions, len(self), len(classes))
        return replace(self, labels=labels, class_names=tuple(classes))

    def _select_targets(self, names: Sequence[str], owner: str, objective: Objective) -> "ImageDataset":
        """Columns are matched by name, or by position if either side has no names."""
        if objective.name != self.objective.name:
            raise SenetError(
                f"{owner} has the objective {objective.name}, and the data {self.objective.name}."
            )
        own = self.class_names or ()
        if set(own) == set(names):
            return replace(self, labels=self.labels[:, [*map(own.index, names)]], class_names=tuple(names))
        if self.labels.shape[1] != len(names) or (len(own) > 1 and not all(map(str.isdecimal, [*names]))):
            raise SenetError(
                f"{owner} has the targets {format_list(names)}, and the data has "
                f"{format_list(own) or self.labels.shape[1]}."
            )
        return replace(self, class_names=tuple(names))


def validate_targets(values: npt.ArrayLike, origin: object) -> np.ndarray:
    try:
        targets = np.asarray(values).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise SenetError(f"{origin} needs numbers as the targets of a regression: {error}.") from error
    if targets.ndim not in (1, 2):
        raise SenetError(f"{origin} needs targets of shape (N,) or (N, T); got {targets.shape}.")
    targets = targets[:, None] if targets.ndim == 1 else targets
    if len(invalid := np.flatnonzero(~np.isfinite(targets).all(axis=1))):
        raise SenetError(
            f"{origin} has {len(invalid)} targets that are NaN or infinite, first at index {invalid[0]}."
        )
    return targets


def validate_labels(values: npt.ArrayLike, origin: object, classes: int) -> np.ndarray:
    """Class numbers, or rows of booleans. Gluon's loss would clip wrong labels in silence."""
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind in "iufb" and ((labels == 0) | (labels == 1)).all():
        one_hot = (labels.sum(axis=1) == 1).all()
        return labels.argmax(axis=1) if one_hot else labels.astype(bool)
    if labels.ndim != 1 or labels.dtype.kind not in "iufb":
        raise SenetError(
            f"{origin} needs a class number, or a row of 0s and 1s, for each image; "
            f"got {labels.dtype} {labels.shape}."
        )
    wrong = np.flatnonzero(~((labels >= 0) & (labels < classes) & (labels == labels // 1)))
    if wrong.size:
        raise SenetError(
            f"{origin} has label {labels[wrong[0]]:g} at image {wrong[0]}. "
            f"Labels must be integers from 0 to {classes - 1}. For continuous values, pass "
            f"objective='regression'."
        )
    return labels.astype(np.int64)
