"""Directories of images, with one subdirectory for each class."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from senet_gluon.data.decoding import is_image
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.environment import log
from senet_gluon.errors import SenetError, format_list

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_SPLIT_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_NAMES)})(?:set|data|images)?(?![a-z])")
# Formats that we can't read are listed too, so that such files are reported and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jp2", ".j2k", ".jxl", ".dcm", ".dicom"),
)
_DOCUMENT_SUFFIXES = (
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".json",
    ".xml",
    ".yaml",
    ".yml",
    ".py",
    ".ipynb",
    ".html",
    ".log",
)
_IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def parse_split_name(name: str) -> str | None:
    """The split that a name such as `training_set`, `seg_test` or `val2017` denotes."""
    words = _SPLIT_PATTERN.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return _SPLIT_NAMES[words[-1]] if words else None


def list_visible_paths(directory: str | Path) -> Iterator[str]:
    """The sorted paths in a directory, without hidden and system files."""
    for name in sorted(os.listdir(directory), key=_normalize_name):
        if _is_visible(name):
            yield os.path.join(directory, name)


def _normalize_name(name: str) -> str:
    """macOS stores accents decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", name)


def _is_image_file(path: str, by_suffix: bool = False) -> bool:
    if path.lower().endswith(IMAGE_SUFFIXES):
        return not os.path.isdir(path)
    return not by_suffix and os.path.isfile(path) and is_image(path)


def iterate_image_files(
    directory: str | Path,
    root: Path | None = None,
    excluded: list[str] | None = None,
    by_suffix: bool = False,
) -> Iterator[str]:
    """The images at any depth below a directory, in a fixed order.

    A link to a directory above, or to another directory of `root`, would give images twice or under another
    class. Such links go to `left_out`.
    """

    def walk(current: str | Path, above: tuple[Path, ...]) -> Iterator[str]:
        above = (*above, Path(current).resolve())
        for path in list_visible_paths(current):
            if _is_image_file(path, by_suffix):
                yield path
            elif os.path.isdir(path) and not (os.path.islink(path) and _is_cyclic_symlink(path, above, root)):
                yield from walk(path, above)
            elif os.path.isdir(path) and excluded is not None:
                excluded.append(path)

    return walk(directory, ())


def _is_cyclic_symlink(link: str, above: tuple[Path, ...], root: Path | None) -> bool:
    target = Path(link).resolve()
    if root is not None and target.is_relative_to(root.resolve()):
        return not target.relative_to(root.resolve()).as_posix().startswith(".") or target == root.resolve()
    return any(directory.is_relative_to(target) for directory in above)


def list_image_directories(directory: Path) -> list[Path]:
    directories = [Path(path) for path in list_visible_paths(directory) if os.path.isdir(path)]
    here = directory.resolve()
    return [
        each
        for each in directories
        if not here.is_relative_to(each.resolve()) and any(iterate_image_files(each, directory))
    ]


def read_image_directory(root: Path) -> dict[str, ImageDataset]:
    """Class directories, with or without train, val and test above them."""
    directories = list_image_directories(root)
    kinds = {parse_split_name(directory.name) for directory in directories} - {None}
    # One such name alone may be a class: of trains, or of train stations.
    is_split = len(kinds) > 1 or len(directories) == 1
    named = [
        f for f in directories if (parse_split_name(f.name) if is_split else f.name.lower() in _SPLIT_NAMES)
    ]
    labeled = {
        directory: inner
        for directory in named
        if list_image_directories(inner := _skip_nested_split(directory))
    }
    unlabeled_kinds = kinds - {parse_split_name(directory.name) for directory in labeled}
    if is_split and named == directories and "train" in unlabeled_kinds:
        raise _create_unlabeled_splits_error(root, directories)
    if not labeled:
        return {"train": _read_classes(root)}
    splits = {str(parse_split_name(directory.name)): inner for directory, inner in labeled.items()}
    others = [directory for directory in directories if directory not in labeled]
    if len(splits) < len(labeled) or (len(kinds) < 2 and others):
        raise SenetError(
            f"Can't tell the splits from the classes in {root}: "
            f"{format_list([f.name for f in directories])}. "
            "Keep only train, val and test there, or name one of its directories."
        )
    if others:
        log.info(
            "Excluded %s, which is no split with class directories.", format_list([f.name for f in others])
        )
    return _remove_unlabeled_splits({split: _read_classes(directory) for split, directory in splits.items()})


def _skip_nested_split(split: Path) -> Path:
    """Unpacking an archive often gives train/train/cat."""
    inner = list_image_directories(split)
    return (
        inner[0]
        if len(inner) == 1 and parse_split_name(inner[0].name) == parse_split_name(split.name)
        else split
    )


def _create_unlabeled_splits_error(root: Path, directories: list[Path]) -> SenetError:
    tables = [path for path in list_visible_paths(root) if path.lower().endswith((".csv", ".tsv", ".lst"))]
    fix = (
        f"Give the table of labels as the data: {format_list(tables)}."
        if tables
        else "Add those, or give a table of labels."
    )
    return SenetError(
        f"In {root}, {format_list([f.name for f in directories])} look like splits, but have no class "
        f"directories. {fix}"
    )


def _remove_unlabeled_splits(splits: dict[str, ImageDataset]) -> dict[str, ImageDataset]:
    """A split whose images are all in one directory that is no class, as in test/images, has no labels."""
    classes = splits["train"].class_names or () if "train" in splits else None
    for split, samples in list(splits.items()):
        only, *rest = samples.class_names or ()
        if classes is not None and not rest and only not in classes:
            log.info("Excluded the %s part, whose only directory, %r, is no class.", split, only)
            del splits[split]
    return splits


def _report_ignored_files(root: Path, classes: dict[str, list[str]]) -> None:
    """A directory with only files of an unknown format would be a whole class that goes missing."""
    for directory in map(Path, list_visible_paths(root)):
        if not directory.is_dir() or directory.is_symlink():
            continue
        images = set(classes.get(_normalize_name(directory.name), ()))
        suffixes: Counter[str] = Counter()
        for parent, subdirectories, names in os.walk(directory):
            subdirectories[:] = filter(_is_visible, subdirectories)
            ignored = (
                name for name in filter(_is_visible, names) if os.path.join(parent, name) not in images
            )
            suffixes.update(Path(name).suffix.lower() or "no suffix" for name in ignored)
        unknown = format_list(
            [f"{n} ({suffix})" for suffix, n in suffixes.items() if suffix not in _DOCUMENT_SUFFIXES]
        )
        if unknown and not images:
            raise SenetError(
                f"{directory} has only files that aren't images in a known format: {unknown}. Convert "
                f"them, or move the directory."
            )
        if unknown:
            log.warning("Excluded files in %s that aren't images in a known format: %s.", directory, unknown)


def _is_visible(name: str) -> bool:
    return name[0] != "." and name.lower() not in _IGNORED_NAMES


def _read_classes(root: Path) -> ImageDataset:
    classes: dict[str, list[str]] = {}
    links: list[str] = []
    for directory in list_image_directories(root):
        classes.setdefault(_normalize_name(directory.name), []).extend(
            iterate_image_files(directory, root, links)
        )
    _report_ignored_files(root, classes)
    if not classes:
        raise SenetError(
            f"{root} has no class directories. Put each class's images in a directory of its own, "
            "or give a table of labels."
        )
    if links:
        log.info("Excluded links that lead back into the data: %s.", format_list(links))
    if unclassified_files := [path for path in list_visible_paths(root) if _is_image_file(path)]:
        log.info("Excluded images that are in no class directory: %s.", format_list(unclassified_files))
    paths = [path for files in classes.values() for path in files]
    labels = np.repeat(np.arange(len(classes)), [len(files) for files in classes.values()])
    return ImageDataset.create(
        paths, labels, root, class_names=tuple(classes), describe_key=paths.__getitem__
    )
