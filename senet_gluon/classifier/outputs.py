"""Getting logits from a network that may end in a softmax."""

from collections.abc import Callable
from functools import cache

import numpy as np

from senet_gluon.backends.runners import Runner
from senet_gluon.equivalence import generate_random_inputs
from senet_gluon.objective import MIN_PROBABILITY

Logits = Callable[[np.ndarray], np.ndarray]


def are_probabilities(rows: np.ndarray) -> bool:
    """Decided from the values, since an imperative block or an ONNX file has no graph to inspect."""
    return rows.shape[1] > 1 and bool((rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, atol=0.01))


def as_logits(run: Runner, image_shape: tuple[int, ...], appends_score: bool = False) -> Logits:
    """The first output as (N, classes). The log of a softmax is its logits, but for a shift.

    With `appends_score`, the second output is a similarity, and 1 minus it follows as the last column.
    """

    @cache
    def always_gives_probabilities() -> bool:
        return all(
            are_probabilities(run(probe)[0].reshape(1, -1))
            for probe in generate_random_inputs((1, *image_shape), 3)
        )

    def compute_logits(inputs: np.ndarray) -> np.ndarray:
        outputs = run(inputs)
        logits = outputs[0].reshape(len(inputs), -1)
        if are_probabilities(logits) and always_gives_probabilities():
            logits = np.log(np.maximum(logits, MIN_PROBABILITY))
        return np.column_stack([logits, 1 - outputs[1]]) if appends_score else logits

    return compute_logits
