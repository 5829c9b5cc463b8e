"""Optional dependencies."""

import importlib.metadata
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from senet_gluon.errors import SenetError, get_error_summary


def get_installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        raise SenetError(
            f"This needs {module}, which can't be imported: {get_error_summary(error)}. "
            f"Install the `{extra}` extra: in a clone of senet_gluon, pip install '.[{extra}]'"
        ) from error


@contextmanager
def block_imports(*modules: str) -> Iterator[None]:
    """Make modules look uninstalled."""
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(dict.fromkeys(modules))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)
