"""The default recipes. docs/recipe.md gives the reasons."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal, get_args

import numpy as np

from senet_gluon.data.augmentation import Augmentation
from senet_gluon.data.dataset_probe import ProbeResult
from senet_gluon.data.scanning import DatasetStatistics
from senet_gluon.dataclass_fields import replace_fields
from senet_gluon.environment import log
from senet_gluon.equivalence import Precision
from senet_gluon.errors import SenetError

type Schedule = Literal["linear", "cosine", "step", "constant"]

DEFAULT_FIRST_SIZE = 0.3
PAPER_BATCH_SIZE = 1024
_FOCUS_MIN_PROBE_ACCURACY = 0.75
_FOCUS_MIN_SAMPLE_COUNT = 10_000


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    conv_rate: float = 0.25
    conv_decay: float = 0.2
    gate_rate: float = 0.0
    norm_rate: float = 1.0
    pretrained: bool = False
    warmup: float = 0.1
    label_smoothing: float = 0.1
    flip: bool = True
    shift: int = 0
    erase: int = 0
    min_crop_area: float | None = None
    mixup: float = 0.0
    cutmix: float = 0.0
    rotation: float = 0.0
    color_jitter: float = 0.0
    schedule: Schedule = "linear"
    ema: float = 0.0  # the decay of the weights' moving average
    focus: int = 1
    first_size: float = 1.0
    optimizer: str = "muon"
    head_first: bool = False
    freeze: Sequence[str] = ()
    fixed_statistics: bool = False  # of every BatchNorm, and not only of frozen ones
    interpolate: bool = False  # between the starting weights and the trained ones
    early_stopping: bool = False  # if the epochs gain nothing over the linear probe
    precision: Precision = "float32"
    class_weight: str | Mapping[str, float] | Sequence[float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_weight", _parse_class_weights(self.class_weight))
        object.__setattr__(
            self, "freeze", self.freeze.split(",") if isinstance(self.freeze, str) else list(self.freeze)
        )
        positive = ["batch_size", "lr", "norm_rate", "focus"]
        if self.epochs or not self.head_first:  # a head alone is fitted without any epoch
            positive.append("epochs")
        for name in positive:
            if not 0 < getattr(self, name) < np.inf:
                raise SenetError(f"{name} must be above 0; got {getattr(self, name)}.")
        for name in ("momentum", "warmup", "label_smoothing", "ema", "color_jitter"):
            if not 0 <= getattr(self, name) < 1:
                raise SenetError(f"{name} must be at least 0 and below 1; got {getattr(self, name)}.")
        for name in (
            "weight_decay",
            "conv_rate",
            "conv_decay",
            "gate_rate",
            "shift",
            "erase",
            "mixup",
            "cutmix",
            "rotation",
        ):
            if not getattr(self, name) >= 0:
                raise SenetError(f"{name} can't be negative; got {getattr(self, name)}.")
        if not 0 <= (self.min_crop_area or 0) <= 1:
            raise SenetError(f"min_crop_area must be from 0 to 1; got {self.min_crop_area}.")
        if self.schedule not in get_args(Schedule.__value__):
            raise SenetError(f"Unknown schedule {self.schedule!r}. Use linear, cosine, step or constant.")
        if not 0 < self.first_size <= 1:
            raise SenetError(f"first_size must be above 0 and at most 1; got {self.first_size}.")

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(**{field.name: getattr(self, field.name) for field in fields(Augmentation)})

    def get_learning_rate(self, step: int, steps: int) -> float:
        """Linear warmup to `lr`, then the schedule, both taken at the middle of the step."""
        progress = (step + 0.5) / steps
        if self.schedule == "linear" or progress < self.warmup:
            return float(np.interp(progress, [0, self.warmup, 1], [0, self.lr, 0]))
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2
        return self.lr * 0.1 ** (progress // 0.3) if self.schedule == "step" else self.lr


def _parse_class_weights(
    given: str | Mapping[str, float] | Sequence[float] | None,
) -> str | dict[str, float] | list[float] | None:
    """In a form that run.json can hold. Text is "balanced", or like "cat=2,dog=0.5"."""
    try:
        if given is None or (isinstance(given, str) and given == "balanced"):
            return given
        if isinstance(given, str):
            return {
                name.strip(): float(weight) for name, weight in (p.rsplit("=", 1) for p in given.split(","))
            }
        if isinstance(given, Mapping):
            return {str(name): float(weight) for name, weight in given.items()}
        return [float(weight) for weight in given]
    except (TypeError, ValueError) as error:
        raise SenetError(
            f"class_weight must be balanced, or weights such as cat=2,dog=1; got {given!r}."
        ) from error


def get_paper_defaults(is_small: bool, batch_size: int) -> dict[str, object]:
    """The recipe of arXiv 1709.01507. docs/experiments.md gives the source of each value."""
    augmentation = {"shift": 4, "min_crop_area": None} if is_small else {"shift": 0, "min_crop_area": 0.08}
    return augmentation | {
        "optimizer": "sgd",
        "epochs": 100,
        "batch_size": batch_size,
        "lr": 0.6 * batch_size / PAPER_BATCH_SIZE,
        "momentum": 0.9,
        "weight_decay": 1e-4,
        "schedule": "step",
        "warmup": 0.0,
        "label_smoothing": 0.0,
        "flip": True,
        "focus": 1,
        "first_size": 1.0,
    }


def get_last_stage_defaults(count: int, has_optimizer: bool = False) -> dict[str, object]:
    """For a large pretrained network: with no augmentation, the frozen layers' maps can be kept."""
    choices: dict[str, object] = {
        "head_first": True,
        "freeze": ["early"],
        "fixed_statistics": True,
        "epochs": max(2, min(10, math.ceil(2000 / count))),
        "batch_size": 32,
        "flip": False,
        "shift": 0,
        "min_crop_area": None,
    }
    return choices if has_optimizer else choices | {"optimizer": "adam", "lr": 3e-4, "weight_decay": 0.0}


def choose_recipe(
    count: int,
    statistics: DatasetStatistics,
    run_probe: Callable[[], ProbeResult],
    fine_tune: bool,
    choices: Mapping[str, object],
) -> Recipe:
    """The default for this data, with the user's choices on top. `run_probe` probes the images."""
    # Small sets need more passes, though fewer steps.
    epochs = round(7 * (60_000 / count) ** (1 / 3))
    if statistics.small or (statistics.tensors and len(statistics.tensors.shape) != 3):
        recipe = Recipe(max(12, epochs), 128 if count >= 4000 else 32)
        # Most images of a large, easy set are learned in one pass, and needn't be shown often.
        may_focus = count >= _FOCUS_MIN_SAMPLE_COUNT and not fine_tune and choices.get("focus") != 1
        if (
            may_focus
            and not {"focus", "epochs"} <= choices.keys()
            and run_probe().accuracy >= _FOCUS_MIN_PROBE_ACCURACY
        ):
            recipe = replace(recipe, epochs=max(5, epochs * 5 // 7), focus=4)
    else:
        area = 0.08 if count >= 100_000 else 0.35
        recipe = Recipe(max(30, epochs), 64 if count >= 10_000 else 32, min_crop_area=area)
        if not fine_tune and choices.get("first_size") != 1:  # such epochs cost a third, and teach less
            recipe = replace(recipe, first_size=DEFAULT_FIRST_SIZE, epochs=recipe.epochs * 3 // 2)
    if not fine_tune:
        recipe = replace(recipe, gate_rate=10, norm_rate=8)
    if "flip" not in choices:
        recipe = replace(recipe, flip=run_probe().is_flip_safe)
        log.info(
            "Flips are %s: the probe model scores %.0f%%, and %.0f%% with flip-invariant features.",
            "on" if recipe.flip else "off",
            100 * run_probe().accuracy,
            100 * run_probe().flip_invariant_accuracy,
        )
    if fine_tune:
        epochs = max(3, min(30, math.ceil(3000 / count)))  # the new head needs about a hundred steps
        recipe = replace(recipe, epochs=epochs, batch_size=32, lr=0.02, conv_decay=0.02, pretrained=True)
        recipe = replace(recipe, gate_rate=0.1)  # at the plain rate, some images' maps blow up
    recipe = replace_fields(recipe, choices)
    if "conv_decay" not in choices:  # the same total decay, however long the run
        steps = recipe.epochs * count / recipe.batch_size
        recipe = replace(recipe, conv_decay=round(min(recipe.conv_decay, 600 / max(steps, 1)), 4))
    # A long run sees each small image often enough to memorize it.
    if statistics.small and recipe.epochs * recipe.focus >= 12 and "shift" not in choices:
        recipe = replace(
            recipe,
            shift=max(1, round(min(statistics.width, statistics.height) / 28))
            * (2 if statistics.color else 1),
        )
    return recipe
