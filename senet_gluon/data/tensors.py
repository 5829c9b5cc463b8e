"""Samples that aren't gray or RGB images: signals, volumes, multi-band images and normalized inputs."""

import os
from contextlib import suppress

import numpy as np
from PIL import Image

from senet_gluon.data.array_decoders import TIFF_SIGNATURES, decode_bands
from senet_gluon.data.decoding import DECODER_ERRORS, IMAGE_TYPES, MAX_PIXELS, BadImageError, Source
from senet_gluon.data.hashing import read_if_file
from senet_gluon.errors import SenetError, escape_control_characters, get_error_summary


def is_multi_band_file(source: Source) -> bool:
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, BadImageError), open(source, "rb") as file:
            return file.read(4) in TIFF_SIGNATURES and len(read_tensor(source, "")) not in (1, 3)
    return False


def read_tensor(source: Source, name: str) -> np.ndarray:
    """An array as it is, or all bands of a TIFF file as (C, H, W)."""
    content = read_if_file(source, name)
    if isinstance(content, np.ndarray):
        return content
    try:
        if not isinstance(content, bytes) or not content.startswith(TIFF_SIGNATURES):
            raise ValueError("it is not a TIFF file or an array, and the model takes all bands of one")
        return decode_bands(content, MAX_PIXELS)
    except DECODER_ERRORS as error:
        raise BadImageError(f"{escape_control_characters(name)}: {get_error_summary(error)}") from error


def resize_bands(bands: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.stack(
        [
            np.asarray(Image.fromarray(band).resize((width, height), Image.Resampling.BILINEAR))
            for band in bands.astype(np.float32)
        ]
    )


def render_tensor(tensor: np.ndarray) -> np.ndarray:
    """A uint8 picture: the first channel or three, of a volume's middle slice, or a signal's plot."""
    values = tensor.astype(np.float64)
    values = (values - values.min()) / max(np.ptp(values), 1e-30)
    if values.ndim == 2:
        curve = np.interp(np.linspace(0, 1, 64), np.linspace(0, 1, values.shape[1]), values[0])
        values = (np.linspace(1, 0, 64)[:, None] > curve)[None]
    values = values[:, values.shape[1] // 2] if values.ndim == 4 else values
    return (255 * (values.transpose(1, 2, 0) if len(values) == 3 else values[0])).astype(np.uint8)


def to_tensor_batch(samples: np.ndarray) -> np.ndarray | None:
    """A batch as (N, C, ...), or None if it holds images."""
    shape = samples.shape[1:]
    if samples.dtype.kind in "iu" and len(shape) == 3:
        if samples.dtype in IMAGE_TYPES and (shape[2] in (1, 3, 4) or shape[0] in (1, 3)):
            return None
        if shape[0] == shape[1] == shape[2]:  # cubes, as in MedMNIST
            return samples[:, None]
        if shape[0] not in (1, 3) and shape[2] not in (1, 3):
            is_channels_last = shape[0] == shape[1] or (shape[1] != shape[2] and shape[2] < shape[0])
            return samples.transpose(0, 3, 1, 2) if is_channels_last else samples
    if samples.dtype in IMAGE_TYPES and len(shape) < 4:
        return None
    validate_tensor_shape(shape, samples.dtype)
    return samples


def validate_tensor_shape(shape: tuple[int, ...], dtype: np.dtype) -> None:
    has_valid_type = dtype.kind == "f" or (dtype.kind in "iu" and len(shape) == 4)
    looks_channels_last = (
        len(shape) > 1
        and shape[0] > 4
        and (shape[-1] in (1, 3) or (len(shape) == 2 and shape[0] >= shape[1]))
    )
    if not has_valid_type or len(shape) not in (2, 3, 4) or looks_channels_last:
        raise SenetError(
            f"Samples must be uint8 images or float CHW tensors; got {dtype} {shape}. Signals are floats "
            f"of shape "
            "(C, L) with L above C, and volumes have the shape (C, D, H, W)."
        )
