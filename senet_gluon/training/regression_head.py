"""A regression trains on standardized targets. Before and after, its last layer gives them in their units."""

import numpy as np

from senet_gluon.errors import SenetError
from senet_gluon.graph.head import find_output_node
from senet_gluon.graph.ir import Node
from senet_gluon.graph.tracing import assign_parameter, get_named_parameters, get_parameter_value
from senet_gluon.objective import Regression
from senet_gluon.training.model_setup import PreparedModel
from senet_gluon.training.state import Predictions


def find_regression_head(model: PreparedModel) -> Node:
    head = find_output_node(model.graph) if model.graph else None
    if head is None or head.op != "FullyConnected" or len(head.inputs) != 3:
        raise SenetError("A regression needs a HybridBlock that ends in a dense layer with a bias.")
    return head


def transform_outputs(model: PreparedModel, scale: np.ndarray, shift: np.ndarray) -> None:
    weight, bias = (
        get_named_parameters(model.net)[node.name] for node in find_regression_head(model).inputs[1:]
    )
    assign_parameter(weight, (get_parameter_value(weight) * scale[:, None]).astype(np.float32))
    assign_parameter(bias, (get_parameter_value(bias) * scale + shift).astype(np.float32))


def are_in_target_units(predictions: Predictions, objective: Regression) -> bool:
    """Whether a network has been fitted to such targets before: read in their units, it beats their mean."""
    standardized = Predictions(objective.create_targets(predictions.logits, 0), predictions.labels)
    r2_in_units, r2 = (each.compute_sample_scores(objective).mean() for each in (standardized, predictions))
    return bool(r2_in_units > max(r2, 0.1))
