"""The state of a run, and the operations of the loop on it. Nothing here imports MXNet."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from senet_gluon.backends.process_group import ProcessGroup
from senet_gluon.backends.protocol import TrainingBackend, TrainingBatch, select_average
from senet_gluon.classifier.metrics import Metrics, create_metrics
from senet_gluon.data.loaders import Batch, BatchLoader
from senet_gluon.data.splits import DatasetSplits
from senet_gluon.errors import SenetError
from senet_gluon.objective import Objective
from senet_gluon.training.checkpoints import RunningTotals, TrainingProgress
from senet_gluon.training.recipe import Recipe
from senet_gluon.training.run_directory import History

if TYPE_CHECKING:
    from senet_gluon.runtime import gluon

_FINITE_CHECK_INTERVAL = 10  # steps; a check costs a twentieth of a small network's step


class Predictions(NamedTuple):
    logits: np.ndarray
    labels: np.ndarray

    def compute_metrics(self, class_names: list[str], objective: Objective) -> Metrics:
        metrics = create_metrics(class_names, objective)
        for start in range(0, len(self.logits), 1024):
            metrics.add(self.logits[start : start + 1024], self.labels[start : start + 1024])
        return metrics

    def compute_sample_scores(self, objective: Objective) -> np.ndarray:
        return objective.compute_sample_scores(
            self.logits, objective.create_targets(self.labels, self.logits.shape[1])
        )


def predict_dataset(
    predict: Callable[[Batch], np.ndarray],
    loader: BatchLoader,
    group: ProcessGroup,
    max_count: float = math.inf,
) -> Predictions:
    """Stops after the batch with which all ranks together reach `max_count` samples."""
    results, count = [], 0
    for batch in loader.iterate_batches():
        results.append((predict(batch), batch.labels))
        if (count := count + len(batch.labels)) * group.shard.size >= max_count:
            break
    return Predictions(*(group.gather(np.concatenate(arrays)) for arrays in zip(*results)))


@dataclass
class TrainingState:
    """The `run` of callbacks, which may read `net`, `trainer`, `step`, `epoch`, `loss` and `history`."""

    backend: TrainingBackend
    recipe: Recipe
    data: DatasetSplits
    class_names: list[str]
    loader: BatchLoader
    validation_loader: BatchLoader | None
    process_group: ProcessGroup
    class_weights: np.ndarray | None = None
    takes_class_indices: bool = False
    predict_on_runtime: Callable[[BatchLoader], Predictions] | None = None  # else the backend validates
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    epoch: int = 0  # counted from 1
    loss: float = 0.0  # the mean over the last collected batch
    validation: Predictions | None = None  # of the latest epoch
    stopped_early: bool = False
    clock: float = 0.0
    pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)
    _finite_check_step: int = 0

    @property
    def net(self) -> "gluon.Block":
        return self.backend.get_block()

    @property
    def trainer(self) -> "gluon.Trainer":
        return self.backend.get_trainer()

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def history(self) -> History:
        return self.progress.history

    def enqueue_step(self, batch: Batch) -> None:
        objective, class_count = self.data.objective, len(self.class_names)
        one_hot = mixed = objective.create_targets(batch.labels, class_count)
        if batch.mixup_labels is not None:
            partners = objective.create_targets(batch.mixup_labels, class_count)
            mixed = batch.mixup_lambda * one_hot + (1 - batch.mixup_lambda) * partners
        weights = (
            None if self.class_weights is None else objective.compute_loss_weights(mixed, self.class_weights)
        )
        targets = objective.smooth_labels(mixed, self.recipe.label_smoothing)
        rate = self.recipe.get_learning_rate(self.step, self.recipe.epochs * self.loader.sampler.batch_count)
        loss_targets = batch.labels if self.takes_class_indices else targets
        self.backend.run_step(TrainingBatch(batch.network_inputs, loss_targets, weights), rate, self.step)
        self.pending.append((batch.indices, one_hot, targets))
        self.progress.step += 1
        if decay := self.recipe.ema:  # with Adam's bias correction, so the initial weights have no part in it
            self.backend.update_average((1 - decay) / (1 - decay**self.step))

    def collect_steps(self) -> None:
        """Wait for the pending steps, and update the totals and the sampler with their outputs."""
        objective, group, outputs = (
            self.data.objective,
            self.process_group,
            self.backend.collect_step_outputs(),
        )
        rows = []
        for (indices, one_hot, targets), (logits, loss) in zip(self.pending, outputs, strict=True):
            rows.append([len(logits), objective.compute_sample_scores(logits, one_hot).sum(), loss])
            if self.loader.sampler.state:
                errors = objective.compute_sample_errors(logits, targets, one_hot)
                self.loader.sampler.update_errors(group.gather(indices), group.gather(errors))
        self.pending.clear()
        for row in group.sum(np.array(rows, float)):
            self.progress.sums = RunningTotals(*np.add(self.progress.sums, row).tolist())
            self.loss = float(row[2] / row[0])
        self.clock, previous = time.monotonic(), self.clock
        self.progress.seconds += self.clock - previous
        if self.step >= self._finite_check_step + _FINITE_CHECK_INTERVAL or not np.isfinite(self.loss):
            self.check_finite()

    def finish_epoch(self) -> None:
        self.backend.average_running_statistics()
        self.check_finite()
        count, correct_count, loss = self.progress.sums
        speed = count / self.progress.seconds
        self.history.append(
            {
                "epoch": self.epoch,
                "train_loss": loss / count,
                f"train_{self.data.objective.metric}": correct_count / count,
                "images_per_second": speed,
            }
        )
        self.progress.sums, self.progress.seconds = RunningTotals(), 0.0
        self.validate()

    def load_average(self) -> None:
        """Replace the parameters with their moving average, and validate those."""
        state = self.backend.get_state()
        average = select_average(state)
        for name, values in self.process_group.run_and_broadcast(lambda: average).items():
            state |= {f"weight/{name}": values, f"replicas/{name}": values[None]}
        self.backend.load_state(state, self.step)
        self.validate()

    def validate(self) -> None:
        if self.validation_loader:
            self.validation = (self.predict_on_runtime or self._predict_on_backend)(self.validation_loader)
            record_validation(
                self.history, self.validation.compute_metrics(self.class_names, self.data.objective)
            )

    def _predict_on_backend(self, loader: BatchLoader) -> Predictions:
        return predict_dataset(
            lambda batch: self.backend.predict_logits(batch.network_inputs), loader, self.process_group
        )

    def check_finite(self) -> None:
        self._finite_check_step = self.step
        if self.process_group.any(not self.backend.has_finite_parameters()):
            raise SenetError(
                f"The weights are no longer finite at step {self.step}. Likely causes: a learning rate "
                f"that is too high (--lr is {self.recipe.lr:g}), or NaN in the inputs. "
                "Earlier checkpoints are untouched."
            )


def record_validation(history: History, metrics: Metrics) -> None:
    history[-1] |= {f"val_{name}": value for name, value in metrics.get_summary().items()}
