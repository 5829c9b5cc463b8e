"""Resolving the options, once, into the data, the model and the config of a run."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from senet_gluon.backends.process_group import ProcessGroup
from senet_gluon.backends.selection import Placement, select_placement
from senet_gluon.classifier.classifier import Classifier
from senet_gluon.data.gluon_loader import LoaderDataset, is_loader
from senet_gluon.data.sources import is_path_list
from senet_gluon.data.splits import DatasetSplits, load_splits
from senet_gluon.data.tables import TableOptions
from senet_gluon.environment import log_fallback
from senet_gluon.errors import SenetError
from senet_gluon.graph.trace_verification import trace_and_verify
from senet_gluon.graph.tracing import (
    NotHybridizableError,
    assign_parameter,
    get_named_parameters,
    get_parameter_value,
    get_parameter_values,
)
from senet_gluon.models.factory import GateOptions
from senet_gluon.models.initialization import reseed
from senet_gluon.runtime import gluon, mx
from senet_gluon.training.config import TrainingConfig
from senet_gluon.training.fingerprints import (
    compute_content_digest,
    compute_digest,
    describe_object,
    describe_transform,
    hash_array,
)
from senet_gluon.training.freezing import find_frozen_parameters
from senet_gluon.training.model_setup import (
    PreparedModel,
    adopt_starting_classes,
    get_gate_options,
    load_starting_model,
    prepare_model,
    select_checkpoint,
)
from senet_gluon.training.options import TrainingOptions
from senet_gluon.training.recipe_selection import compute_class_weights, resolve_recipe

# Stored in run.json if they are plain values or paths. The recipe and the seed have keys of their own.
_STORED_ARGUMENTS = [
    "data",
    "val",
    "model",
    "weights",
    "downloads_weights",
    "quick",
    "with_se",
    "reduction",
    "skip_bad",
    "fine_tune",
    "accelerate",
    "deterministic",
    "objective",
    "group_column",
    "tensorboard",
]
_STORED_DATACLASSES = {"gates": GateOptions, "table": TableOptions}


@dataclass(frozen=True)
class ResolvedRun:
    options: TrainingOptions
    config: TrainingConfig
    data: DatasetSplits
    start: Classifier | None
    model: PreparedModel
    class_names: list[str]
    class_weights: np.ndarray | None
    frozen_names: frozenset[str]
    placement: Placement


def resolve_run(
    options: TrainingOptions, directory: Path | None, stored: TrainingConfig | None, group: ProcessGroup
) -> ResolvedRun:
    """The errors that are quick to detect come before the scan of the data, which can take minutes."""
    options = _apply_stored_arguments(options, stored) if stored else options
    seed, placement = (
        options.get("seed") or 0,
        select_placement(options.get("ctx"), options.get("backend") or "auto"),
    )
    if not 0 <= seed < 2**63:
        raise SenetError(f"seed must be an integer from 0; got {seed}.")
    if directory is None and "checkpoint_seconds" in options:
        raise SenetError("checkpoint_seconds can't be applied without out=, since no checkpoint is written.")
    if directory is None and options.get("tensorboard") is True:
        raise SenetError(
            "tensorboard=True writes into the run's directory. Pass out=, or a directory as tensorboard=."
        )
    start = load_starting_model(options)
    reseed(seed)  # for the transforms that run during the scan
    data = _load_data(options, start, stored)
    if options.get("workers") and not data.train.threadsafe:
        raise SenetError(
            "workers can't be applied to a Dataset or DataLoader, which is read on the calling thread."
        )
    model = prepare_model(options, start, data, placement.block_contexts, stored)
    if placement.backend == "torch":
        placement = _check_torch_support(options, model, placement, stored)
    if options.get("compile") is True and (
        placement.backend != "torch" or options.get("accelerate") is False
    ):
        raise SenetError("compile=True needs the torch backend, and accelerate=True.")
    contexts = placement.contexts
    if directory:
        try:
            trace_and_verify(model.net, (1, *model.preprocessing.shape))
        except NotHybridizableError as error:
            raise SenetError(f"{error} Without out=, it can be trained but not saved.") from error
    parameters = get_named_parameters(model.net)
    if group.shard.size > 1:
        for name, value in group.run_and_broadcast(lambda: get_parameter_values(model.net)).items():
            assign_parameter(parameters[name], value)

    fine_tune = options.get("fine_tune", start is not None) or False
    recipe = resolve_recipe(options, model, data, fine_tune, placement, stored.recipe if stored else None)
    recipe = replace(recipe, precision=group.run_and_broadcast(lambda: recipe.precision))
    if recipe.batch_size < group.shard.size * len(contexts):
        raise SenetError(
            f"batch_size={recipe.batch_size} is less than the replica count "
            f"(world_size={group.shard.size}, device_count={len(contexts)})."
        )
    source_names = data.labels if data.has_fixed_classes else [*map(str, range(model.class_count))]
    class_names, frozen_names = (
        model.labels or source_names,
        find_frozen_parameters(model.net, model.graph, recipe.freeze),
    )
    weights = options.get("weights") or (start and select_checkpoint(options.get("model")))
    config = TrainingConfig(
        recipe,
        model.preprocessing,
        seed,
        data.split_rule,
        data=f"a DataLoader of {len(data.train.loader)} batches"
        if isinstance(data.train, LoaderDataset)
        else compute_digest(data.statistics.digest, source_names),
        network=compute_digest([(name, p.shape, p.grad_req) for name, p in parameters.items()]),
        content=compute_content_digest(data),
        frozen_weights=compute_digest(
            [hash_array(get_parameter_value(parameters[n])) for n in sorted(frozen_names)]
        ),
        model=_describe_model(options.get("model")),
        default_model=model.default_model,
        weights=_describe_model(weights),
        new_head=model.has_new_head,
        add_se=bool(options.get("with_se")),
        gates=get_gate_options(options).chosen,
        loss=describe_object(options.get("loss", "default")),
        optimizer_settings=""
        if isinstance(given := options.get("optimizer", ""), str)
        else describe_object(given),
        transform=describe_transform(options.get("transform")),
        arguments=_select_stored_arguments(options),
    )
    class_weights = compute_class_weights(recipe, data, class_names)
    return ResolvedRun(
        options, config, data, start, model, class_names, class_weights, frozen_names, placement
    )


def _check_torch_support(
    options: TrainingOptions, model: PreparedModel, placement: Placement, stored: TrainingConfig | None
) -> Placement:
    """If neither the device nor the backend was chosen, what PyTorch can't train runs on the CPU."""
    from senet_gluon.backends.torch.optimizers import validate_optimizer
    from senet_gluon.backends.torch.registry import UnsupportedByTorchError
    from senet_gluon.backends.torch.verification import trace_for_torch, trace_loss

    optimizer = options.get("optimizer") or (stored.recipe.optimizer if stored else "muon")
    try:
        kind = (
            mx.optimizer.Optimizer.opt_registry.get(optimizer.lower())
            if isinstance(optimizer, str)
            else type(optimizer)
        )
        if kind:
            validate_optimizer(kind)
        trace_for_torch(model.net, [(2, *model.preprocessing.shape)], True, "network")
        if loss := options.get("loss"):
            trace_loss(loss, 2, model.class_count, weight_width=0)
    except UnsupportedByTorchError as error:
        if options.get("ctx", "auto") != "auto" or options.get("backend") == "torch":
            raise
        log_fallback("Training on the CPU", error)
        return Placement("mxnet", [mx.cpu()])
    return placement


def _describe_model(model: object) -> str:
    return type(model).__name__ if isinstance(model, gluon.Block | Classifier) else str(model or "")


def _select_stored_arguments(options: TrainingOptions) -> dict[str, object]:
    arguments: dict[str, object] = {}
    for name, value in options.items():
        if name in _STORED_ARGUMENTS and isinstance(value, str | int | os.PathLike):
            arguments[name] = value
        elif isinstance(value, GateOptions | TableOptions):
            arguments[name] = asdict(value)
    return arguments


def _apply_stored_arguments(options: TrainingOptions, stored: TrainingConfig) -> TrainingOptions:
    arguments = {"seed": stored.seed, **(stored.arguments or {})}
    for name, kind in _STORED_DATACLASSES.items():
        if isinstance(values := arguments.get(name), dict):
            arguments[name] = kind(**values)
    return cast(TrainingOptions, arguments) | options


def _load_data(
    options: TrainingOptions, start: Classifier | None, stored: TrainingConfig | None
) -> DatasetSplits:
    source, val = options.get("data"), options.get("val")
    is_files = source is None or isinstance(source, str | os.PathLike) or is_path_list(source)
    holdout = 0.1 if is_files or options["holds_out_arrays"] else 0
    if (
        stored and stored.arguments is None and is_loader(val)
    ):  # formats 1 and 2 split as if there were no val
        val, holdout = (None, 0.1) if is_files else (val, 0)
    table, seed = options.get("table") or TableOptions(), options.get("seed") or 0
    table = replace(table, group_column=options.get("group_column", table.group_column))
    continues_regression = start is not None and not start.objective.has_classes
    objective = options.get("objective", "regression" if continues_regression else None)
    data = load_splits(source, val, holdout, seed, bool(options.get("skip_bad")), table, objective)
    pretraining_ids = np.union1d(data.pretraining_ids, start.trained_on) if start else data.pretraining_ids
    data = replace(data, pretraining_ids=pretraining_ids, split_rule=(stored or data).split_rule)
    if start and not (stored and (stored.new_head or stored.arguments is None)):
        data = adopt_starting_classes(data, start)
    data.describe_split()
    return data
