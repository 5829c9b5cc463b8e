"""The conversion of an image to a network input, which is stored with the weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from senet_gluon.data.bit_depth import ValueRange, convert_to_8_bits
from senet_gluon.data.decoding import BadImageError, Box, Size, Source, decode
from senet_gluon.data.tensors import read_tensor, resize_bands
from senet_gluon.errors import SenetError, escape_control_characters

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
MAX_SIDE = 4096


@dataclass(frozen=True)
class Preprocessing:
    """Resize until the crop is `crop_fraction` of the image, crop the center, then (x - mean) / std.

    `mean` and `std` are on the 0-255 scale, with one value for gray or three for RGB.
    With `takes_images=False`, inputs are channels-first arrays, and `mean` and `std` are in their units.
    `value_range` gives the values that become 0 and 255 in an image of more than 8 bits.
    With `stretch`, the crop is that fraction of each side, and is resized to the input's shape.
    """

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    takes_images: bool = True
    value_range: ValueRange | None = None
    stretch: bool = False
    spatial_dims: int = 2  # a signal has the shape (channels, width)
    depth: int = 1  # of a volume

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(float(value) for value in getattr(self, name)))
        if self.value_range is not None:
            low, high = map(float, self.value_range)
            if not low < high:
                raise SenetError(f"value_range must be (low, high); got {self.value_range}.")
            object.__setattr__(self, "value_range", (low, high))
        max_side = MAX_SIDE**2 if self.spatial_dims == 1 else MAX_SIDE
        if not (1 <= self.height <= max_side and 1 <= self.width <= max_side):
            raise SenetError(f"The image size must be 1 to {max_side}; got {self.height}x{self.width}.")
        if len(self.mean) != len(self.std) or min(self.std) <= 0 or not 0 < self.crop_fraction <= 1:
            raise SenetError(
                "Give a mean and a positive std for each channel, and a crop_fraction in (0, 1]."
            )
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise SenetError(f"Unknown interpolation {self.interpolation!r}.")

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, *(self.depth, self.height, self.width)[-self.spatial_dims :])

    @property
    def prediction_batch_size(self) -> int:
        """The number of images that are decoded together for prediction."""
        return 256 if self.depth * self.height * self.width <= 64 * 64 else 32

    @property
    def aspect(self) -> float | None:
        """The width over the height of the region that is taken, or None if that is each image's own."""
        return None if self.stretch else self.width / self.height

    def check_tensors(self, tensors: np.ndarray) -> None:
        """Float tensors are not preprocessed, so reject those whose range shows unnormalized pixels."""
        black, white = (float(np.mean((level - np.array(self.mean)) / self.std)) for level in (0, 255))
        minimum, maximum = float(tensors.min()), float(tensors.max())
        if self.takes_images and tensors.dtype.kind != "f":
            raise SenetError(
                f"The model takes gray or RGB images; got {tensors.dtype} samples of shape "
                f"{tensors.shape[1:]}."
            )
        if not self.takes_images or minimum < 0:
            return
        if (black < -0.25 and 0 < maximum <= 1) or 8 * white < maximum <= 255:
            raise SenetError(
                f"The floats run from {minimum:.3g} to {maximum:.3g}, like pixels, but this model takes them "
                f"normalized, from {black:.3g} to {white:.3g}. Give the images as uint8, from 0 to 255."
            )

    def is_identity_for(self, pixels: np.ndarray) -> bool:
        """Whether `load_image` would return this HWC array as it is."""
        whole = self.takes_images and self.crop_fraction == 1 and pixels.dtype == np.uint8
        return whole and pixels.shape == (self.height, self.width, self.channels)

    def compute_center_box(self, size: Size) -> Box:
        """The region that a resize to whole pixels and a center crop would keep, as in timm."""
        if self.stretch:
            margin = (1 - self.crop_fraction) / 2
            return (margin * size[0], margin * size[1], (1 - margin) * size[0], (1 - margin) * size[1])
        cover = (int(self.width / self.crop_fraction), int(self.height / self.crop_fraction))
        scale = max(cover[0] / size[0], cover[1] / size[1])
        edges = []
        for side, kept in zip(size, (self.width, self.height)):
            resized = max(kept, int(side * scale + 1e-6))
            start = round((resized - kept) / 2)
            edges.append((start * side / resized, (start + kept) * side / resized))
        return (edges[0][0], edges[1][0], edges[0][1], edges[1][1])

    def load_image(
        self, source: Source, name: str = "image", choose_box: Callable[[Size], Box] | None = None
    ) -> np.ndarray:
        """One image as uint8 HWC: its center, or the region that `choose_box` picks."""
        if not self.takes_images or self.channels not in (1, 3):
            raise self._create_image_error()
        if isinstance(source, np.ndarray) and not choose_box:
            pixels = source[..., None] if source.ndim == 2 else source
            if self.is_identity_for(pixels):
                return pixels
        box_of = cache(choose_box or self.compute_center_box)
        # Reduced-size decoding to twice the output size is visually lossless. Training needs no margin.
        margin = 1 if choose_box else 2

        def shrink(size: Size) -> float:
            left, top, right, bottom = box_of(size)
            return min((right - left) / self.width, (bottom - top) / self.height) / margin

        decoded, size, factor = decode(source, name, shrink)
        image = (
            decoded
            if isinstance(decoded, Image.Image)
            else convert_to_8_bits(decoded, self.value_range, name)
        )
        left, top, right, bottom = (edge / factor for edge in box_of(size))
        box = (left, top, min(right, image.width), min(bottom, image.height))
        image = image.resize((self.width, self.height), Image.Resampling[self.interpolation.upper()], box)
        mode = "L" if self.channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        return np.asarray(image).reshape(self.height, self.width, self.channels)

    def _create_image_error(self) -> SenetError:
        return SenetError(
            "This model was trained on ready-made tensors, so it can't tell how to prepare an image. "
            f"Give it float arrays of shape {self.shape}, or pass preprocessing= to fit."
        )

    def load_tensor(self, source: Source, name: str) -> np.ndarray:
        """One channels-first array or multi-band file, as float32. Only a file is resized."""
        is_float = isinstance(source, np.ndarray) and source.dtype.kind == "f"
        if not is_float and self.spatial_dims == 2 and self.channels in (1, 3):
            raise self._create_image_error()
        tensor = read_tensor(source, name)
        if (
            not isinstance(source, np.ndarray)
            and self.spatial_dims == 2
            and tensor.shape[1:] != self.shape[1:]
        ):
            tensor = resize_bands(tensor, self.height, self.width)
        if tensor.shape != self.shape:
            raise BadImageError(
                f"The model takes tensors of shape {self.shape}; got {tensor.shape} for "
                f"{escape_control_characters(name)}."
            )
        if not np.isfinite(tensor).all():
            raise BadImageError(f"{escape_control_characters(name)}: it contains NaN or infinity")
        return tensor.astype(np.float32, copy=False)

    def normalize_tensors(self, tensors: np.ndarray) -> np.ndarray:
        """For a model that takes images, tensors are normalized already."""
        mean, std = self._get_statistics()
        return tensors if self.takes_images else (tensors - mean) / std

    def _get_statistics(self) -> np.ndarray:
        return np.array([self.mean, self.std], np.float32).reshape(2, -1, *(1,) * self.spatial_dims)

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 NHWC to the network's float32 NCHW."""
        inputs = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)
        inputs -= np.array(self.mean, np.float32)[:, None, None]
        inputs /= np.array(self.std, np.float32)[:, None, None]
        return inputs

    def denormalize(self, inputs: np.ndarray) -> np.ndarray:
        """The network's inputs as the 0-255 NCHW that an export takes."""
        mean, std = self._get_statistics()
        return inputs * std + mean


def parse_size(size: int | str | tuple[int, int]) -> tuple[int, int]:
    """Of 128, "128", "32x160" or (32, 160)."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if not (match := re.fullmatch(r"(\d+)(?:[xX×](\d+))?", text.replace(" ", ""))):
        raise SenetError(f"The size must be a side, such as 128, or HxW, such as 32x160; got {size!r}.")
    return int(match[1]), int(match[2] or match[1])
