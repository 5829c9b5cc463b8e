"""From a table in any form to the samples of each split."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from senet_gluon.data.image_dataset import MAX_CLASSES, ImageDataset
from senet_gluon.data.image_directory import parse_split_name
from senet_gluon.data.tables.cells import convert_frame, create_rows, read_table_file
from senet_gluon.data.tables.columns import Layout, TableOptions, find_layout
from senet_gluon.data.tables.images import ImageFinder, disambiguate_matches
from senet_gluon.data.tables.labels import (
    canonicalize_class_names,
    get_positive_columns,
    parse_label_cells,
    parse_target_cells,
)
from senet_gluon.environment import log
from senet_gluon.errors import SenetError, format_list
from senet_gluon.objective import MULTI_LABEL, SINGLE_LABEL

if TYPE_CHECKING:
    import pandas

type Splits = dict[str, ImageDataset]


class _Record(NamedTuple):
    file: str
    names: list[str]
    split: str
    group: str = ""


class _ParsedTable(NamedTuple):
    records: list[_Record]
    is_multi_label: bool
    class_columns: list[str]  # if each class has a column


def read_tables(paths: Mapping[str, Path], options: TableOptions, is_regression: bool) -> Splits:
    """`paths` has the table of each split. Rows go to that split, unless a column names theirs."""
    tables = []
    for split, path in paths.items():
        table, finder = read_table_file(path), _create_finder(options, path.parent)
        if path.suffix.lower() == ".lst" and table.rows:  # a number, the labels, the path
            if replace(options, images=None) != TableOptions():
                raise SenetError(f"{path} has im2rec's fixed columns, so only images= can be applied.")
            width = len(table.rows[0].cells)
            layout = Layout(
                ["", *map(str, range(width - 2)), ""], table.rows, width - 1, [*range(1, width - 1)]
            )
        else:
            layout = find_layout(table, finder, options, str(path), is_regression)
        tables.append(
            _parse_rows(
                layout, finder, options, str(path), split, parse_split_name(path.stem) or split, is_regression
            )
        )
    return _create_splits(tables, format_list([*paths.values()]), is_regression)


def from_frame(frame: "pandas.DataFrame", options: TableOptions, is_regression: bool) -> Splits:
    finder, origin = _create_finder(options, Path()), "The DataFrame"
    layout = find_layout(convert_frame(frame), finder, options, origin, is_regression)
    return _create_splits(
        [_parse_rows(layout, finder, options, origin, is_regression=is_regression)], origin, is_regression
    )


def from_paths(
    paths: Iterable[object], labels: Iterable[object], options: TableOptions, is_regression: bool
) -> Splits:
    """Each label is a name, a number, a list of names, or a row of 0s and 1s."""
    files, labels, origin = [str(path) for path in paths], list(labels), "The data"
    if len(files) != len(labels):
        raise SenetError(f"{origin} has {len(files)} images and {len(labels)} labels.")
    if replace(options, images=None, label_separator=None) != TableOptions():
        raise SenetError("(paths, labels) has no columns to choose from. Pass a DataFrame.")
    finder = _create_finder(options, Path()) if options.images else None
    shapes = {np.shape(label) for label in labels}  # type: ignore[call-overload]
    layout = Layout(["", ""], create_rows(zip(files, labels), 1), 0, [1])
    if len(shapes) == 1 and (numbers := np.array(labels)).dtype.kind in "iufb":
        files = _find_files(layout, finder, ["train"] * len(files), [[]] * len(files), origin)
        return {
            "train": replace(
                ImageDataset.create(
                    files, numbers, origin, describe_key=files.__getitem__, is_regression=is_regression
                ),
                is_from_table=True,
            )
        }
    return _create_splits(
        [_parse_rows(layout, finder, options, origin, is_regression=is_regression)], origin, is_regression
    )


def _create_finder(options: TableOptions, default: Path) -> ImageFinder:
    root = default if options.images is None else Path(options.images).expanduser()
    if not root.is_dir():
        raise SenetError(f"{root} is not a directory of images.")
    return ImageFinder(root)


def _parse_rows(
    layout: Layout,
    finder: ImageFinder | None,
    options: TableOptions,
    origin: str,
    default_split: str = "train",
    directory_split: str = "train",
    is_regression: bool = False,
) -> _ParsedTable:
    """Without a split column, files are preferred that lie in a directory of `directory_split`."""
    columns = (
        {column: layout.names[column] for column in layout.labels}
        if len(layout.labels) > 1 or is_regression
        else {}
    )
    if is_regression:
        if options.label_separator:
            raise SenetError("label_separator can't be applied to a regression. Give each target a column.")
        names = parse_target_cells(layout.rows, columns, origin)
    elif columns:
        names = [get_positive_columns(row, columns, origin) for row in layout.rows]
    else:
        names = parse_label_cells(
            [row.get_cell(layout.labels[0]) for row in layout.rows], options.label_separator, origin
        )
    splits = [layout.parse_split(row, origin) for row in layout.rows]
    has_several = not is_regression and (
        any(len(each) > 1 for each in names) or bool(columns and not all(names))
    )
    # In a multi-label split, a row without labels is a negative example. Otherwise its label is missing.
    labeled_splits = {split for split, each in zip(splits, names) if each and has_several}
    is_kept = [bool(each) or split in labeled_splits for each, split in zip(names, splits)]
    if not any(is_kept):
        raise SenetError(f"{origin} has no labeled rows.")
    if lines := [row.line for row, kept in zip(layout.rows, is_kept) if not kept]:
        log.warning(
            "Excluded %d rows of %s that have no label, at lines %s.", len(lines), origin, format_list(lines)
        )
    indices = np.flatnonzero(is_kept).tolist()
    layout, names = replace(layout, rows=[layout.rows[i] for i in indices]), [names[i] for i in indices]
    files = _find_files(layout, finder, [splits[i] or directory_split for i in indices], names, origin)
    groups = ["" if layout.group is None else row.get_cell(layout.group) for row in layout.rows]
    if layout.group is not None and "" in groups:
        raise SenetError(
            f"{origin}, line {layout.rows[groups.index('')].line}: {layout.names[layout.group]} is empty."
        )
    records = [*map(_Record, files, names, (splits[i] or default_split for i in indices), groups)]
    return _ParsedTable(
        records, has_several or options.label_separator not in (None, "none"), [*columns.values()]
    )


def _find_files(
    layout: Layout, finder: ImageFinder | None, splits: list[str], names: Sequence[list[str]], origin: str
) -> list[str]:
    """A missing image keeps a path, so that it is listed, or skipped, with the unreadable ones."""
    cells = [row.get_cell(layout.image) for row in layout.rows]
    if finder is None:
        return cells
    matches = disambiguate_matches([finder.find(cell) for cell in cells], splits, [*map("".join, names)])
    for row, cell, files in zip(layout.rows, cells, matches):
        if len(files) > 1:
            raise SenetError(
                f"{origin}, line {row.line}: {cell!r} could be {format_list(files, 3)}. "
                "Give the images' directory with --images (images=), or write more of the path."
            )
    return [
        files[0] if files else os.path.join(finder.root, f"{cell} (line {row.line})")
        for row, cell, files in zip(layout.rows, cells, matches)
    ]


def _create_regression_splits(records: list[_Record], target_names: list[str], origin: str) -> Splits:
    splits = {}
    for split in dict.fromkeys(record.split for record in records):
        paths, values, _, groups = map(list, zip(*(record for record in records if record.split == split)))
        samples = ImageDataset.create(
            paths,
            values,
            origin,
            class_names=tuple(target_names),
            describe_key=paths.__getitem__,
            is_regression=True,
        )
        splits[split] = replace(samples, is_from_table=True, groups=np.array(groups) if groups[0] else None)
    return splits


def _create_splits(tables: list[_ParsedTable], origin: str, is_regression: bool) -> Splits:
    """Rows that name the same image are merged."""
    records = [record for table in tables for record in table.records]
    if is_regression:
        if any(table.class_columns != tables[0].class_columns for table in tables):
            raise SenetError(f"{origin} must have the same target columns, in the same order.")
        return _create_regression_splits(records, [name or "0" for name in tables[0].class_columns], origin)
    spellings = {name: name for table in tables for name in table.class_columns}
    spellings = spellings or canonicalize_class_names(name for record in records for name in record.names)
    indices = {name: index for index, name in enumerate(dict.fromkeys(spellings.values()))}
    if len(indices) > MAX_CLASSES:
        raise SenetError(f"{origin} has {len(indices):,} classes, over the limit of {MAX_CLASSES:,}.")
    objective = MULTI_LABEL if any(table.is_multi_label for table in tables) else SINGLE_LABEL
    merged: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for file, names, split, _ in records:
        merged[split][file].update(indices[spellings[name]] for name in names)
    if repeated_count := len(records) - sum(map(len, merged.values())):
        log.info("Merged %d rows of %s that name an earlier row's image.", repeated_count, origin)
    groups, result = {record.file: record.group for record in records if record.group}, {}
    for split, images in merged.items():
        paths = list(images)
        if objective is SINGLE_LABEL and (conflicting := [path for path in paths if len(images[path]) > 1]):
            raise SenetError(
                f"{origin} gives different labels to {format_list(conflicting)}. Remove the wrong rows or, "
                f"if an "
                "image can have several labels, pass --label-separator ';' (label_separator=)."
            )
        pairs = np.array([(index, label) for index, path in enumerate(paths) for label in images[path]], int)
        labels = objective.create_labels(pairs[:, 0], pairs[:, 1], len(paths), len(indices))
        samples = ImageDataset(
            paths, np.arange(len(paths)), labels, tuple(indices), paths.__getitem__, is_from_table=True
        )
        result[split] = (
            replace(samples, groups=np.array([groups[path] for path in paths])) if groups else samples
        )
    return result
