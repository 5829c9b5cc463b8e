"""Temperature scaling. The last linear layer's weight and bias are multiplied by 1 / T."""

import numpy as np

from senet_gluon.classifier.metrics import MetricAccumulator
from senet_gluon.environment import log
from senet_gluon.graph.head import find_logit_scale_parameters
from senet_gluon.graph.ir import Shape
from senet_gluon.graph.tracing import (
    NotHybridizableError,
    assign_parameter,
    get_named_parameters,
    get_parameter_value,
    trace_structure,
)
from senet_gluon.objective import Objective
from senet_gluon.runtime import gluon

_MAX_SCALE = 4.0
_FOLD_COUNT = 5
_MAX_LOGIT_COUNT = 2**22  # a single number needs no more


def fit_inverse_temperature(logits: np.ndarray, labels: np.ndarray, objective: Objective) -> float:
    """The inverse temperature that minimizes the cross-entropy.

    As in Platt scaling, targets are smoothed to a confidence of (n + 1) / (n + 2) for n images. Otherwise
    a small set without errors would drive the temperature to 0.
    """
    stride = -(-logits.size // _MAX_LOGIT_COUNT)
    logits, labels = logits[::stride].astype(np.float64), labels[::stride]
    count, classes = logits.shape
    smoothing = classes / max(classes - 1, 1) / (count + 2)
    targets = objective.smooth_labels(objective.create_targets(labels, classes), smoothing)
    low, high = 1 / _MAX_SCALE, _MAX_SCALE
    for _ in range(12):  # the loss is convex in the factor, so its slope crosses zero once
        scale = (low * high) ** 0.5
        slope = ((objective.compute_probabilities(scale * logits) - targets) * logits).sum()
        low, high = (low, scale) if slope > 0 else (scale, high)
    return float(scale ** (count / (count + 10)))  # shrink towards 1 when count is small


def cross_validate_calibration(logits: np.ndarray, labels: np.ndarray, objective: Objective) -> float:
    """The calibration error, with each image scaled by a temperature that was fitted without it."""
    metrics = MetricAccumulator([*map(str, range(logits.shape[1]))], objective)
    folds = np.arange(len(logits)) % _FOLD_COUNT
    for fold in np.unique(folds):
        held_out = folds == fold
        scale = (
            fit_inverse_temperature(logits[~held_out], labels[~held_out], objective) if len(logits) > 1 else 1
        )
        metrics.add(logits[held_out] * scale, labels[held_out])
    return metrics.calibration_error


def calibrate(
    net: gluon.Block, shape: Shape, logits: np.ndarray, labels: np.ndarray, objective: Objective
) -> float:
    """Scale the network's logits in place, and give the factor."""
    params = get_named_parameters(net)
    try:
        head = [params[name] for name in find_logit_scale_parameters(trace_structure(net, shape))]
    except NotHybridizableError:
        head = []
    if not head or any(param.grad_req == "null" for param in head):
        log.info(
            "The network doesn't end in a trainable linear layer, so its probabilities aren't calibrated."
        )
        return 1.0
    scale = fit_inverse_temperature(logits, labels, objective)
    for param in head:
        assign_parameter(param, get_parameter_value(param) * np.float32(scale))
    log.info("Calibrated the probabilities on %d images: temperature %.2f.", len(logits), 1 / scale)
    return scale
