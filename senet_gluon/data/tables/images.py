"""Finding the file that a cell names, which may lack its directory, its suffix or its leading zeros."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from senet_gluon.data.class_names import parse_integer
from senet_gluon.data.image_directory import IMAGE_SUFFIXES, iterate_image_files, parse_split_name
from senet_gluon.data.tables.cells import normalize_cell


class ImageFinder:
    def __init__(self, root: Path) -> None:
        self.root = os.fspath(root)

    def find(self, cell: str) -> list[str]:
        """Every file that matches the longest possible end of the cell's path."""
        cell = cell.replace("\\", "/")
        if found := self.find_as_path(cell):
            return found
        files, directories = self._index
        if cell.startswith("/data/"):  # Label Studio's URL, with a prefix on each uploaded file
            cell = re.sub(r"(/upload/\d+/)[0-9a-f]{8}-", r"\1", unquote(cell).replace("?d=", ""))
        for suffix in _list_path_suffixes(cell) if _has_image_suffix(cell) else [cell]:
            for key in _list_lookup_keys(suffix):
                if key in files:
                    return files[key]
            if (
                suffix.rpartition("/")[0].casefold() in directories
            ):  # the directory is here, and the file isn't
                break
        return []

    def find_as_path(self, cell: str) -> list[str]:
        """Without scanning the directory, which may hold far more than the images."""
        if _has_image_suffix(cell) and os.path.isfile(
            path := os.path.join(self.root, os.path.expanduser(cell))
        ):
            return [path]
        if _has_image_suffix(cell) and "/" in cell and os.path.isfile(cell):  # from the working directory
            return [cell]
        return []

    @cached_property
    def _index(self) -> tuple[dict[str, list[str]], set[str]]:
        """The files by lookup key, and the directories. Built only if some cell isn't a valid path."""
        files, directories = defaultdict(list), set()
        for path in iterate_image_files(self.root, by_suffix=True):
            for suffix in _list_path_suffixes(path[len(self.root) :].replace(os.sep, "/")):
                directories.add(suffix.rpartition("/")[0].casefold())
                for key in {*_list_lookup_keys(suffix), *_list_lookup_keys(os.path.splitext(suffix)[0])}:
                    files[key].append(path)
        return files, directories - {""}


def disambiguate_matches(
    matches: list[list[str]], splits: Sequence[str], labels: Sequence[str]
) -> list[list[str]]:
    """Where directories reuse file names, select by split, by label or by the best-covered directory.

    One rule applies to all rows, so that a missing file isn't replaced by a namesake in another directory.
    """
    ambiguous_rows = [row for row, files in enumerate(matches) if len(files) > 1]
    distinct = {id(files): files for files in matches}
    coverage = Counter(os.path.dirname(file) for files in distinct.values() for file in files).most_common(2)
    best_directory = coverage[0][0] if len(coverage) == 2 and coverage[0][1] > coverage[1][1] else None
    rules: list[tuple[Callable[[str], Hashable], Sequence[Hashable]]] = [
        (lambda file: (_get_split(file), _get_parent_name(file)), list(zip(splits, labels))),
        (_get_parent_name, labels),
        (_get_split, splits),
        (os.path.dirname, [best_directory] * len(matches)),
    ]
    contested = {os.path.dirname(file) for files in distinct.values() if len(files) > 1 for file in files}
    for get_key, row_keys in rules if ambiguous_rows else ():
        grouped = defaultdict(list)
        for identity, files in distinct.items():
            for file in files:
                grouped[identity, get_key(file)].append(file)
        selected = [grouped[id(files), key] for files, key in zip(matches, row_keys)]
        if sum(len(selected[row]) == 1 for row in ambiguous_rows) > len(ambiguous_rows) / 2:
            return [
                files if len(files) == 1 and os.path.dirname(files[0]) not in contested else chosen
                for files, chosen in zip(matches, selected)
            ]
    return matches


def _get_parent_name(file: str) -> str:
    return os.path.basename(os.path.dirname(file))


def _get_split(file: str) -> str | None:
    return next(filter(None, map(parse_split_name, reversed(file.split(os.sep)[-3:-1]))), None)


def _has_image_suffix(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _list_path_suffixes(path: str) -> list[str]:
    """a/b/c.png, b/c.png, c.png."""
    pieces = [piece for piece in path.split("/") if piece]
    return ["/".join(pieces[start:]) for start in range(len(pieces))]


def _list_lookup_keys(name: str) -> list[str]:
    """Exact, case-insensitive and numeric. The prefixes keep the three kinds apart."""
    name, number = normalize_cell(name), parse_integer(name)
    return [f"={name}", f"~{name.casefold()}", *([] if number is None else [f"#{number}"])]
