"""The options of `train` as a TOML file."""

import difflib
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Literal, cast, get_args, get_origin

import tomli_w

from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.data.tables import TableOptions
from senet_gluon.dataclass_fields import from_fields
from senet_gluon.errors import SenetError, format_list
from senet_gluon.models.factory import GateOptions
from senet_gluon.storage import PathLike, write_atomically
from senet_gluon.training.options import TrainingOptions, TrainOptions

_ALIASES = {"device": "ctx", "add_se": "with_se"}  # the command line's names
_SECTIONS = {"table": TableOptions, "gates": GateOptions, "preprocessing": Preprocessing}
_ANNOTATIONS = TrainOptions.__annotations__ | {"data": str, "val": str, "ctx": str}
_PATH_OPTIONS = ("data", "val", "weights")
_UNWRITTEN_OPTIONS = ("out", "resume", "config", "holds_out_arrays", "trains_in_place")


def read_config(path: PathLike) -> TrainingOptions:
    try:
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SenetError(f"Can't read the config file {path}: {error}.") from error
    options = {_ALIASES.get(name := key.replace("-", "_"), name): value for key, value in document.items()}
    if table := {f.name: options.pop(f.name) for f in fields(TableOptions) if f.name in options}:
        options["table"] = table | options.get("table", {})
    for name, value in options.items():
        if name not in _ANNOTATIONS or name == "config":
            hint = "".join(
                f" Did you mean {close}?" for close in difflib.get_close_matches(name, _ANNOTATIONS, 1)
            )
            raise SenetError(f"{path} has the unknown option {name!r}.{hint}")
        try:
            if name in _SECTIONS:
                options[name] = from_fields(_SECTIONS[name], value)
            elif not has_valid_type(name, value):
                raise TypeError(f"got {value!r}")
        except TypeError as error:
            raise SenetError(f"{name} has the wrong type in {path}: {error}.") from error
    return cast(TrainingOptions, options)


def has_valid_type(name: str, value: object) -> bool:
    return type(value) in set(_iterate_toml_types(_ANNOTATIONS[name]))


def _iterate_toml_types(annotation: object) -> Iterator[object]:
    annotation = getattr(annotation, "__value__", annotation)  # of a type alias
    origin = get_origin(annotation)
    if origin is Literal:
        yield from map(type, get_args(annotation))
    elif origin in (Sequence, tuple, Mapping):
        yield dict if origin is Mapping else list
    elif origin:
        for member in get_args(annotation):
            yield from _iterate_toml_types(member)
    else:
        yield from (float, int) if annotation is float else (annotation,)


def write_config(path: Path, options: TrainingOptions) -> None:
    """The options that were given. The defaults follow from them and from the data."""
    document, omitted = {}, []
    for name, value in options.items():
        if name in _UNWRITTEN_OPTIONS or (name == "pretrained" and options["trains_in_place"]):
            continue
        if isinstance(value, TableOptions | GateOptions | Preprocessing):
            value = {
                key: os.fspath(item) if isinstance(item, Path) else item
                for key, item in asdict(value).items()
                if item is not None
            }
        elif isinstance(value, str | os.PathLike):
            value = (
                os.path.abspath(value)
                if name in _PATH_OPTIONS and os.path.exists(value)
                else os.fspath(value)
            )
        try:
            if name in _PATH_OPTIONS and not isinstance(value, str):
                raise TypeError(name)
            tomli_w.dumps({name: value}).encode()
            document["pretrained" if name == "downloads_weights" else name] = value
        except (TypeError, UnicodeError):
            omitted.append(name)
    header = f"# To repeat this run: senet-gluon train --config {path.name}\n"
    if omitted:
        header += f"# These were Python objects, so pass them to train again: {format_list(omitted, 20)}.\n"
    write_atomically(path, (header + tomli_w.dumps(document)).encode())
