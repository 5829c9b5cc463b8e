"""Activation statistics for int8 calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from senet_gluon.backends.runners import Runner
from senet_gluon.graph.ir import Node

_SAMPLE_SIZE = 16_384  # values of each map in each batch


@dataclass
class ActivationObserver:
    """Statistics of one feature map. The lists have an entry for each batch."""

    values: list[np.ndarray] = field(default_factory=list)  # a sample
    means: list[np.ndarray] = field(default_factory=list)  # by channel
    signed: bool = False

    def update(self, maps: np.ndarray) -> None:
        planes = maps.reshape(*maps.shape[:2], -1)
        self.signed |= bool(maps.min() < 0)
        self.means.append(planes.mean(axis=(0, 2)))
        self.values.append(
            maps.ravel()[np.random.default_rng(len(self.values)).integers(maps.size, size=_SAMPLE_SIZE)]
        )

    @property
    def mean(self) -> np.ndarray:
        return np.mean(self.means, axis=0)

    def compute_limits(self, levels: int) -> tuple[float, float]:
        """The range with the least squared error, from clipping and from rounding to so many levels."""
        values = np.concatenate(self.values)
        low, high = min(values.min(), 0), max(values.max(), 1e-6)
        fractions = np.linspace(0.4, 1, 13)
        rounding = np.count_nonzero(values) * ((high - low) * fractions / levels) ** 2 / 12
        tails = values[(values < fractions[0] * low) | (values > fractions[0] * high)]
        clipping = [
            np.square(tails - tails.clip(fraction * low, fraction * high)).sum() for fraction in fractions
        ]
        fraction = fractions[np.argmin(rounding + clipping)]
        return float(fraction * low), float(fraction * high)


def calibrate(
    run: Runner, maps: Sequence[Node], batches: Sequence[np.ndarray]
) -> dict[str, ActivationObserver]:
    """`run` gives the values of `maps`."""
    observers = {node.name: ActivationObserver() for node in maps}
    for batch in batches:
        for node, values in zip(maps, run(batch)):
            observers[node.name].update(values)
    return observers


def correct_bias(
    weight: np.ndarray, bias: np.ndarray, observers: ActivationObserver, levels: int
) -> np.ndarray:
    """Rounding the weights shifts each filter's mean output. This bias undoes that."""
    step = np.maximum(abs(weight).max(axis=(1, 2, 3), keepdims=True), 1e-30) / levels
    error = (np.round(weight / step) * step - weight).sum(axis=(2, 3))
    by_group = observers.mean.reshape(-1, weight.shape[1])
    return bias - (error * np.repeat(by_group, len(weight) // len(by_group), axis=0)).sum(axis=1)
