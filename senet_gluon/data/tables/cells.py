"""A table file as rows of text, however a spreadsheet or a labeling tool saved it."""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import charset_normalizer
import numpy as np

from senet_gluon.data.image_directory import IMAGE_SUFFIXES
from senet_gluon.errors import SenetError, format_list, get_error_summary

if TYPE_CHECKING:
    import pandas

MAX_BYTES = 1 << 30
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".xlsx", ".parquet", ".jsonl", ".json")
_DELIMITERS = ",\t;|"
_SAMPLE_ROW_COUNT = 200
_PATH_AND_LABEL = re.compile(rf"(?i)\s*(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})) +([^ ,;|].*)")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    rows: list[Row]  # without the empty ones
    has_header: bool  # known from the format. Otherwise the header has to be found.


def normalize_cell(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip(" \t\r\n\0\ufeff\u200b")


def create_rows(records: Iterable[Iterable[object]], first_line: int) -> list[Row]:
    """Every cell becomes text, so `0007` and `NA` are preserved. A list becomes a JSON list."""

    def format_cell(value: object) -> str:
        if isinstance(value, dict) and "choices" in value:  # Label Studio's form of several labels
            value = value["choices"]
        if isinstance(value, list | tuple | set | np.ndarray):
            return json.dumps([str(item) for item in value], ensure_ascii=False)
        return "" if value is None or value != value else normalize_cell(str(value))

    rows = (Row(line, [*map(format_cell, values)]) for line, values in enumerate(records, first_line))
    return [row for row in rows if any(row.cells)]


def convert_frame(frame: "pandas.DataFrame") -> Table:
    if any(frame.index.names) or frame.index.dtype.kind == "O":
        frame = frame.reset_index()
    records = frame.astype(object).where(frame.notna(), "").itertuples(index=False, name=None)
    return Table(create_rows([frame.columns, *records], first_line=0), has_header=True)


def read_table_file(path: Path) -> Table:
    suffix = path.suffix.lower()
    if path.stat().st_size > MAX_BYTES:
        raise SenetError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a table.")
    try:
        if suffix in (".parquet", ".xlsx"):
            import pandas  # slow to import

            if suffix == ".parquet":
                return convert_frame(pandas.read_parquet(path))
            return _select_sheet(
                path, pandas.read_excel(path, None, header=None, dtype=object, keep_default_na=False)
            )
        decoded = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
        if decoded is None:
            raise SenetError(f"{path} isn't in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
        return (
            _parse_json(str(decoded), suffix)
            if "json" in suffix
            else Table(_parse_text(str(decoded), path), False)
        )
    except SenetError:
        raise
    except csv.Error as error:
        raise SenetError(f"{path} can't be read as a table: {error}. Look for an unclosed quote.") from error
    except (ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise SenetError(f"{path} can't be read as a table of labels: {get_error_summary(error)}.") from error


def _select_sheet(path: Path, sheets: "dict[str, pandas.DataFrame]") -> Table:
    tables = {name: create_rows(frame.values, 1) for name, frame in sheets.items() if min(frame.shape) > 1}
    if len(tables) != 1:
        raise SenetError(
            f"{path} must have one sheet with a table. It has: {format_list([*tables]) or 'none'}."
        )
    return Table(next(iter(tables.values())), has_header=False)


def _parse_json(text: str, suffix: str) -> Table:
    """One object for each row. A task of Label Studio's full export is reduced to its data and choices."""
    records = (
        json.loads(text)
        if suffix == ".json"
        else [json.loads(line) for line in text.split("\n") if line.strip()]
    )
    for index, record in enumerate(records):
        if "annotations" in record and "data" in record:
            results = [
                result
                for each in record["annotations"]
                if not each.get("was_cancelled")
                for result in each["result"]
            ]
            answers = {
                tuple(sorted(result["value"]["choices"]))
                for result in results
                if "choices" in result["value"]
            }
            if len(answers) > 1:
                raise ValueError(
                    f"task {index + 1} has {len(answers)} different sets of choices, and needs one"
                )
            choices = next(iter(answers), ("",))
            records[index] = record["data"] | {"label": choices[0] if len(choices) == 1 else choices}
    names = list(dict.fromkeys(name for record in records for name in record))
    return Table(create_rows([names, *([record.get(name) for name in names] for record in records)], 0), True)


def _parse_text(text: str, path: Path) -> list[Row]:
    lines = re.split(r"\r\n|\r|\n", text)
    if path.suffix.lower() == ".lst":  # im2rec writes tabs, and quotes nothing
        return create_rows((line.split("\t") for line in lines), 1)
    scores = {candidate: _count_regular_rows(text[:100_000], candidate) for candidate in _DELIMITERS}
    delimiter = (
        "\t"
        if path.suffix.lower() in (".tsv", ".tab") and scores["\t"]
        else max(scores, key=scores.__getitem__)
    )
    list_score = sum(bool(_PATH_AND_LABEL.fullmatch(line)) for line in lines[:_SAMPLE_ROW_COUNT])
    if list_score >= scores[delimiter] or (
        path.suffix.lower() == ".txt" and 2 * scores[delimiter] < len(lines[:_SAMPLE_ROW_COUNT]) - 1
    ):
        return create_rows(map(_split_list_line, lines), 1)
    rows, line, reader = (
        [],
        1,
        csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True),
    )
    for cells in reader:
        for cell in cells if reader.line_num > line else ():
            if any(
                delimiter in swallowed and swallowed.count(delimiter) >= len(cells) - 1
                for swallowed in cell.splitlines()[1:]
            ):
                raise SenetError(
                    f"{path}, line {line}: a quote isn't closed, so it takes in later rows. Close or "
                    f"remove it."
                )
        rows += create_rows([cells], line)
        line = reader.line_num + 1
    return rows


def _split_list_line(line: str) -> list[str]:
    """`path label`, where either may contain spaces, or `path 0 1 0`."""
    if match := _PATH_AND_LABEL.fullmatch(line):
        return [match[1], *(match[2].split() if re.fullmatch(r"[-\d.\s]+", match[2]) else [match[2]])]
    return [] if line.startswith("#") else line.split()


def _count_regular_rows(text: str, delimiter: str) -> int:
    """How many of the first rows this delimiter splits into the same number of cells."""
    rows = islice(
        csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True),
        _SAMPLE_ROW_COUNT,
    )
    return max(Counter(len(cells) for cells in rows if len(cells) > 1).values(), default=0)
