"""`audit_data`: out-of-fold predictions and distances on one embedding of each image."""

from contextlib import ExitStack

import numpy as np

from senet_gluon.audit.findings import DataAudit, LabelIssue, Outlier
from senet_gluon.audit.report import AuditedImage, write_report
from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.interpretation import create_embedding_node
from senet_gluon.classifier.loading import as_classifier
from senet_gluon.classifier.ood import cross_validate_scores
from senet_gluon.data.dataset_probe import extract_probe_features
from senet_gluon.data.loaders import iterate_sequential_batches
from senet_gluon.data.sources import DataSource
from senet_gluon.data.splits import DatasetSplits, load_splits
from senet_gluon.data.tables import TableOptions
from senet_gluon.environment import create_progress_bar, log
from senet_gluon.errors import SenetError
from senet_gluon.objective import Objective
from senet_gluon.storage import PathLike, create_directory_atomically
from senet_gluon.training.feature_cache import FeatureExtractor
from senet_gluon.training.logistic_regression import fit_head
from senet_gluon.training.model_setup import DEFAULT_CHECKPOINT, DEFAULT_CHECKPOINT_SIDE
from senet_gluon.training.preprocessing_selection import adapt_preprocessing, choose_preprocessing

_FOLD_COUNT = 5
_MAX_FIT_COUNT = 20_000  # images in each fold's fit, which bounds time and memory
_OUTLIER_IQR_FACTOR = 1.5  # Tukey's fence
_MIN_IMAGE_COUNT = 10
_TRUSTED_MARGIN = 0.2


def audit_data(
    data: DataSource,
    model: Classifier | PathLike | None = None,
    out: PathLike | None = None,
    *,
    pretrained: bool = False,
    table: TableOptions | None = None,
) -> DataAudit:
    """Rank likely wrong labels, and list near-duplicates, leaks between splits, and outliers.

    The embedding is that of `model` or, with `pretrained`, of a downloaded network. With neither, random
    filters are used, which suit only simple images. `out` is a new directory for audit.csv and audit.html.
    """
    if model is not None and pretrained:
        raise SenetError("Give a model or pretrained, not both.")
    classifier = as_classifier(model or DEFAULT_CHECKPOINT) if model or pretrained else None
    with ExitStack() as stack:
        directory = None if out is None else stack.enter_context(create_directory_atomically(out))
        splits = load_splits(data, None, holdout=0, seed=0, skip_bad=True, table=table or TableOptions())
        parts = splits.source_splits
        images = [
            AuditedImage(name, samples, index, splits.labels)
            for name, samples in parts.items()
            for index in range(len(samples))
        ]
        if len(images) < _MIN_IMAGE_COUNT or not splits.objective.has_classes or splits.train.tensors:
            raise SenetError(
                f"An audit needs at least {_MIN_IMAGE_COUNT} gray or RGB images with class labels."
            )
        if splits.train.groups is not None:
            raise SenetError(
                "group_column can't be applied to an audit, which groups images by their content."
            )
        features = _embed_images(splits, classifier, DEFAULT_CHECKPOINT_SIDE if pretrained else None)
        labels = np.concatenate([samples.labels for samples in parts.values()])
        clusters = np.unique(
            np.concatenate([np.asarray(samples.clusters) for samples in parts.values()]), return_inverse=True
        )[1]
        folds = clusters % _FOLD_COUNT  # copies share a fold, or each would confirm the other's label
        groups = [
            group.tolist()
            for group in np.split(np.argsort(clusters, kind="stable"), np.cumsum(np.bincount(clusters))[:-1])
            if len(group) > 1
        ]
        if not folds.any():
            raise SenetError("All of the images are near-duplicates of one another.")
        audit = DataAudit(
            len(images),
            _find_label_issues(images, features, labels, clusters, splits.objective),
            [[images[index].path for index in group] for group in groups],
            [
                [images[index].path for index in group]
                for group in groups
                if len({images[i].split for i in group}) > 1
            ],
            _find_outliers(images, features, labels, folds),
        )
        if directory:
            write_report(audit, {image.path: image for image in images}, directory)
    return audit


def _embed_images(splits: DatasetSplits, classifier: Classifier | None, side: int | None) -> np.ndarray:
    parts = splits.source_splits.values()
    if classifier is None:
        log.info(
            "With no model, random filters are the features. For photos, pass --pretrained (pretrained=True)."
        )
        return np.concatenate(
            [extract_probe_features(samples, choose_preprocessing(splits.statistics)) for samples in parts]
        )
    if seen_count := sum(np.isin(np.asarray(samples.ids), classifier.trained_on).sum() for samples in parts):
        log.warning(
            "The model was trained on %d of these images, and may have learned their wrong labels.",
            seen_count,
        )
    preprocessing = (
        adapt_preprocessing(classifier, splits.statistics, side=side) if side else classifier.preprocessing
    )
    graph = classifier.weights.get_graph().resized(lambda _: (1, *preprocessing.shape))
    extractor = FeatureExtractor(
        graph.with_outputs([create_embedding_node(graph, with_squeezes=False)]), classifier.target
    )
    features, end = np.empty((sum(map(len, parts)), extractor.width), np.float32), 0
    with create_progress_bar(len(features), "embedding") as bar:
        for samples in parts:
            for batch in iterate_sequential_batches(samples, preprocessing, 32):
                features[end : (end := end + len(batch.labels))] = extractor(batch.inputs)
                bar.update(len(batch.labels))
    return features


def _predict_out_of_fold(
    features: np.ndarray, targets: np.ndarray, folds: np.ndarray, is_trusted: np.ndarray, objective: Objective
) -> np.ndarray:
    probabilities = np.zeros_like(targets)
    for fold in np.unique(folds):
        is_fitted = (folds != fold) & is_trusted
        fitted = np.random.default_rng(0).permutation(
            np.flatnonzero(is_fitted if is_fitted.any() else folds != fold)
        )[:_MAX_FIT_COUNT]
        weight, bias = fit_head(features[fitted], targets[fitted], objective)
        probabilities[folds == fold] = objective.compute_probabilities(
            features[folds == fold] @ weight.T + bias
        )
    return probabilities


def _find_label_issues(
    images: list[AuditedImage],
    features: np.ndarray,
    labels: np.ndarray,
    clusters: np.ndarray,
    objective: Objective,
) -> list[LabelIssue]:
    """The mean of two cross-validations. The second has other folds, and isn't fitted on doubtful images."""
    names = images[0].class_names
    targets = objective.create_targets(labels, len(names))

    def select_given(probabilities: np.ndarray) -> np.ndarray:
        if labels.ndim == 1:
            return probabilities[np.arange(len(labels)), labels]
        return np.where(labels, probabilities, 1 - probabilities).min(axis=1)

    probabilities = _predict_out_of_fold(
        features, targets, clusters % _FOLD_COUNT, np.ones(len(labels), bool), objective
    )
    is_trusted = select_given(probabilities) >= probabilities.max(axis=1) - _TRUSTED_MARGIN
    other_folds = np.random.default_rng(0).permutation(clusters.max() + 1)[clusters] % _FOLD_COUNT
    probabilities += _predict_out_of_fold(features, targets, other_folds, is_trusted, objective)
    probabilities /= 2
    given, issues = select_given(probabilities), []
    for index in np.argsort(given, kind="stable")[: np.count_nonzero(given < 0.5)]:
        row, image = probabilities[index], images[index]
        suggested = [(row - targets[index]).argmax()] if labels.ndim == 1 else np.flatnonzero(row > 0.5)
        issues.append(
            LabelIssue(
                image.path,
                image.split,
                image.label,
                "; ".join(names[i] for i in suggested),
                float(given[index]),
            )
        )
    return issues


def _find_outliers(
    images: list[AuditedImage], features: np.ndarray, labels: np.ndarray, folds: np.ndarray
) -> list[Outlier]:
    scores = cross_validate_scores(features, labels if labels.ndim == 1 else labels.argmax(axis=1), folds)
    low, high = np.quantile(scores, [0.25, 0.75])
    ranking = np.argsort(-scores, kind="stable")[
        : np.count_nonzero(scores > high + _OUTLIER_IQR_FACTOR * (high - low))
    ]
    return [Outlier(images[i].path, images[i].split, images[i].label, float(scores[i])) for i in ranking]
