"""From the cells of the label columns to each row's class names."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress

from senet_gluon.data.class_names import parse_integer
from senet_gluon.data.tables.cells import Row
from senet_gluon.environment import log
from senet_gluon.errors import SenetError, format_list

_BOOLEAN_WORDS = {"true": True, "yes": True, "false": False, "no": False, "": False}
_BOOLEAN_NUMBERS: dict[int | None, bool] = {1: True, 0: False, -1: False}
_MISSING_VALUES = {
    "nan",
    "NaN",
    "#N/A",
    "N/A",
    "n/a",
    "<NA>",
    "NULL",
    "null",
}  # "NA" and "None" can be classes
_MAX_FRACTIONAL_CLASS_COUNT = 20


def parse_boolean(cell: str) -> bool | None:
    return _BOOLEAN_WORDS.get(cell.casefold(), _BOOLEAN_NUMBERS.get(parse_integer(cell)))


def get_positive_columns(row: Row, columns: dict[int, str], origin: str) -> list[str]:
    values = {name: parse_boolean(row.get_cell(column)) for column, name in columns.items()}
    for column, name in columns.items():
        if values[name] is None:
            raise SenetError(
                f"{origin}, line {row.line}: {name} must be 0 or 1, not {row.get_cell(column)!r}."
            )
    return [name for name, value in values.items() if value]


def parse_label_cells(cells: list[str], separator: str | None, origin: str) -> list[list[str]]:
    """Each cell's class names. `separator` is the user's: a character, "none", or None to detect it."""
    distinct = set(cells) - _MISSING_VALUES - {""}
    if all(is_number(cell) for cell in distinct - {"NA", "None"}) and len(distinct) > 2:
        distinct -= {"NA", "None"}  # among numbers, these are R's and Python's missing values
        _reject_continuous_values(distinct, len(cells), origin)
    lists = {cell: names for cell in distinct if (names := _parse_list(cell)) is not None}
    separator = separator or _find_separator(distinct - lists.keys(), origin)
    names_by_cell = {}
    for cell in distinct:
        pieces = (
            [cell] if separator == "none" else lists.get(cell, cell.split(separator) if separator else [cell])
        )
        names_by_cell[cell] = [name for piece in pieces if (name := " ".join(piece.split()))]
    return [names_by_cell.get(cell, []) for cell in cells]


def parse_target_cells(rows: list[Row], columns: dict[int, str], origin: str) -> list[list[str]]:
    """Each row's regression targets, with a decimal point. A row with a missing value has none."""
    missing = _MISSING_VALUES | {"", "NA", "None"}
    table = [[row.get_cell(column) for column in columns] for row in rows]
    for row, cells in zip(rows, table):
        for name, cell in zip(columns.values(), cells):
            if cell not in missing and not is_number(cell):
                raise SenetError(f"{origin}, line {row.line}: {name} must be a number, not {cell!r}.")
    for name, values in zip(columns.values(), zip(*table)):
        with_commas = [cell for cell in values if "," in cell]
        if with_commas and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in with_commas):
            raise SenetError(
                f"Can't tell whether the comma in {with_commas[0]!r}, in {name} of {origin}, marks "
                f"decimals or thousands. Write the numbers without it."
            )
    return [[] if missing & set(cells) else [cell.replace(",", ".") for cell in cells] for cells in table]


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", cell))


def _reject_continuous_values(values: Collection[str], row_count: int, origin: str) -> None:
    has_fractions = any(parse_integer(value) is None for value in values)
    is_mostly_unique = len(values) > row_count / 2
    is_many = len(values) > _MAX_FRACTIONAL_CLASS_COUNT
    if (has_fractions and (is_many or is_mostly_unique)) or (is_many and len(values) > 0.9 * row_count):
        raise SenetError(
            f"The labels of {origin} look like continuous values, not classes: {len(values)} different "
            f"numbers in {row_count} rows. Pass --objective regression (objective=), or choose another "
            f"--label-column."
        )


def _parse_list(cell: str) -> list[str] | None:
    """As JSON, pandas or Label Studio writes it."""
    if not re.fullmatch(r'(?s)\[.*\]|\{"choices".*\}', cell):
        return None
    with suppress(ValueError, SyntaxError):
        value = ast.literal_eval(re.sub(r"(?<=') (?=')", ",", cell))  # NumPy omits the commas
        return [str(item) for item in (value["choices"] if isinstance(value, dict) else value)]
    return cell[1:-1].split(",")


def _find_separator(cells: set[str], origin: str) -> str | None:
    """`|` and `;` separate labels. A comma or a space may too, or be part of a name, so the user decides."""
    for separator in "|;":
        if any(separator in cell for cell in cells):
            return separator
    if all(re.fullmatch(r"\d{1,3}(,\d{3})*|[-+]?\d+(,0+)?", cell) for cell in cells):  # 1,000 or 7,0
        return None
    for separator in ", ":
        pieces = {tuple(name for piece in cell.split(separator) if (name := piece.strip())) for cell in cells}
        combined = {name for names in pieces if len(names) > 1 for name in names}
        counts = Counter(name for names in pieces for name in set(names))
        standalone = {names[0] for names in pieces if len(names) == 1}
        has_recurring_pieces = combined and sum(counts[name] > 1 for name in combined) >= 0.8 * len(combined)
        has_combination = any(
            standalone & set(names) and min(counts[n] for n in names) > 1 for names in pieces if names[1:]
        )
        if has_recurring_pieces or has_combination:
            example = min(cell for cell in cells if separator in cell)
            raise SenetError(
                f"Can't tell whether {example!r} in {origin} is one label or several. Pass "
                f"--label-separator {separator!r} for several, or --label-separator none (label_separator=)."
            )
    return None


def canonicalize_class_names(names: Iterable[str]) -> dict[str, str]:
    """Each name with the most frequent spelling of its class, in the classes' order.

    7 and 7.0 are one class, and so are Cat and cat. A and a are two, and so are Co and CO, unless a longer
    name shows that the table's capitalization varies.
    """
    counts = Counter(names)
    long_names = [name.casefold() for name in counts if len(name) > 2]
    min_length = 2 if len(set(long_names)) < len(long_names) else 3

    def get_key(name: str) -> tuple[int, int, str]:
        number, ignores_case = parse_integer(name), len(name) >= min_length or name.casefold() in ("no", "ok")
        return (1, 0, name.casefold() if ignores_case else name) if number is None else (0, number, "")

    spellings = {get_key(name): name for name, _ in reversed(counts.most_common())}
    if merged := [
        f"{name} as {spellings[get_key(name)]}" for name in counts if spellings[get_key(name)] != name
    ]:
        log.info("Read %s.", format_list(merged))
    for key, name in spellings.items():  # 7.0 is a program's form of 7, but 007 is a chosen name
        if parse_integer(name) is not None and re.search(r"[.,eE]", name):
            spellings[key] = str(parse_integer(name))
    canonical = {name: spellings[get_key(name)] for name in counts}
    return dict(sorted(canonical.items(), key=lambda pair: (get_key(pair[1])[:2], pair[1])))
