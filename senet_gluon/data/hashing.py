"""Content hashes of images, independent of file name, metadata and lossless format."""

import os
from pathlib import Path

import numpy as np
import xxhash

from senet_gluon.data.decoding import BadImageError, Source, decode
from senet_gluon.errors import escape_control_characters

NO_IDS = np.zeros(0, np.uint64)
_JPEG = b"\xff\xd8\xff"


def read_if_file(source: Source, name: str) -> Source:
    try:
        return Path(source).read_bytes() if isinstance(source, str | os.PathLike) else source
    except OSError as error:
        raise BadImageError(f"{escape_control_characters(name)}: {error.strerror}") from error


def hash_image(source: Source, name: str) -> tuple[int, Source]:
    """The image's id, and the image in a form that needn't be read or decoded again."""
    source = read_if_file(source, name)
    if isinstance(source, bytes) and source.startswith(_JPEG):  # decoders differ in their last bit
        return xxhash.xxh3_64_intdigest(_strip_jpeg_metadata(source)), source
    if isinstance(source, np.ndarray):
        return hash_pixels(source), source
    decoded = decode(source, name)
    return hash_pixels(np.asarray(decoded.image)), decoded


def hash_pixels(pixels: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data, seed=len(pixels))


def _strip_jpeg_metadata(jpeg: bytes) -> bytes:
    """Skip the application and comment segments, which photo managers rewrite."""
    start = 2
    while jpeg[start : start + 2] >= b"\xff\xe0":
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4], "big")
    return jpeg[start:]
