"""The directory that `evaluate` writes: each prediction, the confusion matrix and the worst mistakes."""

import heapq
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.metrics import MetricAccumulator, Metrics
from senet_gluon.classifier.regression_metrics import RegressionMetrics
from senet_gluon.classifier.scores import Scores
from senet_gluon.csv_output import append_rows
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.tensors import render_tensor
from senet_gluon.fonts import FontSelector

_MISTAKES, _COLUMNS, _CLASSES = 24, 6, 25


@dataclass(order=True)
class _Mistake:
    confidence: float
    image: ImageDataset = field(compare=False)
    true_indices: list[int] = field(compare=False)
    predicted: list[int] = field(compare=False)


def create_report(
    classifier: Classifier, metrics: Metrics, directory: Path
) -> "EvaluationReport | RegressionReport":
    if isinstance(metrics, RegressionMetrics):
        return RegressionReport(metrics, directory)
    return EvaluationReport(classifier, metrics, directory)


class RegressionReport:
    def __init__(self, metrics: RegressionMetrics, directory: Path) -> None:
        self._metrics, self._directory = metrics, directory
        append_rows(
            directory / "predictions.csv",
            [("image", *metrics.labels, *(f"predicted {name}" for name in metrics.labels))],
        )

    def add(self, samples: ImageDataset, outputs: np.ndarray) -> None:
        append_rows(
            self._directory / "predictions.csv",
            [
                (samples.get_name(index), *row)
                for index, row in enumerate(np.hstack([samples.labels, outputs]))
            ],
        )

    def finish(self, scores: Scores) -> None:
        (self._directory / "scores.json").write_text(json.dumps(scores))
        names, fonts = self._metrics.labels[:_COLUMNS], FontSelector(self._metrics.labels)
        with fonts.apply_fonts():
            figure = Figure(figsize=(4 * len(names), 4), layout="constrained")
            for index, (name, axes) in enumerate(
                zip(names, figure.subplots(1, len(names), squeeze=False)[0])
            ):
                true, predicted = self._metrics.get_values()[:, :, index]
                axes.plot(true, predicted, ".", alpha=0.5)
                axes.axline((true.mean(),) * 2, slope=1, color="0.5", linewidth=1)
                axes.set(
                    title=f"{fonts.label(name, index)}: R² {scores['per_target'][name]['r2']:.3f}",
                    xlabel="true",
                    ylabel="predicted",
                )
            figure.savefig(self._directory / "predictions.png", dpi=100)


class EvaluationReport:
    def __init__(self, classifier: Classifier, metrics: MetricAccumulator, directory: Path) -> None:
        self._classifier, self._metrics, self._directory = classifier, metrics, directory
        self._mistakes: list[_Mistake] = []
        append_rows(directory / "predictions.csv", [("image", "label", "prediction", "confidence", "right")])

    def add(self, samples: ImageDataset, logits: np.ndarray) -> None:
        labels, objective = self._classifier.labels, self._classifier.objective
        targets, predictions = (
            objective.create_targets(samples.labels, len(labels)) > 0,
            objective.predict_classes(logits),
        )
        rows: list[tuple[object, ...]] = []
        for index, probabilities in enumerate(objective.compute_probabilities(logits)):
            true_indices, predicted = (
                np.flatnonzero(targets[index]).tolist(),
                np.flatnonzero(predictions[index]).tolist(),
            )
            confidence = float(probabilities[predicted].min() if predicted else 1 - probabilities.max())
            names = ("; ".join(labels[number] for number in numbers) for numbers in (true_indices, predicted))
            rows.append(
                (samples.get_name(index), *names, round(confidence, 4), int(true_indices == predicted))
            )
            if true_indices != predicted:
                keep = heapq.heappush if len(self._mistakes) < _MISTAKES else heapq.heappushpop
                keep(
                    self._mistakes,
                    _Mistake(confidence, samples.subset(np.array([index])), true_indices, predicted),
                )
        append_rows(self._directory / "predictions.csv", rows)

    def finish(self, scores: Scores) -> None:
        metrics = self._metrics
        (self._directory / "scores.json").write_text(json.dumps(scores))
        fonts = FontSelector(metrics.labels)
        names = [fonts.label(label, number, 20) for number, label in enumerate(metrics.labels)]
        with fonts.apply_fonts():
            _create_confusion_figure(metrics, scores, names).savefig(
                self._directory / "confusion.png", dpi=100
            )
            self._create_mistakes_figure(names).savefig(self._directory / "mistakes.png", dpi=100)

    def _create_mistakes_figure(self, names: list[str]) -> Figure:
        rows = max(1, math.ceil(len(self._mistakes) / _COLUMNS))
        figure = Figure(figsize=(1.9 * _COLUMNS, 0.4 + 2.1 * rows), layout="constrained")
        figure.suptitle("The most confident mistakes" if self._mistakes else "No mistakes")
        for index, mistake in enumerate(sorted(self._mistakes, reverse=True), 1):
            axes = figure.add_subplot(rows, _COLUMNS, index)
            axes.imshow(self._get_input_image(mistake.image), cmap="gray", vmin=0, vmax=255)
            true_indices, predicted = (
                ", ".join(names[n] for n in each)[:24] or "none"
                for each in (mistake.true_indices, mistake.predicted)
            )
            axes.set_title(f"is {true_indices}\n{mistake.confidence:.0%} {predicted}", fontsize=9)
            axes.axis("off")
        return figure

    def _get_input_image(self, image: ImageDataset) -> np.ndarray:
        """The preprocessed image."""
        if not image.tensors:
            return self._classifier.preprocessing.load_image(image.get_source(0))
        return render_tensor(image.read_tensor(0))


def _create_confusion_figure(metrics: MetricAccumulator, scores: Scores, names: list[str]) -> Figure:
    """With many classes, only the most frequently confused are shown."""
    classes, title = np.arange(len(names)), "Confusion matrix"
    sizes = np.array([scores["per_class"][label]["count"] for label in metrics.labels])
    if len(classes) > _CLASSES:
        confusion_counts = [number for pair, _ in metrics.confusion_counts.most_common() for number in pair]
        classes = np.array(
            list(dict.fromkeys([*confusion_counts, *np.flatnonzero(sizes).tolist()]))[:_CLASSES]
        )
        title = f"The {len(classes)} most confused of {len(names):,} classes"
    counts = metrics.compute_confusion(classes)
    fractions = counts / np.maximum(sizes[classes, None], 1)
    side = 3.4 + 0.28 * len(classes)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1), shrink=0.6, label="fraction of the row"
    )
    for row, column in zip(*np.nonzero(counts)):
        color = "white" if fractions[row, column] > 0.6 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=8, color=color)
    shown = [names[number] for number in classes]
    axes.set_xticks(range(len(classes)), shown, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(classes)), shown)
    axes.set(title=title, xlabel="predicted", ylabel="true")
    return figure
