"""Weight interpolation: the result is an average of the starting weights and the trained ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from senet_gluon.environment import log
from senet_gluon.equivalence import is_significantly_worse
from senet_gluon.graph.tracing import assign_parameter, get_named_parameters, get_parameter_values
from senet_gluon.objective import Objective
from senet_gluon.runtime import gluon
from senet_gluon.training.state import Predictions

_SHIFT_Z_THRESHOLD = 3


@dataclass(frozen=True)
class StartingPoint:
    description: str
    parameters: dict[str, np.ndarray]
    trained_fraction: float  # the fraction of the trained weights, unless validation prefers another
    validation: Predictions | None = None  # of these parameters, if it is known


def compute_trained_fraction(
    sample_count: int, earlier_count: int | None, start_predictions: Predictions, objective: Objective
) -> float:
    """Each image counts equally, unless the starting model fails on the new ones more often than it predicts.

    `earlier_count` is the number of other images that it was trained on, or None if it has no record.
    """
    if objective.has_classes and _has_shifted(start_predictions, objective):
        return 1.0
    return 0.5 if earlier_count is None else sample_count / (sample_count + earlier_count)


def _has_shifted(predictions: Predictions, objective: Objective) -> bool:
    logits, labels = predictions
    confidence, is_correct = objective.compute_confidences(
        logits, objective.create_targets(labels, logits.shape[1])
    )
    # The added 1 keeps a few errors of a very confident model from counting as a shift.
    return bool(
        (confidence - is_correct).sum()
        > _SHIFT_Z_THRESHOLD * np.sqrt((confidence * (1 - confidence)).sum() + 1)
    )


def interpolate_parameters(
    net: gluon.Block,
    start: StartingPoint,
    has_diverged: bool,
    trained_validation: Predictions | None,
    predict_validation: Callable[[], Predictions],
    objective: Objective,
) -> Predictions | None:
    """Assign the result to `net`, and return its validation predictions."""
    trained = get_parameter_values(net)

    def assign(fraction: float) -> None:
        for name, parameter in get_named_parameters(net).items():
            first, last = start.parameters[name], trained[name]
            if not np.array_equal(first, last):
                assign_parameter(parameter, ((1 - fraction) * first + fraction * last).astype(last.dtype))

    fraction, validation = 0.0 if has_diverged else start.trained_fraction, None
    if has_diverged:
        log.warning("The training loss diverged. Try a lower lr.")
    if trained_validation is not None:
        predictions = {1.0: trained_validation} | ({0.0: start.validation} if start.validation else {})
        for candidate in sorted({0.0, fraction} - predictions.keys()):
            assign(candidate)
            predictions[candidate] = predict_validation()
        correct = {key: each.compute_sample_scores(objective) for key, each in predictions.items()}
        # Returning to the start is the safer error, so it needs less evidence.
        for candidate, z_threshold in ((1.0, 2), (0.0, 1)):
            if is_significantly_worse(correct[fraction], correct[candidate], z_threshold):
                fraction = candidate
        validation = predictions[fraction]
    assign(fraction)
    if fraction < 1:
        log.info(
            "The result is %.0f%% the trained weights and %.0f%% %s.",
            100 * fraction,
            100 - 100 * fraction,
            start.description,
        )
    return validation
