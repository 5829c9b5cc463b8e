"""Dataclasses from fields that are only known at run time: a file's, or the user's keywords."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def from_fields[T](kind: Callable[..., T], values: Mapping[str, object]) -> T:
    return kind(**values)


def from_known_fields[T: "DataclassInstance"](kind: type[T], values: Mapping[str, object]) -> T:
    return from_fields(kind, {f.name: values[f.name] for f in fields(kind) if f.name in values})


def replace_fields[T](record: T, changes: Mapping[str, object]) -> T:
    return from_fields(type(record), vars(record) | dict(changes))
