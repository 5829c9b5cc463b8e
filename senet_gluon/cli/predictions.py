"""The three output formats of `predict`."""

import json
import sys
from typing import TYPE_CHECKING, Literal

import click

from senet_gluon.csv_output import write_rows
from senet_gluon.errors import escape_control_characters

if TYPE_CHECKING:
    from senet_gluon.classifier.classifier import Classifier, Prediction


class PredictionPrinter:
    def __init__(self, model: "Classifier", top: int, format: Literal["text", "json", "csv"]) -> None:
        self._format, self._objective = format, model.objective
        self._ood_keys = ["ood_score", "is_unknown"] if model.ood_detector else []
        if format == "csv":
            ranked = [
                f"{column}_{rank + 1}"
                for rank in range(min(top, len(model.labels)))
                for column in ("label", "probability")
            ]
            write_rows(
                sys.stdout,
                [
                    [
                        "path",
                        *(["prediction", *ranked] if model.objective.has_classes else model.labels),
                        *self._ood_keys,
                    ]
                ],
            )

    def print(self, result: "Prediction") -> None:
        best = list(zip(result.labels, result.probabilities))
        if self._format == "json":
            click.echo(
                json.dumps(
                    {key: getattr(result, key) for key in [*self._objective.prediction_keys, *self._ood_keys]}
                )
            )
        elif self._format == "csv":
            ranked = [cell for label, probability in best for cell in (label, round(probability, 6))]
            ood_cells = (
                [] if result.ood_score is None else [round(result.ood_score, 6), int(bool(result.is_unknown))]
            )
            write_rows(
                sys.stdout,
                [
                    [
                        result.path,
                        *result.values,
                        *(["; ".join(result.chosen)] if best else []),
                        *ranked,
                        *ood_cells,
                    ]
                ],
            )
        else:
            texts = [f"{label} {p:.1%}" for label, p in best] or [
                f"{name} {value:.6g}" for name, value in zip(result.labels, result.values)
            ]
            suffix = f" (unknown, ood_score {result.ood_score:.3f})" if result.is_unknown else ""
            click.echo(escape_control_characters(f"{result.path}: {'; '.join(texts)}{suffix}"))
