"""Descriptions of a run's inputs that are equal in every process, so that a resume can detect a change."""

import dis
import hashlib
import re
from functools import partial
from types import FunctionType

import numpy as np

from senet_gluon.data.splits import DatasetSplits
from senet_gluon.runtime import NDArray, gluon

_PRIMITIVES = bool | int | float | str | None


def compute_digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def hash_array(values: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()[:16]


def compute_content_digest(splits: DatasetSplits) -> str:
    """For Datasets and DataLoaders, which have no stored bytes, and for a table's groups."""
    data_splits = splits.source_splits.values()
    groups = [split.groups.tolist() for split in data_splits if split.groups is not None]
    return compute_digest(
        *groups,
        [
            (split.count_per_class().tolist(), split.has_content_ids and hash_array(np.sort(split.ids)))
            for split in data_splits
            if not split.threadsafe and split.ids is not None
        ],
    )


def describe_object(value: object, depth: int = 4) -> object:
    """The settings of a loss or an optimizer, in JSON's types."""
    if isinstance(value, _PRIMITIVES):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray | NDArray):
        return hash_array(value.asnumpy() if isinstance(value, NDArray) else value)
    if depth and isinstance(value, list | tuple):
        return [describe_object(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {str(key): describe_object(item, depth - 1) for key, item in value.items()}
    if isinstance(value, partial):
        return describe_object([value.func, value.args, value.keywords], depth)
    if isinstance(value, FunctionType):
        # Not the bytecode, which differs between Python versions.
        operators = [step.argrepr for step in dis.get_instructions(value) if step.opname == "BINARY_OP"]
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        constants = [*value.__code__.co_consts, *(value.__defaults__ or ()), *captured]
        numbers = [
            describe_object(item)
            for item in constants
            if isinstance(item, int | float | np.ndarray | NDArray)
        ]
        return f"{value.__name__} {compute_digest(value.__code__.co_names, operators, numbers)}"
    inherited = vars(gluon.HybridBlock()) if isinstance(value, gluon.Block) else {}
    attributes = {key: item for key, item in getattr(value, "__dict__", {}).items() if key not in inherited}
    return {type(value).__name__: describe_object(attributes if depth else {}, max(depth, 1))}


def describe_transform(transform: object) -> object:
    """Not by its attributes if it is an object, since those hold its random state."""
    if transform is None:
        return ""
    if isinstance(transform, FunctionType | partial):
        return describe_object(transform)
    return compute_digest(re.sub(r" at 0x\w+", "", repr(transform)))
