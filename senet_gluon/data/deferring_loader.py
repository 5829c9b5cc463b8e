"""The loader for a backend that augments on its device. Each image is decoded once, if the cache has room."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil

from senet_gluon.data.augmentation import AugmentationParameters
from senet_gluon.data.decoding import Decoded, Source, decode
from senet_gluon.data.deferred_images import DeferredImages
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.loaders import Batch, DatasetBatchLoader, load_pixels
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.environment import get_distributed_info, get_thread_count

MAX_RESIDENT_BYTES = 2 << 30  # of device memory, for each of training and validation
_CACHE_MEMORY_FRACTION = 0.25  # of the available host memory, over all local ranks
_NO_INPUTS = np.zeros(0, np.float32)


class _DecodedImageCache:
    """A store of decoded images, reduced as far as a crop of `min_side` pixels on the short side allows."""

    def __init__(self, samples: ImageDataset, min_side: float) -> None:
        self._samples, self._min_side = samples, min_side
        self._images: dict[int, Decoded] = {}
        self._free_bytes = (
            psutil.virtual_memory().available * _CACHE_MEMORY_FRACTION / get_distributed_info().local_size
        )

    def __len__(self) -> int:
        return len(self._samples.store)

    def __getitem__(self, key: int) -> Source:
        if (image := self._images.get(key)) is None:
            image = decode(
                self._samples.store[key],
                self._samples.describe_key(key),
                lambda size: min(size) / self._min_side,
            )
            if self._free_bytes > 0:
                self._images[key] = image
                self._free_bytes -= 4 * math.prod(image.size) / image.factor**2
        return image


class DeferringBatchLoader(DatasetBatchLoader):
    _resident: np.ndarray | None = None

    def preload(self) -> None:
        """Without random crops, the data set becomes one array. With them, decoded images are cached."""
        samples, preprocessing, area = self.samples, self.preprocessing, self.augmentation.min_crop_area
        if not samples.threadsafe:
            return
        if (
            not area
            and not self.resizing
            and len(samples) * math.prod(preprocessing.shape) <= MAX_RESIDENT_BYTES
        ):
            with ThreadPoolExecutor(self.workers or get_thread_count()) as pool:
                chunks = np.array_split(np.arange(len(samples)), math.ceil(len(samples) / 64))
                self._resident = np.concatenate(
                    [*pool.map(lambda chunk: load_pixels(samples, chunk, preprocessing), chunks)]
                )
            self.workers = 0  # what is left to do takes less time than handing it to a thread
        elif area and not samples.in_memory:
            self.samples = replace(
                samples, store=_DecodedImageCache(samples, max(preprocessing.shape[1:]) / math.sqrt(area))
            )

    def _create_batch(
        self,
        samples: ImageDataset,
        global_indices: np.ndarray,
        preprocessing: Preprocessing,
        draws: AugmentationParameters,
        step: int,
        pool: ThreadPoolExecutor | None = None,
    ) -> Batch:
        indices = loaded = self.shard.select(global_indices)
        if not len(indices):
            return super()._create_batch(samples, global_indices, preprocessing, draws, step)
        batch, weight = Batch(_NO_INPUTS, samples.labels[indices], indices), None
        if self.augmentation.mixup:
            partners, weight = self.shard.select(global_indices[::-1]), draws.draw_mixup_lambda(step)
            batch = replace(batch, mixup_labels=samples.labels[partners], mixup_lambda=weight)
            loaded = np.concatenate([indices, partners])
        pixels, positions = self._resident, loaded
        if pixels is None:
            pixels, positions = (
                load_pixels(samples, loaded, preprocessing, draws, pool),
                np.arange(len(loaded)),
            )
        transforms = draws.encode(loaded, positions, preprocessing.height, preprocessing.width)
        return replace(
            batch,
            deferred=DeferredImages(pixels, transforms, preprocessing, pixels is self._resident, weight),
        )
