"""Unpacking .zip and .tar archives into a temporary directory that lasts until the process exits."""

import atexit
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from functools import cache
from pathlib import Path

from senet_gluon.errors import SenetError, get_error_summary

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
MAX_UNPACKED_BYTES = 32 << 30


def unpack_archive(path: Path) -> Path:
    return _unpack(path.resolve(), path.stat().st_mtime_ns)


@cache
def _unpack(path: Path, modification_time: int) -> Path:
    """zipfile and tarfile's `data` filter keep every member inside the target."""
    target = Path(tempfile.mkdtemp(prefix=f"{path.name}-"))
    atexit.register(shutil.rmtree, target, ignore_errors=True)
    limit = min(MAX_UNPACKED_BYTES, shutil.disk_usage(target).free)
    too_large = SenetError(
        f"{path} unpacks to over {limit / 2**30:.1f} GiB, the limit or the free space in {target.parent}. "
        f"Unpack it yourself."
    )
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > limit:
                    raise too_large
                archive.extractall(target)
        else:
            with tarfile.open(path) as tar:
                for member in tar:
                    if (limit := limit - member.size) < 0:
                        raise too_large
                    tar.extract(member, target, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, RuntimeError) as error:
        raise SenetError(f"Can't unpack {path}: {get_error_summary(error)}.") from error
    return target
