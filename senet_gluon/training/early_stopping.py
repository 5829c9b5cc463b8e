"""Early stopping of the fine-tuning that follows linear probing."""

import numpy as np

from senet_gluon.environment import log
from senet_gluon.objective import Objective
from senet_gluon.training.run_directory import History
from senet_gluon.training.state import Predictions

_SATURATED_SCORE, _MIN_SATURATED_SAMPLE_COUNT = 0.99, 100
_PATIENCE_EPOCHS = 2


def should_stop_tuning(probe: Predictions, objective: Objective, history: History) -> bool:
    """Asked before each epoch. It depends only on the history, so a resumed run stops at the same epoch."""
    probe_score = float(np.mean(probe.compute_sample_scores(objective)))
    if probe_score >= _SATURATED_SCORE and len(probe.labels) >= _MIN_SATURATED_SAMPLE_COUNT:
        log.info("The linear probe scores %.2f%%, so fine-tuning is skipped.", 100 * probe_score)
        return True
    scores = [row[f"val_{objective.metric}"] for row in history]
    earlier, recent = scores[:-_PATIENCE_EPOCHS], scores[-_PATIENCE_EPOCHS:]
    if earlier and max(recent) <= min(max(earlier), probe_score):
        log.info("Fine-tuning stops early: it has stopped improving, and is no better than the linear probe.")
        return True
    return False
