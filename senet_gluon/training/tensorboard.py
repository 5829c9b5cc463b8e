"""Writing each epoch's scalars and gate histograms for TensorBoard."""

from pathlib import Path

import numpy as np

from senet_gluon.data.loaders import iterate_sequential_batches
from senet_gluon.graph.execution import Executable
from senet_gluon.graph.se_blocks import find_se_blocks
from senet_gluon.graph.tracing import trace
from senet_gluon.training.resolution import ResolvedRun
from senet_gluon.training.state import TrainingState

_GATE_SAMPLE_COUNT = 32


def write_summaries(directory: Path, run: ResolvedRun, state: TrainingState) -> None:
    """An `after_epoch` hook. It closes its file each time, so a killed run loses nothing."""
    from tensorboardX import SummaryWriter

    gates = _record_gates(run, state)
    if not state.process_group.is_main_process:
        return
    rate = state.recipe.get_learning_rate(
        state.step - 1, state.recipe.epochs * state.loader.sampler.batch_count
    )
    has_schedule = getattr(run.options.get("optimizer"), "lr_scheduler", None) is None
    with SummaryWriter(
        str(directory), filename_suffix=f".{state.epoch}", comet_config={"disabled": True}
    ) as writer:
        for name, value in (state.history[-1] | ({"learning_rate": rate} if has_schedule else {})).items():
            if name not in ("epoch", "val_count"):
                writer.add_scalar(
                    name.replace("train_", "train/").replace("val_", "val/"), value, state.epoch
                )
        for name, values in gates.items():
            writer.add_histogram(f"gates/{name}", values, state.epoch)


def _record_gates(run: ResolvedRun, state: TrainingState) -> dict[str, np.ndarray]:
    if run.model.graph is None:
        return {}
    samples = run.data.val or run.data.train
    inputs = next(
        iterate_sequential_batches(
            samples.subset(np.arange(min(len(samples), _GATE_SAMPLE_COUNT))),
            run.config.preprocessing,
            _GATE_SAMPLE_COUNT,
        )
    ).inputs
    graph = trace(state.net, inputs.shape)
    gates = {se_block.name: se_block.gates for se_block in find_se_blocks(graph)}
    return (
        dict(zip(gates, Executable(graph.with_outputs([*gates.values()]), interpreted=True)(inputs)))
        if gates
        else {}
    )
