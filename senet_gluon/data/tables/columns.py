"""Which row is the header, and which columns hold the images, the labels, the splits and the groups."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from senet_gluon.data.image_directory import IMAGE_SUFFIXES, parse_split_name
from senet_gluon.data.tables.cells import Row, Table
from senet_gluon.data.tables.images import ImageFinder
from senet_gluon.data.tables.labels import is_number, parse_boolean
from senet_gluon.errors import SenetError, format_list
from senet_gluon.storage import PathLike

_IMAGE_NAME = re.compile(r"image|img|file|path|photo|picture|\bid\b")
_LABEL_NAME = re.compile(r"(label|class|classe|category|categorie|target|choice)s?")
_SPLIT_NAME = re.compile(r"(data ?(set)? ?)?(split|partition|subset)")
_SPLIT_FLAG_NAME = re.compile(r"(is ?)(train|training|val|valid|validation|test|holdout|eval)")
_HELD_OUT_NAMES = ("eval", "evaluation", "holdout", "hold out", "held out")
_SAMPLE_ROW_COUNT = 200


@dataclass(frozen=True)
class TableOptions:
    """For a table that is ambiguous without them. A column is given by its name, or its number from 1."""

    images: PathLike | None = None  # the directory of the images; by default, the table's own
    image_column: str | None = None
    label_column: str | Sequence[str] | None = None
    part_column: str | None = None  # "none" for no split column
    label_separator: str | None = None  # between several labels in a cell; "none" for no splitting
    group_column: str | None = None  # rows with the same value stay in one split


@dataclass(frozen=True)
class Layout:
    names: list[str]
    rows: list[Row]  # those below the header
    image: int
    labels: list[int]
    split: int | None = None
    group: int | None = None

    def parse_split(self, row: Row, origin: str) -> str | None:
        if self.split is None:
            return None
        cell, flag = (
            row.get_cell(self.split),
            _SPLIT_FLAG_NAME.fullmatch(_normalize_name(self.names[self.split])),
        )
        if flag and (is_set := parse_boolean(cell)) is not None:
            named = _parse_split_value(flag[2])
            return named if is_set else "val" if named == "train" else "train"
        if split := _parse_split_value(cell or "train"):
            return split
        raise SenetError(
            f"{origin}, line {row.line}: {self.names[self.split]} must be train, val or test, not {cell!r}. "
            "Correct the row or, if the column holds no splits, pass --part-column none (part_column=)."
        )


def _parse_split_value(cell: str) -> str | None:
    return "val" if _normalize_name(cell) in _HELD_OUT_NAMES else parse_split_name(cell)


def find_layout(
    table: Table, finder: ImageFinder, options: TableOptions, origin: str, is_regression: bool
) -> Layout:
    rows = table.rows
    width = max((len(row.cells) for row in rows), default=0)
    if width < 2:
        raise SenetError(f"{origin} needs a column of images and a column of labels.")
    for find in (finder.find_as_path, finder.find):
        found = [[find(row.get_cell(column)) for row in rows[:_SAMPLE_ROW_COUNT]] for column in range(width)]
        counts = [len({files[0] for files in column if files}) for column in found]
        if max(counts) > len(found[0]) / 2:
            break
    if not any(counts):
        raise SenetError(
            f"No column of {origin} names an image in or below {finder.root}. "
            "Give the images' directory with --images (images=)."
        )
    likeliest = counts.index(max(counts))
    first_found = next(index for index, files in enumerate(found[likeliest]) if files)
    header = 0 if table.has_header else _find_header(rows[:first_found], likeliest)
    names = [rows[header].get_cell(column) if header is not None else "" for column in range(width)]
    body = (
        [row for row in rows[header + 1 :] if row.cells != rows[header].cells] if header is not None else rows
    )
    columns = _Columns(names, body, origin)

    image = (
        columns.find_named(options.image_column)
        if options.image_column
        else columns.find_image(counts, found)
    )
    label_names = (
        [options.label_column] if isinstance(options.label_column, str) else options.label_column or []
    )
    labels = [columns.find_named(name) for name in label_names]
    group = columns.find_named(options.group_column) if options.group_column else None
    others = [column for column in columns.filled if column not in (image, group, *labels)]
    split = None
    if options.part_column != "none":
        split = (
            columns.find_named(options.part_column)
            if options.part_column
            else columns.find_split(others, bool(labels))
        )
    find_labels = columns.find_target if is_regression else columns.find_labels
    labels = labels or find_labels([column for column in others if column != split])
    return Layout([columns.get_title(column) for column in range(width)], body, image, labels, split, group)


def _find_header(leading: list[Row], image: int) -> int | None:
    """Among the rows above the first image: not a title, and not a row whose image is missing."""
    candidates = [
        index
        for index, row in enumerate(leading)
        if sum(map(bool, row.cells)) > 1
        and not row.get_cell(image).lower().endswith(IMAGE_SUFFIXES)
        and not re.search(r"\d", row.get_cell(image))
    ]
    named = [
        index for index in candidates if _IMAGE_NAME.search(_normalize_name(leading[index].get_cell(image)))
    ]
    return next(reversed(named or candidates), None)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


class _Columns:
    def __init__(self, names: list[str], rows: list[Row], origin: str) -> None:
        self._names, self._origin, self._row_count = names, origin, len(rows)
        self._values = [{row.get_cell(column) for row in rows} - {""} for column in range(len(names))]
        self.filled = [column for column, values in enumerate(self._values) if values]
        if any(names):  # pandas writes its index with no name, and reads that back as "Unnamed: 0"
            self.filled = [c for c in self.filled if c or not re.fullmatch(r"(Unnamed: 0)?", names[c])]

    def get_title(self, column: int) -> str:
        return self._names[column] or str(column + 1)

    def _has_name(self, column: int, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.fullmatch(_normalize_name(self._names[column])))

    def find_named(self, name: str) -> int:
        titles = [_normalize_name(self.get_title(column)) for column in range(len(self._names))]
        if _normalize_name(name) in titles:
            return titles.index(_normalize_name(name))
        if name.isdecimal() and 1 <= int(name) <= len(titles):
            return int(name) - 1
        raise SenetError(
            f"{self._origin} has no column {name!r}. It has: {self._format_titles(self.filled)}."
        )

    def find_image(self, counts: list[int], found: list[list[list[str]]]) -> int:
        max_count = max((counts[column] for column in self.filled), default=0)
        candidates = [column for column in self.filled if counts[column] > 0.8 * max_count]
        suffixed = [c for c in candidates if min(self._values[c]).lower().endswith(IMAGE_SUFFIXES)]
        candidates = suffixed or candidates
        if candidates and all(found[column] == found[candidates[0]] for column in candidates):
            return candidates[0]
        named = [column for column in candidates if _IMAGE_NAME.search(_normalize_name(self._names[column]))]
        return self._require_one(named, candidates, "images", "--image-column (image_column=)")

    def find_split(self, columns: list[int], has_labels: bool) -> int | None:
        """By its name, or by its values. In a label column, `train` and `test` are the names of classes."""
        candidates = [
            c for c in columns if self._has_name(c, _SPLIT_NAME) or self._has_name(c, _SPLIT_FLAG_NAME)
        ]
        may_be_labels = len(columns) < 2 and not has_labels
        if may_be_labels:  # `is_valid` may be the very thing to predict
            return next((c for c in candidates if self._has_name(c, _SPLIT_NAME)), None)
        for column in () if candidates else columns:
            splits = [_parse_split_value(value) for value in self._values[column]]
            is_mostly_splits = all(splits) or (len(splits) <= 8 and len(set(splits) - {None}) > 1)
            if is_mostly_splits and not self._has_name(column, _LABEL_NAME):
                candidates.append(column)
        return (
            self._require_one(candidates, candidates, "splits", "--part-column (part_column=)")
            if candidates
            else None
        )

    def find_labels(self, columns: list[int]) -> list[int]:
        named = [column for column in columns if self._has_name(column, _LABEL_NAME)]
        if len(named) == 1:
            return named
        # A column with a new value in every row is an id.
        repeating = [column for column in columns if len(self._values[column]) < self._row_count] or columns
        invalid_counts = {
            c: sum(parse_boolean(value) is None for value in self._values[c]) for c in repeating
        }
        # One invalid value in one of several such columns is reported with its line later.
        is_binary = all(len(self._values[column]) > 2 * count for column, count in invalid_counts.items())
        if repeating and is_binary and sum(invalid_counts.values()) <= 1:
            return repeating
        varying = [column for column in repeating if len(self._values[column]) > 1] or repeating
        return [self._require_one(varying, columns, "labels", "--label-column (label_column=)")]

    def find_target(self, columns: list[int]) -> list[int]:
        named = [column for column in columns if self._has_name(column, _LABEL_NAME)]
        numeric = [column for column in columns if any(map(is_number, self._values[column]))]
        return [self._require_one(named or numeric, columns, "labels", "--label-column (label_column=)")]

    def _require_one(self, likely: list[int], possible: list[int], content: str, option: str) -> int:
        if len(likely) == 1:
            return likely[0]
        if not possible:
            raise SenetError(f"{self._origin} has no column of {content}.")
        raise SenetError(
            f"Can't tell which column of {self._origin} holds the {content}: "
            f"{self._format_titles(possible)}. "
            f"Name it with {option}."
        )

    def _format_titles(self, columns: list[int]) -> str:
        return format_list([self.get_title(column) for column in columns], 20)
