"""Scores, summed batch by batch."""

from collections import Counter

import numpy as np

from senet_gluon.classifier.regression_metrics import RegressionMetrics
from senet_gluon.classifier.scores import ClassScores, Scores
from senet_gluon.objective import Objective, Regression

MAX_CONFUSION_CLASS_COUNT = 2000
_BINS = 15


class MetricAccumulator:
    def __init__(self, labels: list[str], objective: Objective) -> None:
        self.labels, self.objective = labels, objective
        self.count = self._top1 = self._top5 = 0
        self._loss = 0.0
        self._true_counts, self._predicted_counts, self._correct_counts = np.zeros((3, len(labels)), np.int64)
        self.confusion_counts: Counter[tuple[int, int]] = Counter()  # (true class, predicted class)
        self._overconfidence, self._decisions = np.zeros(_BINS), 0

    def add(self, logits: np.ndarray, labels: np.ndarray) -> None:
        objective = self.objective
        targets = objective.create_targets(labels, len(self.labels))
        true, predicted = targets > 0, objective.predict_classes(logits)
        self.count += len(logits)
        self._top1 += int(objective.compute_correct(logits, targets).sum())
        self._top5 += int(objective.compute_correct(logits, targets, top=5).sum())
        self._loss += float(objective.compute_losses(logits, targets).sum())
        self._true_counts += true.sum(axis=0)
        self._predicted_counts += predicted.sum(axis=0)
        self._correct_counts += (true & predicted).sum(axis=0)
        for row in np.flatnonzero((true != predicted).any(axis=1)):
            missed, wrong = (
                np.flatnonzero(true[row] > predicted[row]),
                np.flatnonzero(true[row] < predicted[row]),
            )
            self.confusion_counts.update((a, b) for a in missed.tolist() for b in wrong.tolist())
        confidence, is_correct = objective.compute_confidences(logits, targets)
        bins = np.nan_to_num(confidence * _BINS).astype(int).clip(0, _BINS - 1)
        self._overconfidence += np.bincount(bins, confidence - is_correct, _BINS)
        self._decisions += len(confidence)

    def get_summary(self) -> dict[str, float]:
        """What training records for each epoch."""
        count = self.count
        return {
            "top1": self._top1 / count,
            "top5": self._top5 / count,
            "loss": self._loss / count,
            "count": count,
        }

    @property
    def calibration_error(self) -> float:
        return float(abs(self._overconfidence).sum() / self._decisions)

    def compute_confusion(self, classes: np.ndarray) -> np.ndarray:
        matrix, row_by_class = (
            np.diag(self._correct_counts[classes]),
            {number: index for index, number in enumerate(classes)},
        )
        for (true_indices, predicted), count in self.confusion_counts.items():
            if true_indices in row_by_class and predicted in row_by_class:
                matrix[row_by_class[true_indices], row_by_class[predicted]] = count
        return matrix

    def compute_scores(
        self, skipped: int = 0, trained_on: int = 0, is_training_accuracy: bool | None = False
    ) -> Scores:
        recall, precision = (
            self._correct_counts / np.maximum(self._true_counts, 1),
            self._correct_counts / np.maximum(self._predicted_counts, 1),
        )
        rows = zip(self.labels, precision.tolist(), recall.tolist(), self._true_counts.tolist())
        summary, classes = self.get_summary(), np.arange(len(self.labels))
        return Scores(
            top1=summary["top1"],
            top5=summary["top5"],
            loss=summary["loss"],
            count=self.count,
            balanced_top1=float(recall.sum() / max(int(np.count_nonzero(self._true_counts)), 1)),
            f1=float(
                2
                * self._correct_counts.sum()
                / max(int(self._true_counts.sum() + self._predicted_counts.sum()), 1)
            ),
            calibration_error=self.calibration_error,
            per_class={label: ClassScores(precision=p, recall=r, count=n) for label, p, r, n in rows},
            confusion=self.compute_confusion(classes).tolist()
            if len(classes) <= MAX_CONFUSION_CLASS_COUNT
            else None,
            skipped=skipped,
            trained_on=trained_on,
            is_training_accuracy=is_training_accuracy,
        )


type Metrics = MetricAccumulator | RegressionMetrics


def create_metrics(labels: list[str], objective: Objective) -> Metrics:
    return (
        RegressionMetrics(labels, objective)
        if isinstance(objective, Regression)
        else MetricAccumulator(labels, objective)
    )


def describe_lowest_recalls(scores: Scores, max_count: int = 3) -> str:
    """A line that names the classes with the lowest recall, or "" if every recall is 1."""
    weak = [
        (each["recall"], label, each["count"]) for label, each in scores["per_class"].items() if each["count"]
    ]
    named = [
        f"{label} {recall:.0%} of {count}" for recall, label, count in sorted(weak)[:max_count] if recall < 1
    ]
    return f"Weakest classes, by recall: {', '.join(named)}" if named else ""
