"""The interface between the training loop and the library that runs each step. It doesn't import MXNet."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from senet_gluon.data.deferred_images import NetworkInputs

if TYPE_CHECKING:
    from senet_gluon.runtime import gluon

type Arrays = dict[str, np.ndarray]


class TrainingBatch(NamedTuple):
    """This rank's shard, which may be empty."""

    inputs: NetworkInputs  # DeferredImages only for the torch backend
    targets: np.ndarray  # after mixup and label smoothing, or class indices if the loss takes those
    loss_weights: np.ndarray | None


class StepOutputs(NamedTuple):
    logits: np.ndarray  # (sample_count, class_count)
    loss: float  # summed over this rank's samples


class TrainingBackend(Protocol):
    """Between creation and `close`, the backend owns the parameters, and the block may be out of date."""

    description: str  # for the log
    synchronization_interval: int  # the loop calls `collect_step_outputs` after at most this many steps

    def run_step(self, batch: TrainingBatch, learning_rate: float, step_index: int) -> None:
        """Enqueue the forward pass, backward pass, all-reduce and update, without waiting for them."""

    def update_average(self, fraction: float) -> None:
        """Move the parameters' moving average, which starts at zero, by `fraction` of the way to them."""

    def collect_step_outputs(self) -> list[StepOutputs]:
        """Wait, and return one entry for each step since the last call."""

    def predict_logits(self, inputs: NetworkInputs) -> np.ndarray: ...

    def has_finite_parameters(self) -> bool: ...

    def average_running_statistics(self) -> None:
        """Give every replica the mean of their BatchNorm statistics."""

    def get_state(self) -> Arrays:
        """Keys are weight/*, momentum/*, optimizer/*, average/* and replicas/*, with MXNet's conventions."""

    def load_state(self, state: Arrays, step_count: int) -> None: ...

    def get_block(self) -> "gluon.Block":
        """The block with the current parameters. Changes to them apply from the next step."""

    def get_trainer(self) -> "gluon.Trainer": ...

    def close(self) -> None:
        """Leave the final parameters in the block."""


def select_replica(rows: np.ndarray, index: int, replica_count: int) -> np.ndarray:
    """One replica's row of a replicas/* array, or the mean if the number of replicas has changed."""
    return rows[index] if len(rows) == replica_count else average_replicas(rows)


def average_replicas(rows: np.ndarray) -> np.ndarray:
    """In float64, so that frozen parameters keep their exact values."""
    return rows.mean(axis=0, dtype=np.float64).astype(rows.dtype)


def select_average(state: Arrays) -> Arrays:
    return {
        key.removeprefix("average/"): values for key, values in state.items() if key.startswith("average/")
    }
