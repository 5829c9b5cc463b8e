"""From the trained network to a Classifier, with its calibration, its scores and its OOD detector."""

import numpy as np

from senet_gluon.classifier.classifier import Classifier
from senet_gluon.classifier.interpretation import create_embedding_node
from senet_gluon.classifier.ood import OodDetector, fit_ood_detector
from senet_gluon.data.gluon_loader import LoaderDataset
from senet_gluon.environment import log
from senet_gluon.errors import SenetError
from senet_gluon.objective import Regression
from senet_gluon.training.calibration import calibrate, cross_validate_calibration
from senet_gluon.training.feature_cache import FeatureExtractor
from senet_gluon.training.inputs import TrainingInputs
from senet_gluon.training.regression_head import transform_outputs
from senet_gluon.training.resolution import ResolvedRun
from senet_gluon.training.run_directory import History
from senet_gluon.training.state import Predictions, record_validation

_OOD_SAMPLES_PER_CLASS, _OOD_SAMPLE_RANGE, _OOD_HELD_OUT_COUNT = 50, (1000, 20_000), 500


def create_classifier(
    run: ResolvedRun, inputs: TrainingInputs, history: History, validation: Predictions | None
) -> Classifier:
    net, data, objective, preprocessing = (
        run.model.net,
        run.data,
        run.data.objective,
        run.config.preprocessing,
    )
    target = run.placement.inference_config if run.placement.is_torch_gpu else None
    classifier = Classifier(net, run.class_names, preprocessing, objective=objective.name, target=target)
    classifier.history, classifier.trained_on = history, data.recorded_ids
    if validation is not None:
        is_calibrated = objective.has_classes and not data.val_was_trained_on
        scale = calibrate(net, (1, *preprocessing.shape), *validation, objective) if is_calibrated else 1.0
        metrics = Predictions(validation.logits * scale, validation.labels).compute_metrics(
            run.class_names, objective
        )
        record_validation(history, metrics)
        classifier.scores = metrics.compute_scores(is_training_accuracy=data.val_was_trained_on)
        if scale != 1:
            classifier.scores["calibration_error"] = cross_validate_calibration(*validation, objective)
    if isinstance(objective, Regression):
        transform_outputs(run.model, objective.std, objective.mean)
    classifier.ood_detector = _fit_detector(run, inputs, is_trained=history[-1]["epoch"] > 0)
    if run.start and run.start.net is net:
        run.start.trained_on, run.start.ood_detector = classifier.trained_on, classifier.ood_detector
    return classifier


def _fit_detector(run: ResolvedRun, inputs: TrainingInputs, is_trained: bool) -> OodDetector | None:
    try:
        graph = inputs.get_graph()
        graph = graph.with_outputs([create_embedding_node(graph, with_squeezes=False)])
    except SenetError as error:
        log.info("The model gives no ood_score, since its features can't be found: %s", error)
        return None
    extractor = FeatureExtractor(graph, run.placement.inference_config)
    count = int(np.clip(_OOD_SAMPLES_PER_CLASS * len(run.class_names), *_OOD_SAMPLE_RANGE))
    features, labels = inputs.compute_outputs(extractor, inputs.sample_training_data(count), count)
    held_out = features[:0]
    if run.data.val and not run.data.val_was_trained_on:
        loader = inputs.sample_validation_data(_OOD_HELD_OUT_COUNT)
        # A DataLoader keeps its order, and may be sorted by class.
        max_count = np.inf if isinstance(run.data.val, LoaderDataset) else _OOD_HELD_OUT_COUNT
        held_out = inputs.compute_outputs(extractor, loader, max_count).logits
    classes = labels if labels.ndim == 1 else labels.argmax(axis=1) * run.data.objective.has_classes
    return fit_ood_detector(
        features,
        classes,
        held_out,
        is_tuned=is_trained or bool(run.start and len(run.start.trained_on)),
    )
