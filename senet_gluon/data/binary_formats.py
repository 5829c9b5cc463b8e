"""The binary files of the MNIST and CIFAR families."""

import gzip
import hashlib
import math
import re
import zlib
from pathlib import Path

import numpy as np

from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.errors import SenetError, get_error_summary

MAX_IDX_BYTES = 8 << 30
IDX_IMAGES = re.compile(r"images([-._]idx)[34](-ubyte(\.gz)?)$", re.IGNORECASE)

FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
# IDX files have no class names, so Fashion-MNIST is known by the first 1,000 images of each split.
_FASHION_DIGESTS = {"7350186bf86b76af", "8d46efb2efae7259"}


def read_idx(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 1 <= magic[3] <= 4:
                raise ValueError("it doesn't start as an IDX file of bytes does")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            size = math.prod(shape)
            if size > MAX_IDX_BYTES:
                raise ValueError(f"its {size:,} bytes are over the limit of {MAX_IDX_BYTES >> 30} GiB")
            content = file.read(size + 1)
            if len(content) != size:
                raise ValueError(f"it is truncated or corrupt, as its header promises {size:,} bytes")
            return np.frombuffer(content, np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SenetError(f"Can't read {path}: {get_error_summary(error)}.") from error


def read_idx_pair(path: Path) -> ImageDataset:
    """An images file and the labels file beside it."""
    labels_path = path.with_name(IDX_IMAGES.sub(r"labels\g<1>1\2", path.name))
    images = read_idx(path)
    if images.ndim < 3 or images.shape[3:] not in ((), (1,), (3,)):
        raise SenetError(f"{path} holds an array of shape {images.shape}, which is not images.")
    if path.name.lower().startswith("emnist"):  # its publisher stores each image transposed
        images = images.swapaxes(1, 2)
    is_fashion = hashlib.sha256(images[:1000].tobytes()).hexdigest()[:16] in _FASHION_DIGESTS
    images = images if images.ndim == 4 else images[..., None]
    return ImageDataset.create(
        images, read_idx(labels_path), path, class_names=FASHION_CLASSES if is_fashion else None
    )


def read_cifar(directory: Path) -> dict[str, ImageDataset]:
    """CIFAR-10's or CIFAR-100's binary files; nothing if the directory has neither."""
    pickled = [*directory.glob("cifar-10-batches-py"), *directory.glob("cifar-100-python")]
    marks = [("batches.meta", "test_batch"), ("meta", "train")]
    if pickled or any(all((directory / name).is_file() for name in names) for names in marks):
        raise SenetError(
            f"{directory} holds CIFAR's Python version. That is a pickle, which can run code as it is "
            f"opened. "
            "Give the binary version's directory, or cifar10 or cifar100 to download it."
        )
    if (directory / "data_batch_1.bin").exists() or (directory / "test_batch.bin").exists():
        label_bytes, names_file = 1, directory / "batches.meta.txt"
        files = {"train": "data_batch_*.bin", "test": "test_batch.bin"}
    else:
        label_bytes, names_file = 2, directory / "fine_label_names.txt"  # coarse label, then fine
        files = {"train": "train.bin", "test": "test.bin"}
    splits = {}
    for split, pattern in files.items():
        if paths := sorted(directory.glob(pattern)):
            names = tuple(names_file.read_text("utf-8-sig").split()) if names_file.exists() else None
            rows = np.concatenate([_read_cifar_rows(path, label_bytes + 3 * 32 * 32) for path in paths])
            images = rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            splits[split] = ImageDataset.create(
                images, rows[:, label_bytes - 1], directory / pattern, class_names=names
            )
    return splits


def _read_cifar_rows(path: Path, row_bytes: int) -> np.ndarray:
    if path.stat().st_size % row_bytes:
        raise SenetError(f"{path} is truncated or isn't CIFAR's: its size is no multiple of {row_bytes}.")
    return np.fromfile(path, np.uint8).reshape(-1, row_bytes)
