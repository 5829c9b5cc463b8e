"""Arrays, Gluon Datasets and DataLoaders."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from senet_gluon.data.decoding import IMAGE_TYPES
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.image_directory import parse_split_name
from senet_gluon.data.tensors import to_tensor_batch, validate_tensor_shape
from senet_gluon.environment import log
from senet_gluon.errors import SenetError, format_list

if TYPE_CHECKING:
    from senet_gluon.runtime import gluon


def as_numpy(value: object) -> np.ndarray:
    return value.asnumpy() if hasattr(value, "asnumpy") else np.asarray(value)


def to_channels_last(images: np.ndarray) -> np.ndarray:
    """uint8 images as NHWC, from NHW, NHWC or NCHW."""
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in (1, 3, 4):
        return images
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images.transpose(0, 2, 3, 1)
    raise SenetError(f"Images need the shape (N, H, W), (N, H, W, C) or (N, C, H, W); got {images.shape}.")


def from_arrays(images: object, labels: object, is_regression: bool = False) -> ImageDataset:
    """Gray or RGB arrays of 8 or 16 bits are images. Other arrays are tensors."""
    images, labels, names = as_numpy(images), as_numpy(labels), None
    if (
        images.dtype in IMAGE_TYPES
        and images.ndim == 4
        and images.shape[3] == 4
        and images[..., 3].min() < np.iinfo(images.dtype).max
    ):
        raise SenetError(
            f"The images of shape {images.shape} have a fourth channel, which may be alpha or a band. For "
            "alpha, pass the image files. For a band, pass the shape (N, 4, H, W)."
        )
    if labels.dtype.kind in "UO" and labels.ndim == 1 and not is_regression:
        is_missing = np.array([str(label) in ("", "nan", "<NA>") or label is None for label in labels], bool)
        if is_missing.any() and len(images) == len(labels):
            log.warning("Excluded %d images that have no label.", is_missing.sum())
            images, labels = images[~is_missing], labels[~is_missing]
        distinct, labels = np.unique(labels.astype(str), return_inverse=True)
        names = tuple(distinct.tolist())
    tensors = to_tensor_batch(images)
    store = to_channels_last(images) if tensors is None else tensors
    return ImageDataset.create(
        store, labels, "The data", class_names=names, tensors=tensors is not None, is_regression=is_regression
    )


def from_npz(
    arrays: Mapping[str, np.ndarray], origin: object, is_regression: bool
) -> dict[str, ImageDataset]:
    """Names such as MedMNIST's train_images and train_labels, Keras's x_train and y_train, or images and
    labels.
    """
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for key in arrays:
        if kind := re.search(r"(?i)(?:^|_)(?:(images?|x)|labels?|y)(?:$|_)", key):
            keys[parse_split_name(key) or "train"]["images" if kind[1] else "labels"] = key
    if not keys or sum(map(len, keys.values())) != 2 * len(keys):
        raise SenetError(
            f"{origin} needs arrays named like train_images and train_labels. It has: "
            f"{format_list([*arrays])}."
        )
    try:
        loaded = {split: (arrays[pair["images"]], arrays[pair["labels"]]) for split, pair in keys.items()}
    except ValueError as error:  # a pickled array, which could run code
        raise SenetError(f"Can't read {origin}: {error}.") from error
    return {split: from_arrays(*pair, is_regression) for split, pair in loaded.items()}


def get_class_names(dataset: object) -> tuple[str, ...] | None:
    """ImageFolderDataset has `synsets`, which a DataLoader and each `transform` hide one level down."""
    while dataset is not None and not hasattr(dataset, "synsets"):
        inner = getattr(dataset, "_dataset", getattr(dataset, "_data", None))
        dataset = inner if hasattr(inner, "transform_first") else None
    return tuple(dataset.synsets) if dataset is not None else None


class _DatasetImages:
    def __init__(self, dataset: "gluon.data.Dataset") -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> np.ndarray:
        image = as_numpy(self.dataset[index][0])
        return to_channels_last(image[None])[0] if image.dtype in IMAGE_TYPES else image


def from_dataset(dataset: "gluon.data.Dataset", is_regression: bool = False) -> ImageDataset:
    """A Dataset of (image, label) pairs. It is read on the calling thread, as MXNet requires."""
    labels = [as_numpy(dataset[index][1]).reshape(-1) for index in range(len(dataset))]
    store = _DatasetImages(dataset)
    tensors = bool(labels) and store[0].dtype not in IMAGE_TYPES
    if tensors:
        validate_tensor_shape(store[0].shape, store[0].dtype)
    return ImageDataset.create(
        store,
        labels,
        "The Dataset",
        class_names=None if is_regression else get_class_names(dataset),
        tensors=tensors,
        threadsafe=False,
        is_regression=is_regression,
    )
