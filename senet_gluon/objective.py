"""The single-label, multi-label and regression objectives: targets, losses and predictions, in NumPy."""

from abc import ABC, abstractmethod
from typing import Literal, NoReturn

import numpy as np

from senet_gluon.errors import SenetError

ObjectiveName = Literal["single_label", "multi_label", "regression"]


MIN_PROBABILITY = 1e-30  # keeps the logarithm of a softmax output finite


class Objective(ABC):
    """`targets`, `logits` and `probabilities` are all (images, classes)."""

    name: ObjectiveName
    has_classes = True
    metric = "top1"  # the mean of `compute_sample_scores`
    metric_title = "accuracy"
    prediction_keys: tuple[str, ...] = ("path", "labels", "probabilities")  # printed by `predict --json`
    unsupported_output_operators: tuple[str, ...] = ()  # last layers that would hide the logits
    gluon_loss: tuple[str, dict[str, bool]]  # a class of `gluon.loss`, and its options

    @abstractmethod
    def get_label_indices(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The image and the class of each label."""

    def create_labels(
        self, images: np.ndarray, classes: np.ndarray, count: int, class_count: int
    ) -> np.ndarray:
        """The inverse of `get_label_indices`."""
        self._require_classes()

    @abstractmethod
    def smooth_labels(self, targets: np.ndarray, fraction: float) -> np.ndarray:
        """Label smoothing: `fraction` of each target is spread uniformly over the classes."""

    @abstractmethod
    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _compute_loss_terms(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each class's part of each image's cross-entropy."""

    def predict_classes(self, logits: np.ndarray) -> np.ndarray:
        """Whether each class is predicted for each image."""
        self._require_classes()

    def compute_confidences(self, logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The confidence and correctness of each prediction, for the calibration error."""
        self._require_classes()

    def compute_balanced_weights(self, sizes: np.ndarray, count: int) -> np.ndarray:
        """Class weights with which a rare class counts as much as a common one."""
        self._require_classes()

    def compute_loss_weights(self, targets: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        """The loss's `sample_weight`."""
        self._require_classes()

    def _require_classes(self) -> NoReturn:
        raise SenetError(f"This needs classes, and the objective is {self.name}.")

    def get_loss_scale(self, classes: int) -> float | None:
        """The factor on Gluon's loss that makes it `compute_losses`."""
        return None

    def compute_loss_and_gradient(
        self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The summed loss and its gradient by the logits. `weights` is `loss_weights`, for each class."""
        gradients = weights * (self.compute_probabilities(logits) - targets)
        return float((weights * self._compute_loss_terms(logits, targets)).sum()), gradients.astype(
            np.float32
        )

    def compute_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Each image's cross-entropy."""
        return self._compute_loss_terms(logits.astype(np.float64), targets).sum(axis=1)

    def compute_sample_errors(self, logits: np.ndarray, targets: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """The largest shortfall of a true class's probability below its target, for each image."""
        return ((targets - self.compute_probabilities(logits)) * truth).max(axis=1, initial=0)

    def create_targets(self, labels: np.ndarray, classes: int) -> np.ndarray:
        targets = np.zeros((len(labels), classes), np.float32)
        targets[self.get_label_indices(labels)] = 1
        return targets

    def compute_sample_scores(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Higher is better."""
        return self.compute_correct(logits, targets)

    def compute_correct(self, logits: np.ndarray, targets: np.ndarray, top: int = 1) -> np.ndarray:
        """Whether a true class is in the `top` predictions. An image without labels needs none predicted."""
        # A stable sort, so that ties aren't counted as hits.
        best = (
            logits.argmax(axis=1)[:, None]
            if top == 1
            else np.argsort(-logits, axis=1, kind="stable")[:, :top]
        )
        found = np.take_along_axis(targets, best, axis=1).any(axis=1)
        return found | (~targets.any(axis=1) & (logits.max(axis=1) <= 0))


class _SingleLabel(Objective):
    name = "single_label"
    gluon_loss = ("SoftmaxCrossEntropyLoss", {"sparse_label": False})

    def get_label_indices(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(labels)), labels

    def create_labels(
        self, images: np.ndarray, classes: np.ndarray, count: int, class_count: int
    ) -> np.ndarray:
        if not np.array_equal(images, np.arange(count)):
            raise SenetError("These images have several labels, or none, where one each was expected.")
        return classes

    def smooth_labels(self, targets: np.ndarray, fraction: float) -> np.ndarray:
        return (1 - fraction) * targets + np.float32(fraction / targets.shape[1])

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits)

    def _compute_loss_terms(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        shifted = logits - logits.max(axis=1, keepdims=True)
        return targets * (np.log(np.exp(shifted).sum(axis=1, keepdims=True)) - shifted)

    def predict_classes(self, logits: np.ndarray) -> np.ndarray:
        return np.arange(logits.shape[1]) == logits.argmax(axis=1)[:, None]

    def compute_confidences(self, logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return softmax(logits).max(axis=1), self.compute_correct(logits, targets)

    def compute_balanced_weights(self, sizes: np.ndarray, count: int) -> np.ndarray:
        return count / np.count_nonzero(sizes) / np.maximum(sizes, 1)

    def compute_loss_weights(self, targets: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        return targets @ class_weights[:, None]


class _MultiLabel(Objective):
    name = "multi_label"
    prediction_keys = (*Objective.prediction_keys, "chosen")
    unsupported_output_operators = ("sigmoid", "softmax")
    gluon_loss = ("SigmoidBinaryCrossEntropyLoss", {})

    def get_label_indices(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images, classes = np.nonzero(labels)
        return images, classes

    def create_labels(
        self, images: np.ndarray, classes: np.ndarray, count: int, class_count: int
    ) -> np.ndarray:
        labels = np.zeros((count, class_count), bool)
        labels[images, classes] = True
        return labels

    def smooth_labels(self, targets: np.ndarray, fraction: float) -> np.ndarray:
        # As for single labels, so that the many absent classes don't dominate the loss.
        return (1 - fraction) * targets + np.float32(fraction / targets.shape[1])

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))

    def _compute_loss_terms(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, logits) - targets * logits

    def get_loss_scale(self, classes: int) -> float:
        return classes  # Gluon averages over the classes, which would shrink each class's gradient

    def predict_classes(self, logits: np.ndarray) -> np.ndarray:
        return logits > 0

    def compute_confidences(self, logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.compute_probabilities(abs(logits)).ravel(), (
            self.predict_classes(logits) == (targets > 0)
        ).ravel()

    def compute_balanced_weights(self, sizes: np.ndarray, count: int) -> np.ndarray:
        return np.maximum(count - sizes, 1) / np.maximum(sizes, 1)

    def compute_loss_weights(self, targets: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        return 1 + (class_weights - 1) * targets


class Regression(Objective):
    """Labels are float32 (samples, targets). Targets and outputs are in standard deviations from the mean."""

    name = "regression"
    has_classes = False
    metric, metric_title = "r2", "R²"
    prediction_keys = ("path", "labels", "values")
    unsupported_output_operators = ("sigmoid", "softmax", "relu", "tanh")
    gluon_loss = ("HuberLoss", {})  # its gradient is bounded, like cross-entropy's, so the same rates work

    def __init__(self, labels: np.ndarray | None = None) -> None:
        """Without `labels`, outputs are in the labels' units."""
        self.mean = np.zeros(1) if labels is None else labels.mean(axis=0, dtype=np.float64)
        std = np.ones(1) if labels is None else labels.std(axis=0, dtype=np.float64)
        self.std = np.where(std > 0, std, 1)

    def get_label_indices(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the holdout and the gate statistics, all samples are one class."""
        return np.arange(len(labels)), np.zeros(len(labels), int)

    def create_targets(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return ((labels - self.mean) / self.std).astype(np.float32)

    def smooth_labels(self, targets: np.ndarray, fraction: float) -> np.ndarray:
        return targets

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """The identity link, with which the linear probe is ridge regression."""
        return logits

    def _compute_loss_terms(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.square(logits - targets) / 2

    def get_loss_scale(self, classes: int) -> float:
        return classes

    def compute_sample_scores(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return 1 - np.square(logits - targets).mean(axis=1)


SINGLE_LABEL, MULTI_LABEL, REGRESSION = _SingleLabel(), _MultiLabel(), Regression()
OBJECTIVES: dict[str, Objective] = {each.name: each for each in (SINGLE_LABEL, MULTI_LABEL, REGRESSION)}


def get_objective(name: str) -> Objective:
    if name not in OBJECTIVES:
        raise SenetError(f"Unknown objective {name!r}. Use one of: {', '.join(OBJECTIVES)}.")
    return OBJECTIVES[name]


def infer_objective(labels: np.ndarray) -> Objective:
    return SINGLE_LABEL if labels.ndim == 1 else REGRESSION if labels.dtype.kind == "f" else MULTI_LABEL


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)
