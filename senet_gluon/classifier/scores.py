"""The result of an evaluation. docs/scores.md defines each key."""

from typing import NotRequired, TypedDict


class ClassScores(TypedDict):
    precision: float
    recall: float
    count: int


class TargetScores(TypedDict):
    mae: float
    rmse: float
    r2: float


class Scores(TypedDict):
    count: int
    skipped: int  # unreadable images
    trained_on: int  # images that the model trained on
    is_training_accuracy: bool | None  # all images were training images; None if the model has no record
    # Of a classifier:
    top1: NotRequired[float]
    top5: NotRequired[float]
    loss: NotRequired[float]
    balanced_top1: NotRequired[float]
    f1: NotRequired[float]
    calibration_error: NotRequired[float]
    per_class: NotRequired[dict[str, ClassScores]]
    confusion: NotRequired[list[list[int]] | None]
    # Of a regression:
    mae: NotRequired[float]
    rmse: NotRequired[float]
    r2: NotRequired[float]
    per_target: NotRequired[dict[str, TargetScores]]
