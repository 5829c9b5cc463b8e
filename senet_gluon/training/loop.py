"""The training loop, for any backend, with its checkpoints and stop signals."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from senet_gluon.environment import log
from senet_gluon.environment.signals import StopSignals, capture_stop_signals
from senet_gluon.errors import Interrupted, SenetError
from senet_gluon.training.callbacks import ProgressLog, UserCallback, run_hooks, select_hooks
from senet_gluon.training.checkpoints import read_checkpoint, write_checkpoint
from senet_gluon.training.run_directory import History, write_metrics
from senet_gluon.training.state import TrainingState


def run_training_loop(
    run: TrainingState,
    directory: Path | None,
    checkpoint_seconds: float,
    callbacks: Sequence[UserCallback],
    should_stop_early: Callable[[History], bool] | None = None,
) -> None:
    """Train until the last epoch, or until a callback or `should_stop_early` requests a stop."""
    step_hooks, epoch_hooks = (select_hooks(callbacks, event) for event in ("after_step", "after_epoch"))
    interval, sampler = 1 if step_hooks else run.backend.synchronization_interval, run.loader.sampler
    if directory:
        _restore_checkpoint(run, directory)
    progress = ProgressLog(run)
    with closing(progress.bar), capture_stop_signals() as signals, signals.defer():
        checkpointer = _Checkpointer(run, directory, checkpoint_seconds, signals)
        for epoch in range(len(run.history), run.recipe.epochs):
            if should_stop_early and should_stop_early(run.history):
                run.stopped_early = True
                break
            run.epoch, run.clock = epoch + 1, time.monotonic()
            for sampled in sampler.iterate_rounds(epoch, start=run.step - epoch * sampler.batch_count):
                for batch in run.loader.load_round(sampled):
                    run.enqueue_step(batch)
                    if len(run.pending) >= interval or checkpointer.is_urgent():
                        run.collect_steps()
                        progress.update()
                        should_stop = run_hooks(step_hooks, run)
                        checkpointer.save_or_stop(is_due=should_stop)
                        if should_stop:
                            run.finish_epoch()
                            return
                run.collect_steps()  # the sampler's next round depends on these outputs
            run.finish_epoch()
            checkpointer.save_or_stop(is_due=True)
            progress.log_epoch()
            if run_hooks(epoch_hooks, run):
                return
            checkpointer.save_or_stop(is_due=False)
    if run.validation is None:  # the checkpoint was already past the last epoch
        run.validate()


class _Checkpointer:
    def __init__(
        self, run: TrainingState, directory: Path | None, seconds: float, signals: StopSignals
    ) -> None:
        self._run, self._directory, self._seconds, self._signals = run, directory, seconds, signals
        self._deadline = time.monotonic() + seconds

    def is_urgent(self) -> bool:
        """Several ranks act only at the steps where all of them synchronize."""
        is_requested = self._signals.received is not None or time.monotonic() >= self._deadline
        return is_requested and self._run.process_group.shard.size == 1

    def save_or_stop(self, is_due: bool) -> None:
        """Save if any rank's deadline has passed. If any rank received a signal, save and raise."""
        run, group = self._run, self._run.process_group
        flags = [self._signals.received is not None, is_due or time.monotonic() >= self._deadline]
        should_stop, should_save = group.sum(np.array(flags, float))
        if should_stop or should_save:
            run.check_finite()
            if directory := self._directory:
                state = run.backend.get_state() | run.loader.sampler.state
                if group.is_main_process:
                    write_checkpoint(directory / "checkpoints", state, run.progress)
                    write_metrics(directory, run.history)
                group.wait_for_main_process()
            self._deadline = time.monotonic() + self._seconds
        if should_stop:
            advice = (
                f" Run it again with --resume to continue in {self._directory}." if self._directory else ""
            )
            raise Interrupted(
                f"Stopped after step {run.step}.{advice}", self._signals.received or signal.SIGTERM
            )


def _restore_checkpoint(run: TrainingState, directory: Path) -> None:
    if saved := run.process_group.run_and_broadcast(lambda: read_checkpoint(directory / "checkpoints")):
        state, run.progress = saved
        expected, stored = (
            {key: values.shape for key, values in arrays.items() if key.startswith("weight/")}
            for arrays in (run.backend.get_state(), state)
        )
        if expected != stored:
            raise SenetError("Can't resume with another network. Restore what the run started with.")
        run.backend.load_state(state, run.step)
        for key, values in run.loader.sampler.state.items():
            values[:] = state[key]
        log.info("Resuming from step %d.", run.step)
