"""A Gluon DataLoader as a data set. It can be iterated, but not indexed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from senet_gluon.data.hashing import hash_pixels
from senet_gluon.data.image_dataset import MAX_CLASSES, ImageDataset, validate_labels
from senet_gluon.data.in_memory import as_numpy, from_arrays, get_class_names
from senet_gluon.errors import SenetError
from senet_gluon.objective import Objective

if TYPE_CHECKING:
    from senet_gluon.runtime import gluon


def is_loader(data: object) -> "TypeGuard[gluon.data.DataLoader]":
    is_collection = hasattr(data, "__getitem__") or hasattr(data, "__contains__")
    return hasattr(data, "__iter__") and hasattr(data, "__len__") and not is_collection


@dataclass(frozen=True, kw_only=True)
class LoaderDataset(ImageDataset):
    """`labels` and `ids` cover every sample. `store` is only the first batch, for shapes and value ranges."""

    loader: "gluon.data.DataLoader"
    source_count: int  # before any `subset`

    def iterate_batches(self) -> Iterator[ImageDataset]:
        class_count = max((*self.labels.shape[1:], len(self.count_per_class())))
        names = self.class_names or [str(number) for number in range(class_count)]
        for batch in iterate_loader_batches(self.loader, names, self.objective):
            if len(self) < self.source_count and self.ids is not None:
                batch = batch.subset(np.flatnonzero(np.isin(_hash_images(batch), self.ids)))
            yield batch


def _hash_images(batch: ImageDataset) -> np.ndarray:
    return np.array(
        [hash_pixels(np.asarray(batch.get_source(index))) for index in range(len(batch))], np.uint64
    )


def scan_loader(loader: "gluon.data.DataLoader") -> LoaderDataset:
    """One pass for every label and id, including those of a last batch that the loader would discard."""
    if not len(loader):
        raise SenetError("The DataLoader has no batches.")
    ids, labels = [], []
    sampler_state = getattr(getattr(loader, "_batch_sampler", None), "__dict__", {})
    original_state = dict(sampler_state)
    sampler_state.update(_last_batch="keep", _prev=[])
    try:
        for images, batch_labels in loader:
            ids.append(_hash_images(from_arrays(images, batch_labels)))
            labels.append(as_numpy(batch_labels))
        first = from_arrays(*next(iter(loader)))
    finally:
        sampler_state.update(original_state)
    names, all_ids = get_class_names(loader), np.concatenate(ids)
    return LoaderDataset(
        first.store,
        np.arange(len(all_ids)) % len(first),
        validate_labels(np.concatenate(labels), "The DataLoader", len(names or ()) or MAX_CLASSES),
        names,
        tensors=first.tensors,
        threadsafe=False,
        ids=all_ids,
        has_content_ids=bool(np.isin(_hash_images(first), all_ids).all()),
        loader=loader,
        source_count=len(all_ids),
    )


def iterate_loader_batches(
    loader: "gluon.data.DataLoader", classes: Sequence[str], objective: Objective
) -> Iterator[ImageDataset]:
    """Each batch, with labels that index `classes`."""
    # Numbers are matched by value only if the classes are 0, 1, 2... in some order: no batch shows them all.
    numbers = tuple(map(str, range(len(classes))))
    names = get_class_names(loader) or (numbers if set(numbers) == set(classes) else tuple(classes))
    for images, labels in loader:
        samples = from_arrays(images, labels)
        validate_labels(samples.labels, "A batch", len(names))
        yield replace(samples, class_names=names).remap_labels(classes, "The model", objective)
