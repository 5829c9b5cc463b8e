"""The state of a `gluon.Trainer`'s optimizer, as the arrays of a checkpoint."""

from collections.abc import Iterator

import numpy as np

from senet_gluon.graph.tracing import overwrite
from senet_gluon.runtime import NDArray, gluon, mx

_DERIVED_ATTRIBUTES = {"lr", "rescale_grad", "num_update"}  # set in each step, or from the step count


def get_optimizer_state(trainer: gluon.Trainer, names: list[str]) -> dict[str, np.ndarray]:
    arrays = {
        f"momentum/{names[index]}{path}": array.asnumpy()
        for index, state in trainer._updaters[0].states.items()
        for path, array in _iterate_arrays(state)
    }
    return arrays | get_optimizer_scalars(trainer.optimizer)


def get_optimizer_scalars(optimizer: mx.optimizer.Optimizer) -> dict[str, np.ndarray]:
    return {
        f"optimizer/{key}": np.array([v])
        for key, v in vars(optimizer).items()
        if isinstance(v, float) and key not in _DERIVED_ATTRIBUTES
    }


def load_optimizer_state(
    trainer: gluon.Trainer, params: dict[str, gluon.Parameter], state: dict[str, np.ndarray], step: int
) -> None:
    if not step:
        return
    optimizer = trainer.optimizer
    for index, (name, param) in enumerate(params.items()):
        for weight, updater in zip(param.list_data(), trainer._updaters):
            updater.states[index] = optimizer.create_state_multi_precision(index, weight)
            updater.states_synced[index] = True
            for path, array in _iterate_arrays(updater.states[index]):
                overwrite(array, state[f"momentum/{name}{path}"])
    # Adam's corrections and any scheduler go by the count of updates.
    optimizer.begin_num_update = optimizer.num_update = optimizer.begin_num_update + step
    for key, value in state.items():
        if key.startswith("optimizer/"):
            setattr(optimizer, key.removeprefix("optimizer/"), value.item())


def _iterate_arrays(state: object, path: str = "") -> Iterator[tuple[str, NDArray]]:
    if isinstance(state, NDArray):
        yield path, state
    elif isinstance(state, tuple | list):
        for index, part in enumerate(state):
            yield from _iterate_arrays(part, f"{path}/{index}")
