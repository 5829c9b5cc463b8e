"""Resolving a run's recipe. Each option is applied or refused here, before any training."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from functools import cache

import numpy as np

from senet_gluon.backends.mxnet.accelerate import resolve_precision
from senet_gluon.backends.selection import Placement
from senet_gluon.backends.task import takes_class_indices
from senet_gluon.data.dataset_probe import probe_dataset
from senet_gluon.data.gluon_loader import LoaderDataset
from senet_gluon.data.progressive_resizing import ProgressiveResizing
from senet_gluon.data.splits import DatasetSplits
from senet_gluon.environment import import_extra
from senet_gluon.environment.cpu_features import has_native_bfloat16
from senet_gluon.equivalence import Precision
from senet_gluon.errors import SenetError, format_list
from senet_gluon.graph.head import find_output_node
from senet_gluon.graph.ir import Graph, Shape, count_macs
from senet_gluon.graph.passes.bfloat16 import should_use_bfloat16
from senet_gluon.models.heads import find_feature_node
from senet_gluon.runtime import mx
from senet_gluon.training.model_setup import PreparedModel
from senet_gluon.training.optimizers import MOMENTUM_OPTIMIZERS, MUON_FIELDS, get_optimizer_defaults
from senet_gluon.training.options import TrainingOptions
from senet_gluon.training.recipe import (
    DEFAULT_FIRST_SIZE,
    PAPER_BATCH_SIZE,
    Recipe,
    choose_recipe,
    get_last_stage_defaults,
    get_paper_defaults,
)

FULL_FINE_TUNING_MAX_MACS = 40e6
_REGRESSION_LR = 0.02
FULL_FINE_TUNING_MIN_SAMPLE_COUNT = 20_000
_NO_AUGMENTATION = {
    "flip": False,
    "shift": 0,
    "erase": 0,
    "min_crop_area": None,
    "first_size": 1.0,
    "rotation": 0.0,
    "color_jitter": 0.0,
}
_STEP_OPTIONS = {
    *MUON_FIELDS,
    "optimizer",
    "lr",
    "momentum",
    "weight_decay",
    "warmup",
    "label_smoothing",
    "mixup",
    "cutmix",
    "schedule",
    "ema",
    "recipe",
    "tensorboard",
    "focus",
    "loss",
}

type Fields = dict[str, object]


def resolve_recipe(
    options: TrainingOptions,
    model: PreparedModel,
    data: DatasetSplits,
    fine_tune: bool,
    placement: Placement,
    stored: Recipe | None,
) -> Recipe:
    """By increasing precedence: defaults, values that the inputs dictate, the stored recipe, the options."""
    given: Fields = {f.name: options.get(f.name) for f in fields(Recipe) if f.name in options}
    given.pop("precision", None)
    defaults = _get_transfer_defaults(model, len(data.train), given)
    if not data.objective.has_classes:  # a flip, a shift or a crop may change a measurement
        defaults |= _NO_AUGMENTATION | ({} if "lr" in defaults or fine_tune else {"lr": _REGRESSION_LR})
    if (name := options.get("recipe", "default")) == "paper":
        batch_size = min(options.get("batch_size") or PAPER_BATCH_SIZE, len(data.train))
        defaults |= get_paper_defaults(data.statistics.small, batch_size)
    elif name != "default":
        raise SenetError(f"Unknown recipe {name!r}. Use default or paper.")
    if isinstance(optimizer := options.get("optimizer"), str):
        given["optimizer"] = optimizer.lower()
        if name != "paper" or given["optimizer"] not in ("sgd", "nag"):
            defaults |= get_optimizer_defaults(optimizer)
    elif optimizer is not None:
        given = {"lr": optimizer.learning_rate} | given | {"optimizer": type(optimizer).__name__.lower()}
    if data.train.tensors or given.get("first_size", 1) != 1:
        defaults["focus"] = 1
    previous = asdict(stored) if stored else {}
    requested = defaults | previous | given
    if requested.get("epochs") == 0 and (unused := sorted(_STEP_OPTIONS & options.keys())):
        raise SenetError(
            f"{format_list(unused)} can't be applied: --quick or epochs=0 runs no training step."
        )
    for reason, values in _find_constraints(options, model, data, requested, fine_tune):
        for key, value in values.items():
            if key in options and (given[key] or 0) != (value or 0):
                raise SenetError(f"{key} must be {value or 'off'}, since {reason}; got {given[key]}.")
        defaults |= values

    run_probe = cache(lambda: probe_dataset(data.train, model.preprocessing, len(data.labels)))
    recipe = choose_recipe(
        len(data.train), data.statistics, run_probe, fine_tune, defaults | previous | given
    )
    if recipe.head_first and not _has_dense_head(model.graph):
        raise SenetError(
            "--quick and head_first fit a last dense layer with a bias, and this network has none."
        )
    precision = _select_precision(options, model.graph, placement, stored)
    return replace(recipe, batch_size=min(recipe.batch_size, len(data.train)), precision=precision)


def _find_constraints(
    options: TrainingOptions, model: PreparedModel, data: DatasetSplits, requested: Fields, fine_tune: bool
) -> list[tuple[str, Mapping[str, object]]]:
    """The fields that can have only one value in this run, each with the reason."""
    constraints: list[tuple[str, Mapping[str, object]]] = []
    if isinstance(data.train, LoaderDataset):
        fixed = _NO_AUGMENTATION | {"focus": 1, "batch_size": len(data.train.store)}
        constraints.append(("a DataLoader keeps its own order, batch size and transforms", fixed))
    elif data.train.tensors:
        constraints.append(
            ("tensors get no image augmentation; transform= can apply your own", _NO_AUGMENTATION)
        )
    if not data.objective.has_classes:
        constraints.append(
            ("a regression has no classes", {"label_smoothing": 0.0, "class_weight": None, "focus": 1})
        )
    first_size = requested.get("first_size", 1 if data.statistics.small or fine_tune else DEFAULT_FIRST_SIZE)
    if (
        isinstance(first_size, float)
        and 0 < first_size < 1
        and (conflict := _find_resizing_conflict(model, first_size, requested))
    ):
        constraints.append((conflict, {"first_size": 1.0}))

    if not requested.get("head_first") or requested.get("epochs") == 0:
        constraints.append(("no epochs follow a linear probe", {"early_stopping": False}))
        if model.labels is None:
            reason = "the run neither continues a model with the same classes nor tunes a linear probe"
            constraints.append((reason, {"interpolate": False}))
    elif not data.val or data.val_was_trained_on:
        constraints.append(("there are no held-out validation images", {"early_stopping": False}))

    optimizer, name = options.get("optimizer"), requested.get("optimizer", "muon")
    if isinstance(optimizer, mx.optimizer.Optimizer):
        own = {key: getattr(optimizer, key, off) for key, off in (MUON_FIELDS | {"momentum": 0.0}).items()}
        constraints.append(
            ("an optimizer instance keeps its own settings", own | {"weight_decay": optimizer.wd})
        )
        if optimizer.lr_scheduler is not None:
            constraints.append(
                (
                    "the optimizer has an lr_scheduler",
                    {"lr": optimizer.learning_rate, "warmup": 0.0, "schedule": "linear"},
                )
            )
    elif name != "muon":
        unused = MUON_FIELDS | ({} if name in MOMENTUM_OPTIMIZERS else {"momentum": 0.0})
        constraints.append((f"the optimizer is {name}, which has no such setting", unused))
    elif model.graph is None:
        constraints.append(("the network can't be traced", {"gate_rate": 0.0, "norm_rate": 1.0}))
    if takes_class_indices(options.get("loss")) and data.objective.has_classes:
        reason = "the loss takes class indices, not soft targets as with sparse_label=False"
        constraints.append((reason, {"mixup": 0.0, "cutmix": 0.0, "label_smoothing": 0.0}))
    return constraints


def _find_resizing_conflict(model: PreparedModel, first_size: float, requested: Fields) -> str | None:
    if requested.get("focus", 1) != 1:
        return "focus compares errors at one size"
    is_frozen = requested.get("freeze") not in (None, "none", [], (), ["none"], ("none",))
    if is_frozen or requested.get("fixed_statistics") or requested.get("head_first"):
        return "frozen layers and a fitted head are run at one size"
    stages = ProgressiveResizing(model.preprocessing, first_size, epochs=1).list_stages()
    if model.graph is None or not all(_accepts_shape(model.graph, (1, *stage.shape)) for stage in stages):
        return "the network isn't known to take smaller images"
    return None


def _accepts_shape(graph: Graph, shape: Shape) -> bool:
    output = graph.outputs[0]
    try:
        return Graph(graph.outputs, shape).infer_shapes()[output] == graph.infer_shapes()[output]
    except SenetError:
        return False


def _select_precision(
    options: TrainingOptions, graph: Graph | None, placement: Placement, stored: Recipe | None
) -> Precision:
    precision, is_accelerated = options.get("precision") or "auto", options.get("accelerate", True)
    is_possible = is_accelerated and placement.contexts[0].device_type == "cpu"
    if stored and precision in ("auto", stored.precision):
        return stored.precision
    if placement.backend == "torch" and precision in ("auto", "bfloat16"):
        return "bfloat16" if precision == "bfloat16" or _has_fast_bfloat16(placement) else "float32"
    if precision == "bfloat16" and not is_possible:
        raise SenetError("With MXNet, precision=bfloat16 needs the CPU and accelerate=True. Use float32.")
    if precision != "auto":
        return resolve_precision(precision)
    is_faster = is_possible and has_native_bfloat16() and graph is not None and should_use_bfloat16(graph)
    return "bfloat16" if is_faster else "float32"


def _has_fast_bfloat16(placement: Placement) -> bool:
    cuda = import_extra("torch", "gpu").cuda
    return placement.is_torch_gpu and cuda.get_device_capability(placement.contexts[0].device_id) >= (8, 0)


def _has_dense_head(graph: Graph | None) -> bool:
    return (
        graph is not None
        and (head := find_output_node(graph)).op == "FullyConnected"
        and len(head.inputs) == 3
    )


def _get_transfer_defaults(model: PreparedModel, sample_count: int, given: Fields) -> Fields:
    """A new head is fitted first. Then all of a cheap network is tuned, or the last stage of another."""
    if model.transfer == "head":
        return get_last_stage_defaults(sample_count) | {
            "freeze": ["backbone"],
            "epochs": 0,
            "interpolate": not model.has_new_head,
        }
    if model.transfer is None:
        return {}
    # A head that is kept fits features with the stored statistics, and not those of a batch.
    head: Fields = (
        {"head_first": True}
        if model.has_new_head
        else {"head_first": False, "fixed_statistics": True, "interpolate": True}
    )
    if model.graph is None or not _has_dense_head(model.graph):
        return {} if model.has_new_head else head
    tunes_all = model.transfer == "all" or given.get("freeze") in ("none", ["none"])
    is_cheap = sum(count_macs(model.graph).values()) < FULL_FINE_TUNING_MAX_MACS
    # A head on the squeezes has large weights, which turn Muon's steps into large changes of the logits.
    dense = find_output_node(model.graph)
    is_sensitive = not model.has_new_head and find_feature_node(dense) is not dense.inputs[0]
    if tunes_all or (is_cheap and not is_sensitive) or sample_count >= FULL_FINE_TUNING_MIN_SAMPLE_COUNT:
        uses_adam = is_sensitive and "optimizer" not in given
        return head | ({"optimizer": "adam", "lr": 1e-4, "weight_decay": 0.0} if uses_adam else {})
    if model.kept_classes and not given.keys() & (_STEP_OPTIONS | {"epochs", "freeze"}):
        return get_last_stage_defaults(sample_count) | {"freeze": ["backbone"], "epochs": 0}
    if model.has_new_head and "epochs" not in given:
        head |= {"interpolate": True, "early_stopping": True}
    return get_last_stage_defaults(sample_count, has_optimizer="optimizer" in given) | head


def compute_class_weights(recipe: Recipe, data: DatasetSplits, labels: list[str]) -> np.ndarray | None:
    given = recipe.class_weight
    if given is None:
        return None
    if given == "balanced":
        weights = data.objective.compute_balanced_weights(
            data.train.count_per_class(len(labels)), len(data.train)
        )
    elif isinstance(given, Mapping):
        if unknown := sorted(given.keys() - set(labels)):
            raise SenetError(
                f"class_weight names {format_list(unknown)}, but the classes are {format_list(labels)}."
            )
        weights = np.array([given.get(label, 1) for label in labels])
    else:
        weights = np.array(given)
    if weights.shape != (len(labels),) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise SenetError(f"class_weight needs {len(labels)} weights, none of them negative.")
    return weights.astype(np.float32)
