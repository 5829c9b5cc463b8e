"""One training run, from its options to a calibrated and saved Classifier."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from senet_gluon.backends.process_group import ProcessGroup, initialize_process_group
from senet_gluon.backends.selection import create_training_backend
from senet_gluon.backends.task import TrainingTask, partition_parameters, takes_class_indices
from senet_gluon.classifier.classifier import Classifier
from senet_gluon.data.hashing import NO_IDS
from senet_gluon.environment import log
from senet_gluon.environment.cuda import enforce_deterministic_cudnn
from senet_gluon.environment.signals import capture_stop_signals
from senet_gluon.graph.tracing import get_named_parameters, get_parameter_values
from senet_gluon.models.initialization import preserve_random_state
from senet_gluon.objective import Regression
from senet_gluon.training.config_file import write_config
from senet_gluon.training.early_stopping import should_stop_tuning
from senet_gluon.training.finalization import create_classifier
from senet_gluon.training.freezing import freeze_parameters
from senet_gluon.training.inputs import TrainingInputs
from senet_gluon.training.interpolation import StartingPoint, compute_trained_fraction, interpolate_parameters
from senet_gluon.training.linear_probe import fit_linear_probe
from senet_gluon.training.loop import run_training_loop
from senet_gluon.training.optimizers import create_optimizer
from senet_gluon.training.options import TrainingOptions
from senet_gluon.training.regression_head import are_in_target_units, find_regression_head, transform_outputs
from senet_gluon.training.resolution import ResolvedRun, resolve_run
from senet_gluon.training.run_directory import (
    History,
    get_default_directory,
    lock_run_directory,
    read_stored_config,
    write_curves,
    write_metrics,
)
from senet_gluon.training.state import Predictions, TrainingState
from senet_gluon.training.tensorboard import write_summaries

_DEFAULT_CHECKPOINT_SECONDS = 180
_START_SAMPLE_COUNT = 500
_TUNED_FRACTION = 0.6  # in the average with the linear probe


def run_training(options: TrainingOptions, creates_directory: bool) -> tuple[Classifier, Path | None]:
    out, resume = options.get("out"), options.get("resume", False)
    with (
        initialize_process_group() as group,
        capture_stop_signals(),
        preserve_random_state(),
        ExitStack() as stack,
    ):
        directory = stored = None
        if out is not None or creates_directory:
            directory = path = group.run_and_broadcast(lambda: Path(out or get_default_directory(resume)))
            stored = group.run_and_broadcast(lambda: read_stored_config(path, resume))
        run = resolve_run(options, directory, stored, group)
        if directory and group.is_main_process:
            stack.enter_context(lock_run_directory(directory, run.config, resume))
            if stored is None:
                write_config(directory / "config.toml", options)
        if run.options.get("deterministic"):
            stack.enter_context(enforce_deterministic_cudnn())
        means = [
            name
            for name in get_named_parameters(run.model.net)
            if name.endswith(("running_mean", "moving_mean"))
        ]
        fixed_means = {
            name for name in means if run.config.recipe.fixed_statistics or name in run.frozen_names
        }
        with freeze_parameters(run.model.net, run.frozen_names, fixed_means):  # the saved model isn't frozen
            inputs = TrainingInputs(run, fixed_means, group)
            classifier = create_classifier(run, inputs, *_train_network(run, inputs, directory, group))
        if directory and group.is_main_process:
            classifier.write_into(directory)
            write_metrics(directory, classifier.history)
            if classifier.history[-1]["epoch"]:
                write_curves(directory, classifier.history)
        group.wait_for_main_process()
    return classifier, directory


def _train_network(
    run: ResolvedRun, inputs: TrainingInputs, directory: Path | None, group: ProcessGroup
) -> tuple[History, Predictions | None]:
    """Linear probing, the loop and interpolation, as far as the recipe has them. Also returns the validation
    predictions.
    """
    net, recipe, objective = run.model.net, run.config.recipe, run.data.objective
    if isinstance(objective, Regression):
        find_regression_head(run.model)  # rejects an unsuitable head before any training
        if run.model.labels or are_in_target_units(
            inputs.predict(inputs.sample_training_data(64), 64), objective
        ):
            transform_outputs(run.model, 1 / objective.std, -objective.mean / objective.std)
    start, start_loss = (
        _capture_starting_point(run, inputs) if recipe.interpolate and run.model.labels else (None, 0)
    )
    if recipe.head_first:
        history, validation = _probe_and_tune(run, inputs, directory, group)
    else:
        state = _run_epochs(run, inputs, directory, group)
        history, validation = state.history, state.validation
    if start:
        peak_loss = 0 if "loss" in run.options else max(row.get("train_loss", 0) for row in history)
        has_diverged = peak_loss > 3 * start_loss + 3  # the margin covers label smoothing and augmentation
        validation = interpolate_parameters(
            net, start, has_diverged, validation, inputs.predict_validation, objective
        )
    return history, validation


def _probe_and_tune(
    run: ResolvedRun, inputs: TrainingInputs, directory: Path | None, group: ProcessGroup
) -> tuple[History, Predictions | None]:
    net, recipe, objective = run.model.net, run.config.recipe, run.data.objective
    validation = fit_linear_probe(
        net,
        inputs.get_graph(),
        (inputs.train, inputs.val),
        objective,
        run.class_weights,
        bool(run.model.kept_classes),
        run.placement.inference_config,
        group,
    )
    should_stop_early = None
    if recipe.early_stopping and validation:
        should_stop_early = partial(should_stop_tuning, validation, objective)
    if not recipe.epochs or (should_stop_early and should_stop_early([])):
        return [{"epoch": 0}], validation

    parameters = get_parameter_values(net)
    state = _run_epochs(run, inputs, directory, group, should_stop_early)
    # A continued model is averaged with its own starting weights instead.
    fraction = _TUNED_FRACTION if recipe.interpolate and not run.model.labels else 1
    probe = StartingPoint(
        "the linear probe's", parameters, 0 if state.stopped_early else fraction, validation
    )
    # The training loss shows divergence even if there are too few validation images for a test.
    has_diverged = state.history[-1]["train_loss"] > 2 * abs(state.history[0]["train_loss"]) + 0.1
    return state.history, interpolate_parameters(
        net, probe, has_diverged, state.validation, inputs.predict_validation, objective
    )


def _capture_starting_point(run: ResolvedRun, inputs: TrainingInputs) -> tuple[StartingPoint, float]:
    """Also returns its loss on the new training data."""
    samples, objective, earlier_ids = (
        run.data.train,
        run.data.objective,
        run.start.trained_on if run.start else NO_IDS,
    )
    earlier_count = len(np.setdiff1d(earlier_ids, np.asarray(samples.ids))) if len(earlier_ids) else None
    predictions = inputs.predict(inputs.sample_training_data(_START_SAMPLE_COUNT), _START_SAMPLE_COUNT)
    losses = objective.compute_losses(
        predictions.logits, objective.create_targets(predictions.labels, len(run.class_names))
    )
    fraction = compute_trained_fraction(len(samples), earlier_count, predictions, objective)
    return StartingPoint("the starting ones", get_parameter_values(run.model.net), fraction), float(
        losses.mean()
    )


def _create_task(run: ResolvedRun, inputs: TrainingInputs, group: ProcessGroup) -> TrainingTask:
    net, recipe, options, weights = run.model.net, run.config.recipe, run.options, run.class_weights
    return TrainingTask(
        net,
        inputs.forward,
        (recipe.batch_size, *inputs.shape[1:]),
        len(run.class_names),
        run.model.ends_in_softmax,
        run.data.objective,
        options.get("loss"),
        create_optimizer(options.get("optimizer"), recipe, run.model.graph, [*partition_parameters(net)[0]]),
        run.placement.contexts,
        group,
        run.config.seed,
        recipe.precision,
        bool(options.get("accelerate", True)),
        loss_weight_width=0
        if weights is None
        else run.data.objective.compute_loss_weights(np.ones((1, len(weights))), weights).shape[1],
        deterministic=bool(options.get("deterministic")),
        compile="auto" if (compiles := options.get("compile")) is None else compiles,
        steps_per_shape=recipe.epochs
        * inputs.train.sampler.batch_count
        / (4 if recipe.first_size < 1 else 1),
    )


def _run_epochs(
    run: ResolvedRun,
    inputs: TrainingInputs,
    directory: Path | None,
    group: ProcessGroup,
    should_stop_early: Callable[[History], bool] | None = None,
) -> TrainingState:
    recipe, options, data = run.config.recipe, run.options, run.data
    callbacks, seconds = [*options.get("callbacks", ())], options.get("checkpoint_seconds")
    if summaries := options.get("tensorboard"):
        callbacks.append(
            partial(
                write_summaries,
                Path(directory or "", "tensorboard") if summaries is True else Path(summaries),
                run,
            )
        )
    loaders = inputs.get_backend_loaders()
    with closing(create_training_backend(run.placement, _create_task(run, inputs, group))) as backend:
        ranks = f" on each of {group.shard.size} ranks" if group.shard.size > 1 else ""
        outputs = f"{len(run.class_names)} {'classes' if data.objective.has_classes else 'targets'}"
        log.info(
            "Training on %s%s in %s: %d images of %s, %d epochs, batch %d.",
            backend.description,
            ranks,
            recipe.precision,
            len(data.train),
            outputs,
            recipe.epochs,
            recipe.batch_size,
        )
        takes_indices = takes_class_indices(options.get("loss")) and data.objective.has_classes
        state = TrainingState(
            backend, recipe, data, run.class_names, *loaders, group, run.class_weights, takes_indices
        )
        if recipe.fixed_statistics and inputs.has_frozen_backbone and run.placement.backend == "mxnet":
            state.predict_on_runtime = inputs.predict  # twice as fast, and the cached maps suit it
        seconds = _DEFAULT_CHECKPOINT_SECONDS if seconds is None else seconds
        run_training_loop(state, directory, seconds, callbacks, should_stop_early)
        if recipe.ema:
            state.load_average()
    return state
