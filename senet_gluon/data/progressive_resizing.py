"""Progressive resizing: early steps train on smaller images."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from senet_gluon.data.preprocessing import Preprocessing

# Fractions of the run at which the size increases. There are few, since each size is compiled.
_STAGE_BOUNDARIES = (0.3, 0.6, 0.85)
_MIN_SIDE = 16


@dataclass(frozen=True)
class ProgressiveResizing:
    """Sides grow by equal factors, from `first_size` times their full length."""

    full: Preprocessing
    first_size: float
    epochs: int

    def list_stages(self) -> list[Preprocessing]:
        fractions = [
            self.first_size ** (remaining / len(_STAGE_BOUNDARIES))
            for remaining in range(len(_STAGE_BOUNDARIES), 0, -1)
        ]
        height, width = self.full.height, self.full.width
        smaller = [
            replace(self.full, height=_scale_side(height, s), width=_scale_side(width, s)) for s in fractions
        ]
        return [*smaller, self.full]

    def get_preprocessing(self, epochs_done: float) -> Preprocessing:
        return self.list_stages()[bisect_right(_STAGE_BOUNDARIES, epochs_done / self.epochs)]


def _scale_side(side: int, fraction: float) -> int:
    """Strided layers round their maps up, so a side just over a multiple would be wasteful."""
    multiple = 32 if side >= 160 else 16 if side > 64 else 4
    return min(side, max(_MIN_SIDE, round(side * fraction / multiple) * multiple))
