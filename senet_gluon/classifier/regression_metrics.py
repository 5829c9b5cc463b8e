"""The scores of a regression, in the targets' units."""

import numpy as np

from senet_gluon.classifier.scores import Scores, TargetScores
from senet_gluon.objective import Regression


class RegressionMetrics:
    """With several targets, each overall score is the mean of theirs."""

    def __init__(self, labels: list[str], objective: Regression) -> None:
        self.labels, self._objective, self.count = labels, objective, 0
        self._batches: list[np.ndarray] = []

    def add(self, outputs: np.ndarray, labels: np.ndarray) -> None:
        self._batches.append(np.stack([labels, outputs * self._objective.std + self._objective.mean]))
        self.count += len(labels)

    def get_values(self) -> np.ndarray:
        """The true and the predicted values, as (2, samples, targets)."""
        return np.concatenate(self._batches, axis=1)

    def _compute_target_scores(self) -> np.ndarray:
        true, predicted = self.get_values()
        squared_error, variance = np.square(predicted - true).mean(axis=0), true.var(axis=0)
        r2 = np.where(
            variance > 0, 1 - squared_error / np.where(variance > 0, variance, 1), squared_error == 0
        )
        return np.stack([abs(predicted - true).mean(axis=0), np.sqrt(squared_error), r2])

    def get_summary(self) -> dict[str, float]:
        scores = self._compute_target_scores()
        loss = float(np.square(scores[1] / self._objective.std).sum() / 2)
        return dict(zip(("mae", "rmse", "r2"), scores.mean(axis=1).tolist())) | {
            "loss": loss,
            "count": self.count,
        }

    def compute_scores(
        self, skipped: int = 0, trained_on: int = 0, is_training_accuracy: bool | None = False
    ) -> Scores:
        scores = self._compute_target_scores()
        mae, rmse, r2 = scores.mean(axis=1).tolist()
        per_target = {
            name: TargetScores(mae=a, rmse=b, r2=c) for name, (a, b, c) in zip(self.labels, scores.T.tolist())
        }
        return Scores(
            mae=mae,
            rmse=rmse,
            r2=r2,
            per_target=per_target,
            count=self.count,
            skipped=skipped,
            trained_on=trained_on,
            is_training_accuracy=is_training_accuracy,
        )
