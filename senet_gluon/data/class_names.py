"""Matching one list of classes to another: by name, by a number's value, by WordNet id, or by position."""

import re
from collections.abc import Sequence

import numpy as np

from senet_gluon.errors import SenetError, format_list
from senet_gluon.imagenet import get_imagenet_classes


def parse_integer(text: str) -> int | None:
    """Of 7, 007, a spreadsheet's 7.0 or NumPy's 7.000e+00. Not of 1,000 or 1.000, which may be a thousand."""
    if match := re.fullmatch(r"([-+]?\d{1,30})(?:[.,](?!000$)0+)?", text):
        return int(match[1])
    if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]\d{1,2}", text) and float(text).is_integer():
        return int(float(text))
    return None


def match_class_indices(
    names: Sequence[str] | None, labels: np.ndarray, classes: Sequence[str], owner: str
) -> np.ndarray:
    """The index in `classes` of each label. `labels` index `names`, or are class numbers if that is None."""
    used, inverse = np.unique(labels, return_inverse=True)
    by_value = {value: index for index, value in enumerate(map(parse_integer, classes)) if value is not None}
    if names is None:
        positions = [by_value.get(number) for number in used.tolist()]
        if None in positions or len(by_value) < len(classes):
            positions = [number if number < len(classes) else None for number in used.tolist()]
    else:
        by_name = {name: index for index, name in enumerate(classes)}
        # A number is a position only among classes that aren't numbers themselves.
        by_value = by_value or {index: index for index in range(len(classes))}
        positions = [_find_index(names[number], by_name, by_value) for number in used]
    if unknown := [number for number, position in zip(used, positions) if position is None]:
        missing = [names[number] if names else f"label {number}" for number in unknown]
        raise SenetError(
            f"{owner} doesn't have these classes: {format_list(missing)}. It has: {format_list(classes)}."
        )
    return np.array(positions, np.int64)[inverse]


def _find_index(name: str, by_name: dict[str, int], by_value: dict[int, int]) -> int | None:
    if name in by_name:
        return by_name[name]
    if (value := parse_integer(name)) is not None:
        return by_value.get(value)
    if re.match(r"n\d{8}(?!\d)", name):
        return by_name.get(get_imagenet_classes().get(name[:9], name))
    return None
