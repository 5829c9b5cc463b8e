"""uint8 images with the description of their augmentation, for a backend that applies it on its device."""

from dataclasses import dataclass

import numpy as np

from senet_gluon.data.preprocessing import Preprocessing


@dataclass(frozen=True)
class DeferredImages:
    """With mixup, the second half of `transforms` describes the partners."""

    pixels: np.ndarray  # uint8 NHWC
    transforms: np.ndarray  # from `AugmentationParameters.encode`
    preprocessing: Preprocessing
    is_resident: bool  # `pixels` is the whole data set, and the same array in every batch
    mixup_lambda: float | None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.transforms) // (1 if self.mixup_lambda is None else 2), *self.preprocessing.shape)


type NetworkInputs = np.ndarray | DeferredImages
