"""CSV output with formula escaping."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file).writerows([_escape_formula(cell) for cell in row] for row in rows)


def append_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """With a byte order mark, so that Excel reads UTF-8."""
    with open(path, "a", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        write_rows(file, rows)


def _escape_formula(cell: object) -> object:
    """A leading apostrophe marks text that would otherwise be a formula. A negative number is none."""
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"-[\d.]+", cell):
        return f"'{cell}"
    return cell
