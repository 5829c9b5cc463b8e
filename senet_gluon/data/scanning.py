"""One pass over the images that finds unreadable files, and computes ids and statistics."""

import hashlib
import zlib
from dataclasses import dataclass, field, replace
from itertools import batched

import numpy as np

from senet_gluon.data.bit_depth import ValueRange, compute_extremes, compute_value_range
from senet_gluon.data.decoding import BadImageError, decode
from senet_gluon.data.hashing import hash_image, hash_pixels, read_if_file
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.near_duplicates import THUMBNAIL_SIDE, create_thumbnail, create_thumbnails
from senet_gluon.environment import create_progress_bar, get_thread_count
from senet_gluon.parallel import ordered_map

SMALL_SIDE = 64
_MAX_MOMENT_SAMPLE_COUNT = 2000
_METADATA_DTYPE = np.dtype(
    [
        ("size", "u4", 2),
        ("color", "?"),
        ("crc", "u4"),
        ("id", "u8"),
        ("extremes", "f8", 4),
        ("thumbnail", "f2", (THUMBNAIL_SIDE,) * 2),
    ]
)


@dataclass(frozen=True)
class DatasetStatistics:
    height: int  # the median
    width: int
    color: bool
    digest: str  # of the content and the labels, to notice changed data
    aspect_quartiles: tuple[float, float, float]  # the quartiles of width / height
    value_range: ValueRange | None = None  # if any image has more than 8 bits
    thumbnails: np.ndarray | None = field(default=None, repr=False, compare=False)  # None for tensors
    tensors: "TensorStatistics | None" = None

    @property
    def small(self) -> bool:
        return max(self.height, self.width) <= SMALL_SIDE


@dataclass(frozen=True)
class TensorStatistics:
    shape: tuple[int, ...]  # of the first sample
    mean: tuple[float, ...]  # of each channel
    std: tuple[float, ...]
    is_raw: bool  # integers or files, which can't be normalized already


def create_unreadable_images_error(problems: list[str]) -> BadImageError:
    return BadImageError(
        f"{len(problems)} of the images can't be read. Fix or remove them, or pass --skip-bad "
        "(skip_bad=True).\n  " + "\n  ".join(problems)
    )


def scan_images(samples: ImageDataset) -> tuple[ImageDataset, DatasetStatistics, list[str]]:
    """The readable samples with their ids, their statistics, and a message for each unreadable one."""
    digest = hashlib.sha256(samples.labels.tobytes())
    if isinstance(samples.store, np.ndarray):
        digest.update(np.ascontiguousarray(samples.store).data)
        digest.update(samples.keys.tobytes())
    if samples.tensors:
        return _scan_tensors(samples, digest.hexdigest())
    if samples.in_memory:
        return *_scan_arrays(samples, digest.hexdigest()), []

    metadata, problems = _read_all_metadata(samples)
    good = np.flatnonzero(metadata["size"][:, 0])
    if not good.size:
        raise create_unreadable_images_error(problems)
    digest.update(metadata["crc"].tobytes())
    samples = _attach_ids(samples, metadata["id"]).subset(good)
    metadata = metadata[good]
    width, height = (int(side) for side in np.median(metadata["size"], axis=0))
    aspect_quartiles = np.quantile(
        metadata["size"][:, 0] / metadata["size"][:, 1], [0.25, 0.5, 0.75]
    ).tolist()
    color, value_range = bool(metadata["color"].any()), compute_value_range(metadata["extremes"])
    return (
        samples,
        DatasetStatistics(
            height,
            width,
            color,
            digest.hexdigest(),
            tuple(aspect_quartiles),
            value_range,
            metadata["thumbnail"].astype(np.float32),
        ),
        problems,
    )


def _scan_tensors(samples: ImageDataset, digest: str) -> tuple[ImageDataset, DatasetStatistics, list[str]]:
    are_files = isinstance(samples.store, list)
    moments: list[tuple[np.ndarray, np.ndarray]] = []
    shapes: list[tuple[int, ...]] = []
    ids, problems = {}, []
    for index in range(min(len(samples), len(samples.store))):
        try:
            tensor = samples.read_tensor(index)
            if not np.isfinite(tensor).all():
                raise BadImageError(f"{samples.get_name(index)}: it contains NaN or infinity")
            if shapes and len(tensor) != shapes[0][0]:
                raise BadImageError(
                    f"{samples.get_name(index)}: it has {len(tensor)} bands, and the first has {shapes[0][0]}"
                )
        except BadImageError as error:
            problems.append(str(error))
            continue
        shapes.append(tensor.shape)
        ids[index], is_raw = hash_pixels(tensor), are_files or tensor.dtype.kind != "f"
        if index % -(-len(samples) // _MAX_MOMENT_SAMPLE_COUNT) == 0 or not moments:
            channels = tensor.reshape(len(tensor), -1).astype(np.float64)
            moments.append((channels.mean(axis=1), channels.var(axis=1)))
    if not ids or (problems and samples.ids is not None):
        raise create_unreadable_images_error(problems)
    means, variances = np.array(moments).transpose(1, 0, 2)
    std = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
    tensors = TensorStatistics(
        shapes[0], tuple(means.mean(axis=0).tolist()), tuple(np.where(std > 0, std, 1).tolist()), is_raw
    )
    values = np.array([*ids.values()], np.uint64)
    if samples.ids is None:
        samples = _attach_ids(samples.subset(np.array([*ids])), values)
    height, width = (1, *shapes[0][1:])[-2:]
    digest = hashlib.sha256(digest.encode() + values.tobytes()).hexdigest() if are_files else digest
    aspect = width / height
    return (
        samples,
        DatasetStatistics(height, width, shapes[0][0] > 1, digest, (aspect, aspect, aspect), tensors=tensors),
        problems,
    )


def _scan_arrays(samples: ImageDataset, digest: str) -> tuple[ImageDataset, DatasetStatistics]:
    def array(index: int) -> np.ndarray:
        return np.asarray(samples.get_source(index))

    first, every = array(0), range(min(len(samples), len(samples.store)))
    height, width, channels = first.shape
    ids = np.array([hash_pixels(array(index)) for index in every], np.uint64)
    is_deep = first.dtype != np.uint8
    value_range = (
        compute_value_range(np.array([compute_extremes(array(index)) for index in every]))
        if is_deep
        else None
    )
    aspect, thumbnails = width / height, None
    if samples.threadsafe:
        is_plain = not is_deep and channels != 4
        thumbnails = (
            create_thumbnails(samples.pixels())
            if is_plain
            else np.array(
                [create_thumbnail(decode(array(i), samples.get_name(i))) for i in range(len(samples))]
            )
        )
    summary = DatasetStatistics(
        height, width, channels > 1, digest, (aspect, aspect, aspect), value_range, thumbnails
    )
    return samples if samples.ids is not None else _attach_ids(samples, ids), summary


def _attach_ids(samples: ImageDataset, ids: np.ndarray) -> ImageDataset:
    """A Dataset with a random transform has no fixed content, so its ids derive from the indices."""
    again = range(0 if samples.threadsafe else min(24, len(samples)))
    if all(hash_pixels(np.asarray(samples.get_source(index))) == int(ids[index]) for index in again):
        return replace(samples, ids=ids)
    ids = samples.keys.astype(np.uint64) + np.uint64(hash_pixels(samples.labels) >> 1)
    return replace(samples, ids=ids, has_content_ids=False)


def _read_all_metadata(samples: ImageDataset) -> tuple[np.ndarray, list[str]]:
    metadata = np.zeros(len(samples), _METADATA_DTYPE)
    problems: dict[int, str] = {}

    def inspect(indices: tuple[int, ...]) -> int:
        for index in indices:
            try:
                metadata[index] = _read_image_metadata(samples, index)
            except BadImageError as error:
                problems[index] = str(error)
        return len(indices)

    with create_progress_bar(len(samples), "checking images") as bar:
        for done in ordered_map(
            inspect, batched(range(len(samples)), 64), samples.threadsafe * get_thread_count()
        ):
            bar.update(done)
    return metadata, [problems[index] for index in sorted(problems)]


def _read_image_metadata(
    samples: ImageDataset, index: int
) -> tuple[tuple[int, int], bool, int, int, list[float], np.ndarray]:
    """A row of `_METADATA_DTYPE`. Only decoding detects a truncated file."""
    name = samples.get_name(index)
    stored = read_if_file(samples.get_source(index), name)
    identity, source = hash_image(stored, name)
    image, size, _ = decoded = decode(source, name, shrink=lambda size: min(size) / (4 * THUMBNAIL_SIDE))
    pixels = np.asarray(image)
    color = pixels.ndim == 3 and bool((pixels != pixels[:, :, :1]).any())
    # A Dataset's transform may be random, so only stored bytes count.
    checksum = zlib.crc32(stored) if isinstance(stored, bytes) else 0
    return (
        size,
        color,
        checksum,
        identity,
        compute_extremes(pixels) if isinstance(image, np.ndarray) else [np.nan] * 4,
        create_thumbnail(decoded),
    )
