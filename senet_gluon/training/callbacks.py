"""User callbacks, and the progress log."""

from collections.abc import Callable, Sequence
from datetime import timedelta

import numpy as np

from senet_gluon.environment import create_progress_bar, log
from senet_gluon.errors import SenetError
from senet_gluon.training.state import TrainingState

type Hook = Callable[[TrainingState], bool | None]


class Callback:
    """Override either method. One that returns True ends the run, which then keeps its model as usual."""

    def after_step(self, run: TrainingState) -> bool | None:
        return None

    def after_epoch(self, run: TrainingState) -> bool | None:
        return None


type UserCallback = Callback | Hook


def select_hooks(callbacks: Sequence[UserCallback], event: str) -> list[Hook]:
    """The callbacks' overridden `event` methods. A plain function counts as `after_epoch`."""
    hooks = []
    for callback in callbacks:
        if hasattr(callback, "after_step") or hasattr(callback, "after_epoch"):
            method = getattr(callback, event, None)
            if method and getattr(method, "__func__", None) is not getattr(Callback, event):
                hooks.append(method)
        elif not callable(callback):
            raise SenetError(
                "A callback is a function, or an object with after_step(run) or after_epoch(run)."
            )
        elif event == "after_epoch":
            hooks.append(callback)
    return hooks


def run_hooks(hooks: Sequence[Hook], run: TrainingState) -> bool:
    """Whether any hook on any rank requests a stop."""
    results = [hook(run) for hook in hooks]
    return bool(hooks) and run.process_group.any(
        any(result is True or result is np.True_ for result in results)
    )


class ProgressLog:
    """A progress bar within each epoch, and a log line after it."""

    def __init__(self, run: TrainingState) -> None:
        self._run, self._epoch_size = run, len(run.loader.samples)
        self.bar = create_progress_bar(
            run.recipe.epochs * self._epoch_size, "training", self._count_samples()
        )

    def _count_samples(self) -> int:
        return len(self._run.history) * self._epoch_size + int(self._run.progress.sums.images)

    def update(self) -> None:
        run, totals = self._run, self._run.progress.sums
        self.bar.set_description_str(f"epoch {run.epoch}/{run.recipe.epochs}", refresh=False)
        self.bar.set_postfix_str(f"loss {totals.loss / totals.images:.3f}", refresh=False)
        self.bar.update(self._count_samples() - self.bar.n)

    def log_epoch(self) -> None:
        row, epochs = self._run.history[-1], self._run.recipe.epochs
        split, speed = (
            "training" if self._run.data.val_was_trained_on else "validation",
            row["images_per_second"],
        )
        objective = self._run.data.objective
        value = row.get(f"val_{objective.metric}")
        score = "" if value is None else f", {split} {objective.metric_title} {value:.2%}"
        remaining = timedelta(seconds=round((epochs - row["epoch"]) * self._epoch_size / speed))
        log.info(
            "Epoch %d/%d: loss %.3f%s, %.0f images/s, %s left",
            row["epoch"],
            epochs,
            row["train_loss"],
            score,
            speed,
            remaining,
        )
