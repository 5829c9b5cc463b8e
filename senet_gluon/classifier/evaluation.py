"""Scoring a model on labeled images that it wasn't trained on."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import batched

import numpy as np

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.loading import as_classifier
from senet_gluon.classifier.metrics import create_metrics
from senet_gluon.classifier.scores import Scores
from senet_gluon.data.decoding import BadImageError, Source
from senet_gluon.data.gluon_loader import is_loader, iterate_loader_batches
from senet_gluon.data.hashing import NO_IDS, hash_image, hash_pixels
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.scanning import create_unreadable_images_error
from senet_gluon.data.sources import DataSource, read_splits, select_evaluation_split
from senet_gluon.data.splits import DatasetSplits, load_data
from senet_gluon.environment import create_progress_bar, get_thread_count, log
from senet_gluon.errors import SenetError
from senet_gluon.objective import ObjectiveName
from senet_gluon.parallel import ordered_map
from senet_gluon.storage import PathLike, create_directory_atomically


def evaluate(
    model: Classifier | PathLike,
    data: DataSource = None,
    *,
    skip_bad: bool = False,
    out: PathLike | None = None,
    group_column: str | None = None,
    objective: ObjectiveName | None = None,
) -> Scores:
    """Score the test or validation split if there is one, else all, without the images that were trained on.

    `out` is a new directory for the confusion matrix, the most confident mistakes and each prediction.
    With `group_column`, the groups that had a training image are left out too. `objective` must be the
    model's.
    """
    classifier = as_classifier(model)
    if objective not in (None, classifier.objective.name):
        raise SenetError(
            f"objective={objective} can't be applied: the model's is {classifier.objective.name}."
        )
    metrics, excluded_ids = create_metrics(classifier.labels, classifier.objective), classifier.trained_on
    if group_column:
        data = load_data(
            data,
            holdout=0,
            skip_bad=skip_bad,
            group_column=group_column,
            objective=classifier.objective.name if not classifier.objective.has_classes else None,
        )
    if isinstance(data, DatasetSplits) and len(excluded_ids):
        excluded_ids = data.add_relatives(excluded_ids)
    with ExitStack() as stack:
        report = None
        if out is not None:
            from senet_gluon.classifier.evaluation_report import create_report  # matplotlib is slow to import

            report = create_report(classifier, metrics, stack.enter_context(create_directory_atomically(out)))
        scoring = _Evaluator(classifier, excluded_ids)
        for scored, logits in scoring.iterate_results(data):
            metrics.add(logits, scored.labels)
            if report:
                report.add(scored, logits)
        problems = scoring.problems
        if problems and not (skip_bad and metrics.count):
            raise create_unreadable_images_error(problems)
        if problems:
            log.warning("Skipped %d unreadable images:\n  %s", len(problems), "\n  ".join(problems))
        scores = metrics.compute_scores(
            len(problems),
            scoring.trained_on,
            scoring.is_training_data if len(classifier.trained_on) else None,
        )
        if report:
            report.finish(scores)
    return scores


@dataclass
class _Evaluator:
    """One pass over the data, with counts of the excluded images."""

    classifier: Classifier
    excluded_ids: np.ndarray
    problems: list[str] = field(default_factory=list)
    trained_on: int = 0
    is_training_data: bool = False

    def iterate_results(self, data: DataSource) -> Iterator[tuple[ImageDataset, np.ndarray]]:
        """Batches of images with their logits."""
        classifier, splits = (
            self.classifier,
            None if is_loader(data) else read_splits(data, objective=self.classifier.objective.name),
        )
        if splits and len(splits) == 1 and not len(classifier.trained_on):
            log.info(
                "The model has no record of its training images, so any that are among these are counted."
            )

        def iterate_groups() -> Iterator[ImageDataset]:
            if splits is None:
                return iterate_loader_batches(data, classifier.labels, classifier.objective)
            return iter(
                [
                    select_evaluation_split(splits).remap_labels(
                        classifier.labels, "The model", classifier.objective
                    )
                ]
            )

        self.is_training_data = True
        for samples in iterate_groups():
            for result in self._run(samples, self.excluded_ids):
                self.is_training_data = False
                yield result
        self.is_training_data &= self.trained_on > 0
        if self.is_training_data:
            log.warning("The model was trained on all of these images, so this is training accuracy.")
            self.problems.clear()
            for samples in iterate_groups():
                yield from self._run(samples, NO_IDS)
        elif self.trained_on:
            log.info("Excluded %d images that the model was trained on.", self.trained_on)

    def _run(
        self, samples: ImageDataset, training_image_ids: np.ndarray
    ) -> Iterator[tuple[ImageDataset, np.ndarray]]:
        preprocessing = self.classifier.preprocessing
        if samples.tensors:
            preprocessing.check_tensors(samples.sample_tensors())
            if samples.in_memory and samples.read_tensor(0).shape != preprocessing.shape:
                raise SenetError(
                    f"The model takes tensors of shape {preprocessing.shape}; got "
                    f"{samples.read_tensor(0).shape}."
                )

        def prepare(index: int) -> np.ndarray | BadImageError | None:
            source: Source = samples.get_source(index)
            try:
                if samples.tensors:
                    if len(training_image_ids) and _contains_id(
                        np.uint64(hash_pixels(samples.read_tensor(index))), training_image_ids
                    ):
                        return None
                    return preprocessing.load_tensor(source, samples.get_name(index))
                if len(training_image_ids):
                    identity, source = hash_image(source, samples.get_name(index))
                    if _contains_id(np.uint64(identity), training_image_ids):
                        return None
                return preprocessing.load_image(source, samples.get_name(index))
            except BadImageError as error:
                return error

        def prepare_all(indices: tuple[int, ...]) -> dict[int, np.ndarray | BadImageError | None]:
            return {index: prepare(index) for index in indices}

        run = self.classifier.get_runner()
        batches = batched(range(len(samples)), preprocessing.prediction_batch_size)
        with create_progress_bar(len(samples), "evaluating") as bar:
            for prepared in ordered_map(
                prepare_all, batches, samples.threadsafe * max(1, get_thread_count() // 2)
            ):
                self.problems += [str(each) for each in prepared.values() if isinstance(each, BadImageError)]
                self.trained_on += sum(each is None for each in prepared.values())
                if good := {index: each for index, each in prepared.items() if isinstance(each, np.ndarray)}:
                    stacked = np.stack(list(good.values()))
                    inputs = (
                        preprocessing.normalize_tensors(stacked)
                        if samples.tensors
                        else preprocessing.normalise(stacked)
                    )
                    yield samples.subset(np.array(list(good))), run(inputs)
                bar.update(len(prepared))


def _contains_id(identity: np.uint64, sorted_ids: np.ndarray) -> bool:
    index = sorted_ids.searchsorted(identity)
    return bool(index < len(sorted_ids) and sorted_ids[index] == identity)
