"""Loaders turn a sampler's indices into batches of network inputs, for one rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from senet_gluon.data.augmentation import Augmentation, AugmentationParameters
from senet_gluon.data.deferred_images import DeferredImages, NetworkInputs
from senet_gluon.data.gluon_loader import LoaderDataset
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.preprocessing import Preprocessing
from senet_gluon.data.progressive_resizing import ProgressiveResizing
from senet_gluon.data.samplers import Round, Sampler
from senet_gluon.data.transforms import Transform, apply_transform
from senet_gluon.environment import get_thread_count
from senet_gluon.parallel import ordered_map


@dataclass(frozen=True)
class Batch:
    """This rank's shard of a batch, which may be empty."""

    inputs: np.ndarray  # float32 NCHW; empty if `deferred` is set
    labels: np.ndarray
    indices: np.ndarray
    mixup_labels: np.ndarray | None = None
    mixup_lambda: float = 1.0
    deferred: DeferredImages | None = None

    @property
    def network_inputs(self) -> NetworkInputs:
        return self.deferred or self.inputs


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def select(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.size == 1 else np.array_split(indices, self.size)[self.rank]


def load_network_inputs(
    samples: ImageDataset,
    indices: np.ndarray,
    preprocessing: Preprocessing,
    draws: AugmentationParameters | None = None,
    pool: ThreadPoolExecutor | None = None,
    transform: Transform | None = None,
) -> np.ndarray:
    """Some samples as normalized float32, channels first."""
    if not len(indices):
        return np.zeros((0, *preprocessing.shape), np.float32)
    if samples.tensors:
        tensors = np.stack(
            [preprocessing.load_tensor(samples.get_source(i), samples.get_name(i)) for i in indices]
        )
        return preprocessing.normalize_tensors(apply_transform(transform, tensors) if transform else tensors)

    pixels = load_pixels(samples, indices, preprocessing, draws, pool)
    pixels = apply_transform(transform, pixels) if transform else pixels
    return preprocessing.normalise(draws.apply(pixels, indices) if draws else pixels)


def load_pixels(
    samples: ImageDataset,
    indices: np.ndarray,
    preprocessing: Preprocessing,
    draws: AugmentationParameters | None = None,
    pool: ThreadPoolExecutor | None = None,
) -> np.ndarray:
    """Some images, cropped and resized, as uint8 NHWC."""
    crop = bool(draws and draws.augmentation.min_crop_area)

    def load(index: int) -> np.ndarray:
        choose_box = (
            partial(draws.draw_crop_box, index, aspect=preprocessing.aspect) if draws and crop else None
        )
        return preprocessing.load_image(samples.get_source(index), samples.get_name(index), choose_box)

    store = samples.store
    if isinstance(store, np.ndarray) and preprocessing.is_identity_for(store[0]) and not crop:
        return store[samples.keys[indices]]
    return np.stack(list((pool.map if pool else map)(load, indices.tolist())))


class BatchLoader(ABC):
    samples: ImageDataset
    sampler: Sampler

    @abstractmethod
    def load_round(self, sampled: Round) -> Iterator[Batch]: ...

    def iterate_batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        for sampled in self.sampler.iterate_rounds(epoch, start):
            yield from self.load_round(sampled)


@dataclass
class DatasetBatchLoader(BatchLoader):
    """`seed_transforms(epoch, step)` runs before the user's transforms, which use global generators."""

    samples: ImageDataset
    preprocessing: Preprocessing
    sampler: Sampler
    augmentation: Augmentation = Augmentation()
    seed: int = 0
    shard: Shard = Shard()
    workers: int | None = None
    seed_transforms: Callable[[int, int], None] = lambda epoch, step: None
    resizing: ProgressiveResizing | None = None
    transform: Transform | None = None

    @property
    def uses_global_generators(self) -> bool:
        return not self.samples.threadsafe or self.transform is not None

    def load_round(self, sampled: Round) -> Iterator[Batch]:
        augmentation = self.augmentation
        if sampled.disables_shift_and_erase:
            augmentation = replace(augmentation, shift=0, erase=0)
        draws = AugmentationParameters(augmentation, len(self.samples), self.seed, sampled.key)
        workers = (get_thread_count() if self.workers is None else self.workers) * self.samples.threadsafe
        with ThreadPoolExecutor(workers or 1) as pool:

            def load_batch(numbered: tuple[int, np.ndarray]) -> Batch:
                step, indices = numbered
                if self.uses_global_generators:
                    self.seed_transforms(sampled.key, step)
                preprocessing = self.preprocessing
                if self.resizing:
                    progress = sampled.key + (step + 1) / self.sampler.batch_count
                    preprocessing = self.resizing.get_preprocessing(progress)
                return self._create_batch(
                    self.samples, indices, preprocessing, draws, step, pool if workers > 1 else None
                )

            # Two batches are in flight, so that decoding continues while one is being normalized.
            remaining = islice(enumerate(sampled.index_batches), sampled.start, None)
            yield from ordered_map(
                load_batch, remaining, 0 if self.uses_global_generators else min(2, workers)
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
        indices = self.shard.select(global_indices)
        inputs = load_network_inputs(samples, indices, preprocessing, draws, pool, self.transform)
        if not (self.augmentation.mixup or self.augmentation.cutmix):
            return Batch(inputs, samples.labels[indices], indices)
        partners = self.shard.select(global_indices[::-1])
        others = (
            inputs[::-1]
            if self.shard.size == 1
            else load_network_inputs(samples, partners, preprocessing, draws, pool, self.transform)
        )
        mixed, weight = draws.mix(inputs, others, step)
        return Batch(mixed, samples.labels[indices], indices, samples.labels[partners], weight)


class GluonLoaderAdapter(DatasetBatchLoader):
    """A Gluon DataLoader's own batches. The sampler only counts them."""

    samples: LoaderDataset

    def load_round(self, sampled: Round) -> Iterator[Batch]:
        batches = self.samples.iterate_batches()
        draws = AugmentationParameters(self.augmentation, 0, self.seed, sampled.key)
        for step in range(self.sampler.batch_count):
            self.seed_transforms(sampled.key, step)
            samples = next(batches, None)  # skipped batches are loaded too, to replay the shuffle
            if samples is not None and step >= sampled.start:
                yield self._create_batch(samples, np.arange(len(samples)), self.preprocessing, draws, step)


def iterate_sequential_batches(
    samples: ImageDataset, preprocessing: Preprocessing, batch_size: int
) -> Iterator[Batch]:
    return DatasetBatchLoader(samples, preprocessing, Sampler(len(samples), batch_size)).iterate_batches()
