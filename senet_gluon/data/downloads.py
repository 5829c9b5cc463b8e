"""Named data sets, fetched from their publishers once and checked."""

import gzip
import hashlib
import io
import os
import tarfile
import zlib
from pathlib import Path

import requests
from filelock import FileLock

from senet_gluon.environment import log
from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.storage import create_directory_atomically

_ZALANDO = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_TORONTO = "https://www.cs.toronto.edu/~kriz"

# Each file's SHA-256. Those of the IDX files are of their content, since mirrors recompress them.
DATA_SETS = {
    "fashion-mnist": (
        _ZALANDO,
        {
            "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        },
    ),
    "cifar10": (
        _TORONTO,
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
    "cifar100": (
        _TORONTO,
        {"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"},
    ),
}


def get_cached_directory(name: str) -> Path:
    """The directory that holds a named data set, which is downloaded if it isn't there."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "senet_gluon"
    directory = cache / name
    if directory.exists():
        return directory
    cache.mkdir(parents=True, exist_ok=True)
    publisher, checksums = DATA_SETS[name]
    with FileLock(cache / f".{name}.lock"):  # MPI ranks arrive together
        if not directory.exists():
            with create_directory_atomically(directory) as staging:
                for file, checksum in checksums.items():
                    _fetch(f"{os.environ.get('SENET_GLUON_MIRROR', publisher)}/{file}", checksum, staging)
    return directory


def _fetch(url: str, checksum: str, directory: Path) -> None:
    log.info("Downloading %s", url)
    is_archive = url.endswith(".tar.gz")
    try:
        response = requests.get(url, timeout=60)
        response.raise_for_status()
        content = response.content if is_archive else gzip.decompress(response.content)
    except (OSError, EOFError, zlib.error) as error:
        raise SenetError(
            f"Can't download {url}: {get_error_summary(error)}. Try again, or give a directory with its "
            f"files."
        ) from error
    if hashlib.sha256(content).hexdigest() != checksum:
        raise SenetError(f"{url} doesn't match its published checksum, so nothing was kept. Try again.")
    if not is_archive:
        (directory / url.rpartition("/")[2]).write_bytes(response.content)  # gzip's CRC guards the cache
        return
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        for member in archive:
            if member.name.endswith((".bin", ".txt")) and (file := archive.extractfile(member)):
                (directory / Path(member.name).name).write_bytes(file.read())
