"""The one image decoder: any common file to upright gray or RGB pixels."""

import io
import os
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin

from senet_gluon.data.array_decoders import TIFF_SIGNATURES, decode_high_bit_depth, decode_tiff
from senet_gluon.errors import SenetError, escape_control_characters, get_error_summary
from senet_gluon.storage import PathLike

MAX_PIXELS = 120_000_000
MAX_METADATA_BYTES = 64 << 20
IMAGE_TYPES = (np.uint8, np.uint16, np.int16)  # of arrays; floats are tensors
# A list, because some of Pillow's other formats run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
_NEARLY_WHITE = 230

type Size = tuple[int, int]  # width, height
type Box = tuple[float, float, float, float]  # left, top, right, bottom
DECODER_ERRORS = (
    OSError,
    ValueError,
    TypeError,
    SyntaxError,
    EOFError,
    RuntimeError,  # of imagecodecs and pillow_heif
    struct.error,
    Image.DecompressionBombError,
    ImageCms.PyCMSError,
)
# By EXIF's orientation.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImageError(SenetError):
    pass


class _DicomError(ValueError):
    pass


class _PillowSettings:
    """Pillow's global settings, as we need them while any thread of ours decodes.

    Importing GluonCV makes it accept truncated files, and by default it refuses a color profile of over 1 MB.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, (False, 0)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = (ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK)
                ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = False, MAX_METADATA_BYTES
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = self._before


_SETTINGS = _PillowSettings()


class Decoded(NamedTuple):
    """An upright image: 8-bit gray or RGB as a PIL image, and anything deeper as an HW or HWC array."""

    image: Image.Image | np.ndarray
    size: Size  # before any shrinking
    factor: float = 1  # by which it was shrunk


type Source = PathLike | bytes | Image.Image | np.ndarray | Decoded


def is_image(path: PathLike) -> bool:
    try:
        with _SETTINGS:
            _open(path).close()
    except DECODER_ERRORS as error:
        return isinstance(error, Image.DecompressionBombError | _DicomError)
    return True


def decode(source: Source, name: str, shrink: Callable[[Size], float] = lambda size: 1) -> Decoded:
    """`shrink` is told the upright size, and says by what factor the caller can afford to shrink it.

    JPEG decodes faster at a half, a quarter or an eighth of its size.
    """
    try:
        if isinstance(source, Decoded):
            return source
        if isinstance(source, np.ndarray):
            return _from_array(source)
        with _SETTINGS:
            return (
                _wrap_unscaled(_convert_mode(_apply_exif_orientation(source)))
                if isinstance(source, Image.Image)
                else _from_file(source, shrink)
            )
    except DECODER_ERRORS as error:
        cause = getattr(error, "strerror", None) or get_error_summary(error)
        raise BadImageError(f"{escape_control_characters(name)}: {cause}") from error


def _open(source: PathLike | bytes) -> ImageFile.ImageFile:
    try:
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)
    except Image.UnidentifiedImageError:
        import pillow_heif  # slow to import, and few files need it

        file = io.BytesIO(source) if isinstance(source, bytes) else os.fspath(source)
        return (
            pillow_heif.HeifImageFile(file)
            if pillow_heif.is_supported(file)
            else _raise_unknown_format(source)
        )


def _raise_unknown_format(source: PathLike | bytes) -> NoReturn:
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        if file.read(132)[128:] == b"DICM":
            raise _DicomError("it is a DICOM file. Convert it to PNG or TIFF, with the window that suits it")
    raise ValueError(f"not an image in a known format ({', '.join(FORMATS)}, HEIC)")


def _from_file(source: PathLike | bytes, shrink: Callable[[Size], float]) -> Decoded:
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    if content.startswith(TIFF_SIGNATURES) and (tiff := decode_tiff(content, MAX_PIXELS)):
        return _from_array(_orient_array(*tiff), is_from_file=True)
    with _open(content) as image:
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise ValueError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")
        if image.format in ("JPEG", "MPO"):
            size = (height, width) if _get_orientation(image) > 4 else (width, height)
            reduction = max(1, shrink(size))
            drafted = image.draft(None, (max(1, int(width / reduction)), max(1, int(height / reduction))))
            return Decoded(
                _convert_mode(_apply_exif_orientation(image)), size, width / drafted[1][2] if drafted else 1
            )
        if (pixels := decode_high_bit_depth(image, content)) is not None:
            return _from_array(_orient_array(pixels, _get_orientation(image)), is_from_file=True)
        return _wrap_unscaled(_convert_mode(_apply_exif_orientation(image)))


def _orient_array(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _wrap_unscaled(image: Image.Image | np.ndarray) -> Decoded:
    return Decoded(image, image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0]))


def _get_orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in _EXIF_TRANSPOSES else 1  # type: ignore[arg-type]


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Pillow's own function also rewrites the EXIF data, and fails if any tag has the wrong type."""
    image.load()  # which turns a TIFF, and drops its tag
    transpose = _EXIF_TRANSPOSES.get(_get_orientation(image))
    return image if transpose is None else image.transpose(transpose)


def _from_array(pixels: np.ndarray, is_from_file: bool = False) -> Decoded:
    """A file may hold any number type, and its second or fourth channel is alpha."""
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    is_valid_shape = pixels.ndim >= 2 and pixels.size and pixels.shape[2:] in ((), (3,), (4,))
    if not is_from_file and (pixels.dtype not in IMAGE_TYPES or not is_valid_shape):
        raise ValueError(
            f"expected uint8 or 16 bits of shape (H, W) or (H, W, C), got {pixels.dtype} {pixels.shape}"
        )
    if pixels.dtype == np.uint8:
        return _wrap_unscaled(_convert_mode(Image.fromarray(pixels)))
    if pixels.shape[2:] in ((2,), (4,)):
        # The level of white is unknown until the data set's range is, so transparency becomes zero.
        opacity = pixels[:, :, -1:] / (1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max)
        if not is_from_file and opacity.min() < 1:
            raise ValueError("its fourth channel may be alpha or a band. Pass three channels")
        return _from_array((pixels[:, :, :-1] * opacity).astype(pixels.dtype), is_from_file)
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).any():
        raise ValueError("all of its values are NaN or infinite")
    return _wrap_unscaled(pixels)


def _convert_mode(image: Image.Image) -> Image.Image | np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        return np.asarray(image)
    profile = image.info.get("icc_profile") or b""
    if image.mode == "CMYK" and profile[16:20] == b"CMYK":  # converters often leave an RGB profile behind
        srgb = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
        image = converted or image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _select_background(image)), image)
    return image if image.mode == mode else image.convert(mode)


def _select_background(image: Image.Image) -> str:
    """White, unless most of the visible pixels are nearly white and would disappear."""
    pixels = np.asarray(image)
    visible = pixels[pixels[:, :, 3] > 0]
    return (
        "black"
        if 2 * np.count_nonzero(visible[:, :3].min(axis=1) >= _NEARLY_WHITE) > len(visible)
        else "white"
    )
