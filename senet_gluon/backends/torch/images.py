"""Flipping, shifting, erasing, normalizing and mixing uint8 images on the device."""

import torch
from torch import Tensor

from senet_gluon.data.augmentation import ERASE_VALUE


def augment_images(
    pixels: Tensor, transforms: Tensor, mean: Tensor, std: Tensor, mixup_lambda: Tensor | None
) -> Tensor:
    """From uint8 NHWC and `DeferredImages.transforms` to normalized NCHW, stored channels last."""
    _, height, width, _ = pixels.shape
    indices, rows, columns, erased_rows, erased_columns = transforms.split(
        [1, height, width, height, width], 1
    )
    images = pixels[indices[:, :, None], rows[:, :, None], columns[:, None, :]]
    is_erased = (erased_rows[:, :, None] & erased_columns[:, None, :]).bool()
    images = (images.masked_fill(is_erased[..., None], ERASE_VALUE) - mean) / std
    if mixup_lambda is not None:
        own, partners = images.chunk(2)
        images = torch.lerp(partners, own, mixup_lambda)
    return images.permute(0, 3, 1, 2)
