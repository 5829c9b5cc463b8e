"""Atomic creation of files and directories."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from senet_gluon.errors import SenetError

type PathLike = str | os.PathLike[str]


def _sync_directory(path: Path) -> None:
    """A rename is durable only once its directory has been flushed."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    """A crash or a full disk leaves whatever was at `path` before."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_directory(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a directory to fill, which becomes `path` only if the block succeeds."""
    target = Path(path).resolve()
    # A killed process leaves its .partial- directory behind, which doesn't count.
    if target.exists() and (not target.is_dir() or set(target.iterdir()) - set(target.glob(".partial-*"))):
        raise SenetError(f"{path} already exists and isn't empty. Choose another directory.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # An existing directory may be a mount point, which can be filled but not replaced.
    fill = target.exists()
    temporary_directory = Path(tempfile.mkdtemp(prefix=".partial-", dir=target if fill else target.parent))
    try:
        staging = temporary_directory / target.name
        staging.mkdir()
        yield staging
        if fill:
            for stale in set(target.glob(".partial-*")) - {temporary_directory}:
                shutil.rmtree(stale)
            for file in sorted(staging.iterdir()):
                file.replace(target / file.name)
        else:
            staging.replace(target)
    finally:
        shutil.rmtree(temporary_directory)
