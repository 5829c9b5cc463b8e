"""Augmentation that follows from (seed, epoch, index), whatever loads the image."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from PIL import Image, ImageEnhance

from senet_gluon.data.decoding import Box, Size

ERASE_VALUE = 128


class RandomStream(IntEnum):
    """Separates the random streams of one seed. Resumed runs depend on these values."""

    ORDER = 0
    FLIP = 1
    SHIFT_AND_ERASE = 2
    CROP = 3
    MIXUP = 4
    FOCUS = 5
    ROTATION_AND_COLOR = 6
    CUTMIX = 7


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    shift: int = 0  # pixels, each way
    erase: int = 0  # the side of a square blanked in half of the images
    min_crop_area: float | None = None  # turns on the random resized crop
    mixup: float = 0.0  # the Beta distribution's parameter
    cutmix: float = 0.0  # the same
    rotation: float = 0.0  # degrees, each way
    color_jitter: float = 0.0  # the largest relative change of brightness, contrast and saturation

    @property
    def needs_host(self) -> bool:
        """Whether `AugmentationParameters.encode` can't express it."""
        return bool(self.cutmix or self.rotation or self.color_jitter)


class AugmentationParameters:
    """One epoch's random choices for every image."""

    def __init__(self, augmentation: Augmentation, count: int, seed: int, epoch: int) -> None:
        self.augmentation, self._seed, self._epoch = augmentation, seed, epoch
        # Flipping in alternate epochs covers both orientations sooner than independent random flips.
        self._flipped = (
            np.random.default_rng([seed, RandomStream.FLIP]).integers(2, size=count) + epoch
        ) % 2 == 1
        self._uniform = np.random.default_rng([seed, RandomStream.SHIFT_AND_ERASE, epoch]).random(
            (count, 5), np.float32
        )

    def draw_crop_box(self, index: int, size: Size, aspect: float | None = 1) -> Box:
        """Random resized crop: a random fraction of the area, with `aspect` varied by up to 4:3."""
        random = np.random.default_rng([self._seed, RandomStream.CROP, self._epoch, index])
        width, height = size
        aspect = aspect or width / height
        minimum = self.augmentation.min_crop_area or 1
        x, y, *attempts = random.random(22).tolist()
        for fraction, aspect_draw in zip(attempts[::2], attempts[1::2]):
            area, crop_aspect = (
                width * height * (minimum + fraction * (1 - minimum)),
                aspect * (4 / 3) ** (2 * aspect_draw - 1),
            )
            w, h = math.sqrt(area * crop_aspect), math.sqrt(area / crop_aspect)
            if w <= width and h <= height:
                break
        else:
            w, h = min(width, height * aspect * 4 / 3), min(height, width / aspect * 4 / 3)
        left, top = x * (width - w), y * (height - h)
        return (left, top, left + w, top + h)

    def apply(self, pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Flip, shift and erase a whole uint8 NHWC batch, which is the caller's to overwrite."""
        options, (count, height, width, _) = self.augmentation, pixels.shape
        if options.rotation or options.color_jitter:
            pixels = np.stack([*map(self._rotate_and_jitter, pixels, indices.tolist())])
        if options.flip:
            flipped = self._flipped[indices]
            pixels[flipped] = pixels[flipped, :, ::-1]
        if shift := options.shift:
            padded = np.pad(pixels, ((0, 0), (shift, shift), (shift, shift), (0, 0)), "edge")
            windows = np.lib.stride_tricks.sliding_window_view(padded, pixels.shape)[0, :, :, 0]
            top, left = self._draw_offsets(indices) + shift
            pixels = windows[top, left, np.arange(count)]
        if options.erase:
            rows, columns = self._draw_erased(indices, height, width)
            pixels = np.where(
                (rows[:, :, None] & columns[:, None, :])[..., None], np.uint8(ERASE_VALUE), pixels
            )
        return pixels

    def _rotate_and_jitter(self, pixels: np.ndarray, index: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, RandomStream.ROTATION_AND_COLOR, self._epoch, index])
        angle, *changes = random.uniform(-1, 1, 4).tolist()
        image, options = (
            Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels),
            self.augmentation,
        )
        if options.color_jitter:
            for enhancer, change in zip(
                (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), changes
            ):
                image = enhancer(image).enhance(1 + options.color_jitter * change)
        fill = (ERASE_VALUE,) * pixels.shape[2]
        return np.asarray(
            image.rotate(options.rotation * angle, Image.Resampling.BILINEAR, fillcolor=fill)
        ).reshape(pixels.shape)

    def mix(self, inputs: np.ndarray, partners: np.ndarray, step: int) -> tuple[np.ndarray, float]:
        """Mixup or CutMix, in alternate steps if both are on. Returns the weight of the own label."""
        if not self.augmentation.cutmix or (self.augmentation.mixup and step % 2):
            weight = self.draw_mixup_lambda(step)
            return weight * inputs + (1 - weight) * partners, weight
        random = np.random.default_rng([self._seed, RandomStream.CUTMIX, self._epoch, step])
        shape, alpha = np.array(inputs.shape[2:]), self.augmentation.cutmix
        radii, center = (
            shape * (1 - random.beta(alpha, alpha)) ** (1 / len(shape)) / 2,
            random.random(len(shape)) * shape,
        )
        starts, ends = np.clip(np.round([center - radii, center + radii]), 0, shape).astype(int)
        mixed, box = inputs.copy(), (slice(None), slice(None), *map(slice, starts, ends))
        mixed[box] = partners[box]
        return mixed, 1 - float(np.prod((ends - starts) / shape))

    def encode(self, indices: np.ndarray, positions: np.ndarray, height: int, width: int) -> np.ndarray:
        """What `apply` does, as a gather. A row has the image's position, its source rows and source columns,
        and the masks of its erased rows and columns.
        """
        options, encoded = self.augmentation, np.zeros((len(indices), 1 + 2 * (height + width)), np.int32)
        position, rows, columns, erased = np.split(encoded, [1, 1 + height, 1 + height + width], axis=1)
        top, left = self._draw_offsets(indices)[:, :, None] if options.shift else (0, 0)
        position[:, 0] = positions
        rows[:], columns[:] = (
            (np.arange(height) + top).clip(0, height - 1),
            (np.arange(width) + left).clip(0, width - 1),
        )
        if options.flip:
            columns[:] = np.where(self._flipped[indices, None], width - 1 - columns, columns)
        if options.erase:
            erased[:] = np.hstack(self._draw_erased(indices, height, width))
        return encoded

    def _draw_offsets(self, indices: np.ndarray) -> np.ndarray:
        shift = self.augmentation.shift
        return (self._uniform[indices, :2].T * (2 * shift + 1)).astype(int).clip(max=2 * shift) - shift

    def _draw_erased(self, indices: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        uniform, radius = self._uniform[indices], self.augmentation.erase / 2
        rows = (abs(np.arange(height) - uniform[:, 2:3] * height) < radius) & (uniform[:, 4:] < 0.5)
        return rows, abs(np.arange(width) - uniform[:, 3:4] * width) < radius

    def draw_mixup_lambda(self, step: int) -> float:
        """The weight of each image, against that of its mixup partner."""
        alpha = self.augmentation.mixup
        return float(
            np.random.default_rng([self._seed, RandomStream.MIXUP, self._epoch, step]).beta(alpha, alpha)
        )
