"""`load_data`: checked samples, split so that no score counts an image that was trained on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from senet_gluon.data.class_names import parse_integer
from senet_gluon.data.clusters import assign_clusters, report_conflicting_labels
from senet_gluon.data.gluon_loader import is_loader, scan_loader
from senet_gluon.data.hashing import NO_IDS
from senet_gluon.data.holdout import split_by_hash, split_by_position
from senet_gluon.data.image_dataset import MAX_CLASSES, ImageDataset
from senet_gluon.data.scanning import DatasetStatistics, create_unreadable_images_error, scan_images
from senet_gluon.data.sources import DataSource, read_splits, select_evaluation_split
from senet_gluon.data.tables import TableOptions
from senet_gluon.environment import log
from senet_gluon.errors import SenetError, format_list
from senet_gluon.objective import SINGLE_LABEL, Objective, ObjectiveName, Regression
from senet_gluon.storage import PathLike

SplitRule = Literal["cluster", "content", "position"]  # the last two only resume runs of earlier formats


@dataclass(frozen=True)
class DatasetSplits:
    """Checked samples. `val` is scored after each epoch, and `test` by `evaluate`."""

    source_splits: dict[str, ImageDataset]  # the source's own parts
    labels: list[str]  # the class names, or the class numbers as text if the source has none
    statistics: DatasetStatistics
    holdout: float = 0
    seed: int = 0
    skipped: int = 0
    split_rule: SplitRule = "cluster"
    pretraining_ids: np.ndarray = field(
        default_factory=lambda: NO_IDS
    )  # ids that the starting weights were trained on

    @cached_property
    def objective(self) -> Objective:
        objective = self.source_splits["train"].objective
        return objective if objective.has_classes else Regression(self.train.labels)

    @property
    def has_fixed_classes(self) -> bool:
        """False for bare class numbers, which may omit some of a network's outputs."""
        return self.source_splits["train"].class_names is not None or self.objective is not SINGLE_LABEL

    @property
    def train(self) -> ImageDataset:
        return self._holdout_split[0]

    @property
    def val(self) -> ImageDataset | None:
        """Without the images that are trained on, unless no others are left."""
        validation = self._holdout_split[1]
        return (
            validation
            if validation is None or self.val_was_trained_on
            else validation.subset(self._unseen_indices)
        )

    @property
    def test(self) -> ImageDataset | None:
        return self.source_splits.get("test") or self.val

    @property
    def splits(self) -> dict[str, ImageDataset]:
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in splits.items() if split}

    @cached_property
    def trained_on(self) -> np.ndarray:
        assert self.train.ids is not None
        return np.union1d(self.train.ids, self.pretraining_ids)

    @property
    def recorded_ids(self) -> np.ndarray:
        """What the trained model stores: the ids of all its training images and their known relatives, or
        none.
        """
        relatives = [np.asarray(split.ids)[self._is_leaked(split)] for split in self.source_splits.values()]
        return (
            np.union1d(self.trained_on, np.concatenate(relatives)) if self.train.has_content_ids else NO_IDS
        )

    def add_relatives(self, ids: np.ndarray) -> np.ndarray:
        """`ids` with those of their near-duplicates and their groups, sorted."""
        own_ids, clusters = np.hstack(
            [np.array([split.ids, split.clusters]) for split in self.source_splits.values()]
        )
        return np.union1d(ids, own_ids[np.isin(clusters, clusters[np.isin(own_ids, ids)])])

    @property
    def val_was_trained_on(self) -> bool:
        return self._holdout_split[1] is not None and not len(self._unseen_indices)

    @cached_property
    def _unseen_indices(self) -> np.ndarray:
        validation = self._holdout_split[1]
        return np.flatnonzero(~self._is_leaked(validation)) if validation else NO_IDS

    def _get_clusters(self, samples: ImageDataset) -> np.ndarray:
        return np.asarray(samples.clusters if self.split_rule == "cluster" else samples.ids)

    def _is_leaked(self, samples: ImageDataset) -> np.ndarray:
        return np.isin(np.asarray(samples.ids), self.trained_on) | np.isin(
            self._get_clusters(samples), self._get_clusters(self.train)
        )

    @cached_property
    def _holdout_split(self) -> tuple[ImageDataset, ImageDataset | None]:
        whole = self.source_splits["train"]
        if len(self.source_splits) > 1 or not self.holdout:
            return whole, self.source_splits.get("val") or self.source_splits.get("test")
        if self.split_rule == "position":
            validation = split_by_position(whole, self.holdout, self.seed)
        else:
            validation = split_by_hash(
                whole, self._get_clusters(whole), self.holdout, self.seed, self.pretraining_ids
            )
        return whole.subset(np.flatnonzero(~validation)), whole.subset(np.flatnonzero(validation)) or None

    def describe_split(self) -> None:
        validation = self._holdout_split[1]
        if len(self.source_splits) == 1 and self.holdout:
            log.info(
                "No validation split, so %d of %d images are held out.",
                len(validation or ()),
                len(self.source_splits["train"]),
            )
        if self.val_was_trained_on:
            log.warning("Every validation image is trained on, so its score is training accuracy.")
        elif validation and len(validation) > len(self._unseen_indices):
            log.warning(
                "Excluded %d validation images that are training images, near-duplicates of them, or in "
                "their group.",
                len(validation) - len(self._unseen_indices),
            )


def load_data(
    source: DataSource = None,
    *,
    val: DataSource = None,
    holdout: float = 0.1,
    seed: int = 0,
    skip_bad: bool = False,
    images: PathLike | None = None,
    image_column: str | None = None,
    label_column: str | list[str] | None = None,
    part_column: str | None = None,
    label_separator: str | None = None,
    group_column: str | None = None,
    objective: ObjectiveName | None = None,
) -> DatasetSplits:
    """Open and check a data set; with no source, the Fashion-MNIST sample. docs/data.md lists the sources.

    With no validation or test split, about the fraction `holdout` of each class is held out. The options
    from `images` to `group_column` are for tables. `objective="regression"` reads the labels as numbers.
    """
    if is_loader(source) or is_loader(val):
        raise SenetError("load_data can't split a DataLoader. Pass its Dataset, or give it to fit directly.")
    table = TableOptions(images, image_column, label_column, part_column, label_separator, group_column)
    return load_splits(source, val, holdout, seed, skip_bad, table, objective)


def _read_source(source: DataSource, table: TableOptions, objective: str | None) -> dict[str, ImageDataset]:
    if is_loader(source) and objective == "regression":
        raise SenetError("A regression can't read a DataLoader. Pass its Dataset.")
    return {"train": scan_loader(source)} if is_loader(source) else read_splits(source, table, objective)


def load_splits(
    source: DataSource,
    val: DataSource,
    holdout: float,
    seed: int,
    skip_bad: bool,
    table: TableOptions,
    objective: str | None = None,
) -> DatasetSplits:
    if (
        isinstance(source, DatasetSplits)
        and val is None
        and table == TableOptions()
        and objective in (None, source.objective.name)
    ):
        return source
    if not 0 <= holdout < 1:
        raise SenetError(f"holdout must be at least 0 and below 1; got {holdout}.")
    splits = _read_source(source, table, objective)
    holdout = 0 if is_loader(source) else holdout
    if "train" not in splits:
        raise SenetError(f"{source} has no training split, only {format_list(list(splits))}.")
    if objective not in (None, actual := splits["train"].objective.name):
        raise SenetError(f"objective={objective} can't be applied: the labels are {actual}.")
    if val is not None:
        splits["val"] = select_evaluation_split(
            _read_source(val, table, actual), order=("val", "test", "train")
        )
    if table != TableOptions() and (
        isinstance(source, DatasetSplits) or not any(each.is_from_table for each in splits.values())
    ):
        raise SenetError("images, label_separator and the column options apply only to a table of labels.")
    labels, train = _get_class_names(splits), splits["train"]
    surveys, problems = {}, []
    for split, samples in splits.items():
        samples = samples.remap_labels(
            labels, f"Unlike the {split} part, the training split", train.objective
        )
        splits[split], surveys[split], bad = scan_images(replace(samples, class_names=train.class_names))
        problems += bad
    if problems and not skip_bad:
        raise create_unreadable_images_error(problems)
    if problems:
        log.warning("Skipped %d unreadable images:\n  %s", len(problems), "\n  ".join(problems))
    thumbnails = {
        name: each.thumbnails
        for name, each in surveys.items()
        if each.thumbnails is not None and splits[name].has_content_ids
    }
    splits = assign_clusters(splits, thumbnails)
    report_conflicting_labels(splits["train"])
    digest = " ".join(
        surveys[split].digest for split in sorted(surveys) if split != "val" or not is_loader(val)
    )
    if len(splits) == 1 and holdout:
        digest += f" {holdout} {seed}"
    _log_classes(splits["train"], labels)
    return DatasetSplits(
        splits,
        labels,
        replace(surveys["train"], digest=digest, thumbnails=None),
        holdout,
        seed,
        len(problems),
    )


def _log_classes(samples: ImageDataset, labels: list[str]) -> None:
    if not samples.objective.has_classes:
        log.info(
            "Targets: %s.",
            format_list(
                [
                    f"{name} ({values.min():g} to {values.max():g})"
                    for name, values in zip(labels, samples.labels.T)
                ]
            ),
        )
        return
    sizes = samples.count_per_class(len(labels))
    log.info("Classes: %s.", format_list([f"{label} ({size})" for label, size in zip(labels, sizes)], 20))
    if len(labels) > 20:
        log.info("The smallest class has %d images, and the largest %d.", sizes.min(), sizes.max())


def _get_class_names(splits: dict[str, ImageDataset]) -> list[str]:
    train = splits["train"]
    if train.class_names is not None:
        return list(train.class_names)
    if not train.objective.has_classes:
        return [*map(str, range(train.labels.shape[1]))]
    count = 0
    for split in splits.values():
        if split.class_names is not None:  # directories named 0, 1, 2
            count = max(count, *((parse_integer(name) or 0) + 1 for name in split.class_names))
        else:
            count = max(count, *split.labels.shape[1:], len(split.count_per_class()))
    return [str(number) for number in range(min(count, MAX_CLASSES))]
