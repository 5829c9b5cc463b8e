"""Samplers choose the indices of each batch. They read no images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from senet_gluon.data.augmentation import RandomStream

_HARD_SAMPLE_ERROR = 0.2  # round_count is at most sample_count // (samples with a larger error)
_ERROR_FLOOR = 0.02  # added to each error, so that every sample has a chance to be drawn


@dataclass(frozen=True)
class Round:
    """Consecutive batches whose indices don't depend on each other's results. Usually a whole epoch."""

    key: int  # takes the place of the epoch in the augmentation's random streams
    index_batches: list[np.ndarray]
    start: int = 0  # the batches before this one were trained on before a resume
    disables_shift_and_erase: bool = False


def split_into_batches(order: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """The short batch goes first, so that an epoch doesn't end on noisy BatchNorm statistics."""
    first = len(order) % batch_size or batch_size
    return np.split(order, range(first, len(order), batch_size))


class Sampler:
    """Each index once in each epoch: shuffled, or sequential if `seed` is None."""

    def __init__(self, sample_count: int, batch_size: int, seed: int | None = None) -> None:
        self.sample_count, self.batch_size, self.seed = sample_count, batch_size, seed
        self.batch_count = math.ceil(sample_count / batch_size)
        self.state: dict[str, np.ndarray] = {}  # arrays that checkpoints store, and restore in place

    def iterate_rounds(self, epoch: int = 0, start: int = 0) -> Iterator[Round]:
        order = np.arange(self.sample_count)
        if self.seed is not None:
            order = np.random.default_rng([self.seed, RandomStream.ORDER, epoch]).permutation(order)
        yield Round(epoch, split_into_batches(order, self.batch_size), start)

    def update_errors(self, indices: np.ndarray, errors: np.ndarray) -> None:
        """Must be called for every batch of a round before the next round is requested."""


class HardExampleSampler(Sampler):
    """An epoch of the usual length, in up to `max_round_count` rounds that sample in proportion to error.

    A sample's error is the shortfall of its true class's probability when it was last trained on.
    """

    def __init__(
        self, sample_count: int, batch_size: int, seed: int, max_round_count: int, epochs: int
    ) -> None:
        super().__init__(sample_count, batch_size)
        self._seed, self._max_round_count, self._epochs = seed, max_round_count, epochs
        # The rows are the current errors, and the errors at the start of the round and of the epoch.
        self.state["focus/errors"] = self.errors = np.ones((3, sample_count), np.float32)

    def update_errors(self, indices: np.ndarray, errors: np.ndarray) -> None:
        self.errors[0, indices] = errors

    def iterate_rounds(self, epoch: int = 0, start: int = 0) -> Iterator[Round]:
        current, at_round_start, at_epoch_start = self.errors
        if start == 0:
            at_epoch_start[:] = current
        hard_count = max(1, int(np.sum(at_epoch_start > _HARD_SAMPLE_ERROR)))
        is_last = 0 < epoch == self._epochs - 1  # it stays close to the test distribution
        round_count = min(2 if is_last else self._max_round_count, self.sample_count // hard_count)
        sizes = np.array([*map(len, split_into_batches(np.arange(self.sample_count), self.batch_size))])
        for number, steps in enumerate(np.array_split(np.arange(len(sizes)), min(round_count, len(sizes)))):
            if start > steps[-1]:
                continue
            if start <= steps[0]:
                at_round_start[:] = current
            key = epoch * (self._max_round_count | 1) + number  # an odd stride keeps flips alternating
            generator = np.random.default_rng([self._seed, RandomStream.FOCUS, key])
            ranking = np.argsort(generator.random(self.sample_count) / (at_round_start + _ERROR_FLOOR))
            order = generator.permutation(ranking[: sizes[steps].sum()])
            yield Round(key, split_into_batches(order, self.batch_size), max(0, start - steps[0]), is_last)
