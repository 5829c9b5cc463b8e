"""Dispatch from each kind of data source to its reader."""

import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from senet_gluon.data.archives import ARCHIVE_SUFFIXES, unpack_archive
from senet_gluon.data.binary_formats import IDX_IMAGES, read_cifar, read_idx_pair
from senet_gluon.data.downloads import DATA_SETS, get_cached_directory
from senet_gluon.data.image_dataset import ImageDataset, validate_targets
from senet_gluon.data.image_directory import (
    list_image_directories,
    list_visible_paths,
    parse_split_name,
    read_image_directory,
)
from senet_gluon.data.in_memory import from_arrays, from_dataset, from_npz
from senet_gluon.data.recordio import read_records
from senet_gluon.data.tables import TABLE_SUFFIXES, TableOptions, from_frame, from_paths, read_tables
from senet_gluon.data.tensors import is_multi_band_file
from senet_gluon.errors import SenetError, format_list
from senet_gluon.objective import get_objective
from senet_gluon.storage import PathLike

if TYPE_CHECKING:
    import pandas

    from senet_gluon.runtime import gluon

SAMPLE = Path(__file__).with_name("sample")


class SplitSource(Protocol):
    """The result of `load_data`."""

    @property
    def splits(self) -> dict[str, ImageDataset]: ...


type DataSource = (
    PathLike
    | Sequence[Iterable[object]]
    | ImageDataset
    | SplitSource
    | pandas.DataFrame
    | gluon.data.Dataset
    | gluon.data.DataLoader
    | None
)


def select_evaluation_split(
    splits: dict[str, ImageDataset], order: tuple[str, ...] = ("test", "val", "train")
) -> ImageDataset:
    return next(splits[split] for split in order if split in splits)


def read_splits(
    source: DataSource, table: TableOptions | None = None, objective: str | None = None
) -> dict[str, ImageDataset]:
    """A source's splits, not yet scanned. An unsplit source has only "train"."""
    is_regression = objective is not None and not get_objective(objective).has_classes
    splits = _read_source(source, table or TableOptions(), is_regression)
    for name, samples in splits.items():
        if is_regression and samples.objective.has_classes:  # directories or records named by their value
            values = (
                np.array(samples.class_names)[samples.labels]
                if samples.class_names and samples.labels.ndim == 1
                else samples.labels
            )
            samples = replace(samples, labels=validate_targets(values, "The data"), class_names=None)
        if isinstance(samples.store, list) and is_multi_band_file(samples.get_source(0)):
            samples = replace(samples, tensors=True)
        splits[name] = samples
    return splits


def _read_source(source: DataSource, table: TableOptions, is_regression: bool) -> dict[str, ImageDataset]:
    if isinstance(source, np.lib.npyio.NpzFile):
        return from_npz(source, "The .npz file", is_regression)
    if source is None:
        return _read_path(SAMPLE, table, is_regression)
    if isinstance(source, ImageDataset):
        return {"train": source}
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.exists() and str(source) in DATA_SETS:
            path = get_cached_directory(str(source))
        return _read_path(path, table, is_regression)
    if hasattr(source, "itertuples"):  # a DataFrame, known without importing pandas
        return from_frame(source, table, is_regression)
    if hasattr(source, "splits"):
        return dict(source.splits)
    if isinstance(source, tuple | list) and len(source) == 2 and not _is_one_sample(source[0]):
        images, labels = source
        return (
            from_paths(images, labels, table, is_regression)
            if is_path_list(source)
            else {"train": from_arrays(images, labels, is_regression)}
        )
    if hasattr(source, "__getitem__") and not hasattr(source, "shape") and not isinstance(source, dict):
        return {"train": from_dataset(source, is_regression)}
    raise SenetError(
        f"Can't use a {type(source).__name__} as data. Give a path, (images, labels), "
        "a DataFrame or a Dataset."
    )


def is_path_list(source: DataSource) -> bool:
    """Whether a source is a DataFrame or a (paths, labels) pair."""
    if isinstance(source, tuple | list) and len(source) == 2:
        return isinstance(next(iter(source[0]), None), str | os.PathLike)
    return hasattr(source, "itertuples")


def _is_one_sample(item: object) -> bool:
    """A list of two (image, label) pairs is a Dataset, but a tuple of paths is not a pair."""
    return isinstance(item, tuple) and not isinstance(item[0], str | os.PathLike)


def _read_path(path: Path, table: TableOptions, is_regression: bool) -> dict[str, ImageDataset]:
    if not path.exists():
        raise SenetError(
            f"{path} doesn't exist. Give a directory, a table, a .rec file or: "
            f"{format_list(list(DATA_SETS))}."
        )
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        return read_tables({"train": path}, table, is_regression)
    if path.is_file() and path.name.lower().endswith(ARCHIVE_SUFFIXES):
        return _read_path(_skip_wrapping_directory(unpack_archive(path)), table, is_regression)
    if path.is_file() and path.suffix.lower() == ".npz":
        if not zipfile.is_zipfile(path):
            raise SenetError(f"{path} is not a complete .npz file.")
        with np.load(path) as arrays:
            return from_npz(arrays, path, is_regression)
    files = (
        [Path(name) for name in list_visible_paths(path) if os.path.isfile(name)] if path.is_dir() else [path]
    )
    if records := [file for file in files if file.suffix.lower() == ".rec"]:
        return _read_files_by_split(records, read_records)
    # Unpacking often leaves the .gz beside its copy.
    idx = [
        f
        for f in files
        if IDX_IMAGES.search(f.name) and not (f.suffix == ".gz" and f.with_suffix("") in files)
    ]
    if idx:
        return _read_files_by_split(idx, read_idx_pair)
    if not path.is_dir():
        raise SenetError(
            f"{path} is not a directory, an archive, a table of labels, or an .npz, .rec or IDX file."
        )
    unpacked = [*path.glob("cifar-10-batches-bin"), *path.glob("cifar-100-binary")]
    if splits := read_cifar(unpacked[0] if len(unpacked) == 1 else path):
        return splits
    tables = _find_tables(path)
    return read_tables(tables, table, is_regression) if tables else read_image_directory(path)


def _skip_wrapping_directory(root: Path) -> Path:
    """Archiving a directory puts its name above the contents."""
    entries = [*map(Path, list_visible_paths(root))]
    return _skip_wrapping_directory(entries[0]) if len(entries) == 1 and entries[0].is_dir() else root


def _find_tables(root: Path) -> dict[str, Path]:
    """The table of each split, for images that have no class directories, as Roboflow exports them."""

    def find_table(directory: Path) -> Path | None:
        entries = [*map(Path, list_visible_paths(directory))]
        tables = [entry for entry in entries if entry.suffix.lower() in TABLE_SUFFIXES]
        tables = [t for t in tables if t.stem in ("_classes", "metadata")] or [
            t for t in tables if t.suffix.lower() not in (".txt", ".json")
        ]
        return tables[0] if len(tables) == 1 and len(list_image_directories(directory)) < 2 else None

    if not root.is_dir():
        return {}
    children = [child for child in map(Path, list_visible_paths(root)) if child.is_dir()]
    tables = {
        split: table
        for child in children
        if (split := parse_split_name(child.name)) and (table := find_table(child))
    }
    if "train" in tables and len(tables) == len(children):
        return tables
    table = None if any(parse_split_name(child.name) for child in children) else find_table(root)
    return {"train": table} if table else {}


def _read_files_by_split(files: list[Path], read: Callable[[Path], ImageDataset]) -> dict[str, ImageDataset]:
    splits = (
        {"train": files[0]} if len(files) == 1 else {parse_split_name(f.name) or "train": f for f in files}
    )
    if len(splits) < len(files):
        raise SenetError(
            f"Can't tell which part each of these is: {format_list([file.name for file in files])}. "
            "Put train, val or test in their names, or name one file."
        )
    return {split: read(file) for split, file in splits.items()}
