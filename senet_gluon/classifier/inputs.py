"""From what the user passes to `predict` to single samples."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from PIL import Image

from senet_gluon.data.decoding import Source
from senet_gluon.data.image_directory import iterate_image_files
from senet_gluon.data.in_memory import as_numpy, to_channels_last
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.errors import SenetError, escape_control_characters

type Images = Source | BinaryIO | Iterable[Source]


def is_one_sample(images: Images, preprocessing: Preprocessing) -> bool:
    if isinstance(images, str | os.PathLike):
        return not Path(images).is_dir()
    if (shape := getattr(images, "shape", None)) is None:
        return isinstance(images, Image.Image | bytes) or hasattr(images, "read")
    if not preprocessing.takes_images:
        return shape == preprocessing.shape or _match_layout(tuple(shape[1:]), preprocessing) is None
    return len(shape) < 3 or (len(shape) == 3 and shape[2] in (1, 3, 4))  # a short last axis is channels


def _match_layout(shape: tuple[int, ...], preprocessing: Preprocessing) -> str | None:
    channels, *sides = preprocessing.shape
    layouts = {(*sides, channels): "channels_last", preprocessing.shape: "channels_first"}
    return "no_channel_axis" if channels == 1 and shape == tuple(sides) else layouts.get(shape)


def _to_sample(value: object, preprocessing: Preprocessing) -> np.ndarray:
    array = as_numpy(value)
    layout = None if preprocessing.takes_images else _match_layout(array.shape, preprocessing)
    return (
        array[None]
        if layout == "no_channel_axis"
        else np.moveaxis(array, -1, 0)
        if layout == "channels_last"
        else array
    )


def _split_into_samples(images: Images, preprocessing: Preprocessing) -> Iterable[object]:
    if is_one_sample(images, preprocessing) or isinstance(images, str | os.PathLike):
        return [images]
    if not hasattr(images, "shape"):
        return cast(Iterable[Source], images)
    stack = as_numpy(images)
    if not preprocessing.takes_images:
        return stack
    if stack.ndim == 3 and len(stack) == 3 == preprocessing.channels:
        raise SenetError(
            f"An array of shape {stack.shape} could be one color image or three gray ones. "
            "Give one image as (H, W, 3), and several as (N, H, W, C) or as a list."
        )
    return to_channels_last(stack)


def iterate_sources(images: Images, preprocessing: Preprocessing) -> Iterator[tuple[Source, str]]:
    """Each sample, with its name for error messages."""
    for index, image in enumerate(_split_into_samples(images, preprocessing)):
        if hasattr(image, "read"):
            yield image.read(), f"image {index}"
        elif not isinstance(image, str | os.PathLike):
            yield (
                image if isinstance(image, Image.Image | bytes) else _to_sample(image, preprocessing),
                f"image {index}",
            )
        elif not Path(image).is_dir():
            yield image, os.fspath(image)
        elif any(iterate_image_files(Path(image))):
            yield from ((path, path) for path in iterate_image_files(Path(image)))
        else:
            raise SenetError(f"There are no images in {escape_control_characters(image)}.")
