"""Running statistics of one SE block's gates, in memory that doesn't grow with the images."""

import numpy as np

CONSTANT_STD = 0.005
SATURATED_MARGIN = 0.02
FLAG_FRACTION = 0.5


class GateStatistics:
    """`limits` are the minimum and maximum gate values."""

    def __init__(self, name: str, classes: int, channels: int, limits: tuple[float, float] = (0, 1)) -> None:
        self.name, (self._low, self._high) = name, limits
        self._span = self._high - self._low if np.isfinite(limits).all() else 1
        self.counts = np.zeros(classes, np.int64)
        self._sums = np.zeros((classes, channels))
        self._squares = np.zeros(channels)
        self._extremes = np.zeros(channels)

    def add(self, gates: np.ndarray, labels: np.ndarray) -> None:
        gates = gates.astype(np.float64)
        np.add.at(self.counts, labels, 1)
        np.add.at(self._sums, labels, gates)
        self._squares += (gates**2).sum(axis=0)
        self._extremes += (
            np.minimum(gates - self._low, self._high - gates) < SATURATED_MARGIN * self._span
        ).sum(axis=0)

    @property
    def mean(self) -> np.ndarray:
        return self._sums.sum(axis=0) / self.counts.sum()

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self._squares / self.counts.sum() - self.mean**2, 0)

    @property
    def class_means(self) -> np.ndarray:
        """(classes, channels), with NaN for a class that had no image."""
        return self._sums / np.where(self.counts, self.counts, np.nan)[:, None]

    @property
    def class_dependence(self) -> float:
        """The fraction of the gates' variance that the class explains.

        This is omega squared. The plain ratio would be near 1 for many classes of few images each.
        """
        images, classes = self.counts.sum(), np.count_nonzero(self.counts)
        total = images * self.variance.sum()
        if images == classes or total < 1e-9 * images:
            return 0.0
        between = np.nansum(self.counts[:, None] * (self.class_means - self.mean) ** 2)
        within = (total - between) / (images - classes)
        return float(np.clip((between - (classes - 1) * within) / (total + within), 0, 1))

    @property
    def constant(self) -> np.ndarray:
        """The channels whose gate hardly depends on the image."""
        return np.flatnonzero(np.sqrt(self.variance) < CONSTANT_STD * self._span)

    @property
    def saturated(self) -> np.ndarray:
        """The channels whose gate is at a limit of its range for 95% of the images."""
        return np.flatnonzero(self._extremes >= 0.95 * self.counts.sum())

    @property
    def flags(self) -> list[str]:
        kinds = {"constant": self.constant, "saturated": self.saturated}
        return [kind for kind, channels in kinds.items() if len(channels) >= FLAG_FRACTION * len(self.mean)]
