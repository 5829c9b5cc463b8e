"""Finding resized and recompressed copies: nearest neighbors of thumbnails, confirmed at a finer scale."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image

from senet_gluon.data.decoding import Decoded, Source, decode

THUMBNAIL_SIDE = 8
_NEIGHBOR_COUNT = 4
_SEARCH_DIMENSIONS = 10
# Errors are in levels from 0 to 255.
_MAX_COARSE_RMS = 2.0  # over the lowest frequencies, which compression hardly changes
_MAX_THUMBNAIL_RMS = 3.0
_MAX_FINE_SIDE = 64
_MAX_FINE_RMS, _MAX_COLOR_RMS = 4.0, 10.0  # JPEG stores color at a lower resolution
_MAX_FINE_ERROR = 24.0
_MAX_DETAIL_ERROR = 0.3  # relative to the images' differences between adjacent pixels


def resize_to_square(decoded: Decoded, side: int) -> np.ndarray:
    """Area averages, as float32 HWC with one or three channels. Over 8 bits are scaled by their maximum."""
    image, size, factor = decoded
    if isinstance(image, np.ndarray):
        values = np.nan_to_num(np.atleast_3d(image).mean(axis=2, dtype=np.float32))
        image = Image.fromarray(values * (255 / max(float(abs(values).max()), 1e-30)))
    box = (0, 0, min(size[0] / factor, image.width), min(size[1] / factor, image.height))
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, box), np.float32).reshape(
        side, side, -1
    )


def create_thumbnail(decoded: Decoded) -> np.ndarray:
    return resize_to_square(decoded, THUMBNAIL_SIDE).mean(axis=2)


def create_thumbnails(images: np.ndarray) -> np.ndarray:
    """`create_thumbnail` for uint8 NHWC, as two matrix products with Pillow's filter weights."""

    def get_filter(length: int) -> np.ndarray:
        return np.asarray(
            Image.fromarray(np.eye(length, dtype=np.float32)).resize(
                (THUMBNAIL_SIDE, length), Image.Resampling.BILINEAR
            )
        )

    _count, height, width, channels = images.shape
    rows, columns = get_filter(height).T, np.repeat(get_filter(width), channels, axis=0) / channels
    chunks = np.array_split(images, -(-images.size // 2**20))
    return np.concatenate(
        [
            rows @ (chunk.reshape(-1, width * channels) @ columns).reshape(-1, height, THUMBNAIL_SIDE)
            for chunk in chunks
            if len(chunk)
        ]
    )


def find_near_duplicates(thumbnails: np.ndarray, get_source: Callable[[int], Source]) -> np.ndarray:
    """Index pairs, of shape (count, 2). Each image is compared with a few neighbors at most."""
    from scipy.fft import dctn
    from scipy.spatial import KDTree

    flat = thumbnails.reshape(len(thumbnails), THUMBNAIL_SIDE**2)
    frequencies = np.add.outer(range(THUMBNAIL_SIDE), range(THUMBNAIL_SIDE)).ravel()
    coefficients = dctn(thumbnails, axes=(1, 2), norm="ortho").reshape(flat.shape)
    points = coefficients[:, np.argsort(frequencies, kind="stable")[:_SEARCH_DIMENSIONS]] / THUMBNAIL_SIDE
    _, neighbors = KDTree(points).query(
        points, _NEIGHBOR_COUNT + 1, distance_upper_bound=_MAX_COARSE_RMS, eps=0.5
    )
    pairs = np.column_stack([np.repeat(np.arange(len(points)), _NEIGHBOR_COUNT + 1), neighbors.ravel()])
    pairs = np.unique(np.sort(pairs[(pairs[:, 1] < len(points)) & (pairs[:, 0] != pairs[:, 1])]), axis=0)
    errors = np.sqrt(np.square(flat[pairs[:, 0]] - flat[pairs[:, 1]]).mean(axis=1))
    pairs = pairs[errors <= np.minimum(_MAX_THUMBNAIL_RMS, 0.5 + 0.15 * flat[pairs[:, 0]].std(axis=1))]

    @lru_cache(256)
    def load(index: int) -> Decoded:
        return decode(get_source(index), f"image {index}", lambda size: min(size) / (2 * _MAX_FINE_SIDE))

    return pairs[np.array([_are_copies(load(first), load(second)) for first, second in pairs.tolist()], bool)]


def _are_copies(first: Decoded, second: Decoded) -> bool:
    """Compared at half the smaller image's size, which removes most compression artifacts."""
    side = int(np.clip(min(*first.size, *second.size) // 2, THUMBNAIL_SIDE, _MAX_FINE_SIDE))
    a, b = resize_to_square(first, side), resize_to_square(second, side)
    difference = a - b
    gray = difference.mean(axis=2)
    if (
        np.square(gray).mean() > _MAX_FINE_RMS**2
        or np.square(difference).mean() > _MAX_COLOR_RMS**2
        or abs(gray).max() > _MAX_FINE_ERROR
    ):
        return False

    def compute_detail(image: np.ndarray) -> float:
        """An L1 norm, so that a few strong edges don't hide differences everywhere else."""
        return sum(float(abs(np.diff(image.mean(axis=2), axis=axis)).sum()) for axis in (0, 1))

    return compute_detail(difference) <= _MAX_DETAIL_ERROR * compute_detail(a)
