"""Linear probing: setting the head by logistic regression on frozen features."""

import math

import numpy as np

from senet_gluon.backends.process_group import ProcessGroup
from senet_gluon.backends.runners import InferenceConfig
from senet_gluon.data.loaders import BatchLoader
from senet_gluon.environment import log
from senet_gluon.errors import SenetError
from senet_gluon.graph.head import find_output_node
from senet_gluon.graph.ir import Graph
from senet_gluon.graph.tracing import assign_parameter, get_named_parameters
from senet_gluon.models.heads import find_feature_node
from senet_gluon.objective import Objective
from senet_gluon.runtime import gluon
from senet_gluon.training.feature_cache import FeatureExtractor
from senet_gluon.training.logistic_regression import fit_head
from senet_gluon.training.state import Predictions, predict_dataset

_MAX_FEATURE_VALUE_COUNT = 2**27
_SQUEEZE_RELATIVE_STD = 0.6  # relative to the last features


def fit_linear_probe(
    net: gluon.Block,
    graph: Graph,
    loaders: tuple[BatchLoader, BatchLoader | None],
    objective: Objective,
    class_weights: np.ndarray | None,
    refines_head: bool,
    config: InferenceConfig,
    group: ProcessGroup,
) -> Predictions | None:
    """`graph` is the part of `net` that takes the loaders' inputs. Returns the validation predictions.

    With `refines_head`, the fit is a correction to the present head.
    """
    (loader, validation_loader), head, shapes = loaders, find_output_node(graph), graph.infer_shapes()
    extractor = FeatureExtractor(graph.with_outputs([head.inputs[0]]), config)
    max_count = max(_MAX_FEATURE_VALUE_COUNT // extractor.width, 1000)
    features, labels = predict_dataset(lambda batch: extractor(batch.inputs), loader, group, max_count)
    if not np.isfinite(features).all():
        raise SenetError("The network's features aren't finite. Check its weights, and the inputs for NaN.")

    scales = _compute_feature_scales(features, math.prod(shapes[find_feature_node(head)][1:]))
    prior_weight, prior_bias = (node.array * refines_head for node in head.inputs[1:])
    offsets = features @ prior_weight.T + prior_bias if refines_head else None
    weight, bias = fit_head(
        features * scales,
        objective.create_targets(labels, shapes[head][1]),
        objective,
        class_weights,
        offsets,
    )
    weight, bias, parameters = prior_weight + weight * scales, prior_bias + bias, get_named_parameters(net)
    assign_parameter(parameters[head.inputs[1].name], weight)
    assign_parameter(parameters[head.inputs[2].name], bias)
    log.info("Fitted the head on %d images and %d features.", *features.shape)
    if validation_loader is None:
        return None
    return predict_dataset(lambda batch: extractor(batch.inputs) @ weight.T + bias, validation_loader, group)


def _compute_feature_scales(features: np.ndarray, last_feature_count: int) -> np.ndarray:
    """The last features keep their scale. The squeezes after them have any scale, and are standardized."""
    std = features.std(axis=0)
    reference = np.sqrt(np.square(std[:last_feature_count]).mean())
    scales = _SQUEEZE_RELATIVE_STD * reference / (std + 0.05 * np.median(std) + 1e-12)
    scales[:last_feature_count] = 1
    return scales.astype(np.float32)
