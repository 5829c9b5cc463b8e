"""The optimizer of a run: Muon, or any of MXNet's by name or as an instance."""

import copy

from senet_gluon.errors import SenetError, format_list
from senet_gluon.graph.ir import Graph
from senet_gluon.muon import Muon, ParameterGroup
from senet_gluon.runtime import mx
from senet_gluon.training.freezing import find_gate_parameters
from senet_gluon.training.recipe import Recipe

MOMENTUM_OPTIMIZERS = ("muon", "sgd", "nag")
MUON_FIELDS = {"conv_rate": 0.0, "conv_decay": 0.0, "gate_rate": 0.0, "norm_rate": 1.0, "pretrained": False}


def get_optimizer_defaults(name: str) -> dict[str, object]:
    """The recipe's defaults for a named optimizer: MXNet's own learning rate, and no weight decay."""
    known = sorted(mx.optimizer.Optimizer.opt_registry)
    if name.lower() not in known:
        raise SenetError(f"Unknown optimizer {name!r}. MXNet has: {format_list(known, 30)}.")
    return (
        {} if name.lower() == "muon" else {"lr": mx.optimizer.create(name).learning_rate, "weight_decay": 0.0}
    )


def create_optimizer(
    instance: object, recipe: Recipe, graph: Graph | None, trainable_names: list[str]
) -> mx.optimizer.Optimizer:
    """An instance is copied, since training changes it."""
    if isinstance(instance, mx.optimizer.Optimizer):
        return copy.deepcopy(instance)
    names = [*MUON_FIELDS] * (recipe.optimizer == "muon") + ["momentum"] * (
        recipe.optimizer in MOMENTUM_OPTIMIZERS
    )
    optimizer = mx.optimizer.create(
        recipe.optimizer, wd=recipe.weight_decay, **{n: getattr(recipe, n) for n in names}
    )
    if graph and isinstance(optimizer, Muon):
        norms = [node for node in graph.sort_topologically() if node.op == "BatchNorm"]
        groups = {weight.name: ParameterGroup.NORM for norm in norms for weight in norm.inputs[1:3]}
        groups |= dict.fromkeys(find_gate_parameters(graph) if recipe.gate_rate else (), ParameterGroup.GATE)
        optimizer.parameter_groups = {
            i: groups[name] for i, name in enumerate(trainable_names) if name in groups
        }
    return optimizer
