"""The training step on `gluon.Trainer`, over several devices and ranks."""

from itertools import batched

import numpy as np

from senet_gluon.backends.mxnet.accelerate import Accelerated
from senet_gluon.backends.mxnet.optimizers import get_optimizer_state, load_optimizer_state
from senet_gluon.backends.protocol import (
    Arrays,
    StepOutputs,
    TrainingBatch,
    average_replicas,
    select_average,
    select_replica,
)
from senet_gluon.backends.task import TrainingTask, partition_parameters
from senet_gluon.data.deferred_images import NetworkInputs
from senet_gluon.graph.tracing import assign_parameter, get_parameter_value, overwrite
from senet_gluon.models.initialization import GlobalStream, reseed
from senet_gluon.objective import MIN_PROBABILITY
from senet_gluon.runtime import NDArray, gluon, mx

_MAX_FINITE_CHECK_ARRAYS = 200  # given more, multi_all_finite overruns its stack


class MxnetTrainingBackend:
    def __init__(self, task: TrainingTask) -> None:
        self._task, self._group, self._contexts = task, task.process_group, task.contexts
        self._block, self._loss = task.forward, task.create_loss()
        self._uses_randomness = True
        if task.accelerate:
            self._block = Accelerated(task.forward, task.input_shape, precision=task.precision)
            is_opaque = task.custom_loss is not None or isinstance(task.optimizer, mx.optimizer.SGLD)
            self._uses_randomness = is_opaque or self._block.draws_random_numbers(task.contexts[0])
        self._trainable, self._untrained = partition_parameters(task.net)
        # A list, because Trainer would sort a dict by Gluon's generated names.
        self._trainer = gluon.Trainer([*self._trainable.values()], task.optimizer, update_on_kvstore=False)
        self._average: dict[str, NDArray] = {}
        self._finished: list[StepOutputs] = []
        self._in_flight: tuple[list[NDArray], list[NDArray]] | None = None
        self.description = f"{', '.join(map(str, task.contexts))} with MXNet"
        # Several ranks exchange gradients through the host, and so wait in each step anyway.
        self.synchronization_interval = 10 if self._group.shard.size == 1 else 1

    def run_step(self, batch: TrainingBatch, learning_rate: float, step_index: int) -> None:
        self._read_in_flight()  # stay one step ahead at most, since each queued step holds its activations
        if self._uses_randomness:
            reseed(self._task.seed, GlobalStream.DROPOUT, step_index, self._group.shard.rank)
        inputs, *loss_arguments = (self._split(values) for values in batch if values is not None)
        with mx.autograd.record():
            outputs = [self._forward(x) for x in inputs]
            losses = [self._loss(*arguments) for arguments in zip(outputs, *loss_arguments)]
        if losses:
            mx.autograd.backward(losses)
        self._zero_stale_gradients()
        self._trainer.allreduce_grads()
        if self._group.shard.size > 1:
            self._sum_gradients_over_ranks()
        if self._trainer.optimizer.lr_scheduler is None:
            self._trainer.set_learning_rate(learning_rate)
        self._trainer.update(self._task.input_shape[0])  # the nominal size, so a short batch weighs less
        for parameter in self._trainable.values():
            if parameter.grad_req == "add":
                parameter.zero_grad()
        self._in_flight = outputs, losses

    def update_average(self, fraction: float) -> None:
        mx.nd.waitall()  # the backward pass writes BatchNorm's statistics without telling the engine
        for name, parameter in (self._trainable | self._untrained).items():
            current = parameter.list_data()[0]
            average = self._average.get(name, 0)
            self._average[name] = average + fraction * (current - average)

    def _read_in_flight(self) -> None:
        if self._in_flight:
            (outputs, losses), self._in_flight = self._in_flight, None
            loss = sum(float(shard.asnumpy().sum()) for shard in losses)
            self._finished.append(StepOutputs(self._concatenate(outputs), loss))

    def collect_step_outputs(self) -> list[StepOutputs]:
        self._read_in_flight()
        finished, self._finished = self._finished, []
        return finished

    def predict_logits(self, inputs: NetworkInputs) -> np.ndarray:
        return self._concatenate([self._forward(x) for x in self._split(inputs)])

    def _forward(self, x: NDArray) -> NDArray:
        outputs = self._block(x).reshape((0, -1))
        return (outputs + MIN_PROBABILITY).log() if self._task.ends_in_softmax else outputs

    def _split(self, values: NetworkInputs) -> list[NDArray]:
        assert isinstance(values, np.ndarray)
        contexts, values = self._contexts[: len(values)], values.astype(np.float32, copy=False)
        return gluon.utils.split_and_load(values, contexts, even_split=False) if contexts else []

    def _concatenate(self, outputs: list[NDArray]) -> np.ndarray:
        empty = np.zeros((0, self._task.class_count), np.float32)  # for a rank without samples
        return np.concatenate([empty, *(output.asnumpy() for output in outputs)])

    def _zero_stale_gradients(self) -> None:
        """An idle device, or an unused parameter, would contribute its previous gradient again."""
        for parameter in self._trainable.values():
            for data, gradient in zip(parameter.list_data(), parameter.list_grad()):
                if not data._fresh_grad:
                    gradient[:] = 0
                    data._fresh_grad = True

    def _sum_gradients_over_ranks(self) -> None:
        gradients = [parameter.list_grad() for parameter in self._trainable.values()]
        total = self._group.sum(np.concatenate([copies[0].asnumpy().ravel() for copies in gradients]))
        for copies, values in zip(gradients, np.split(total, np.cumsum([g[0].size for g in gradients]))):
            for gradient in copies:
                overwrite(gradient, values.reshape(gradient.shape))

    def has_finite_parameters(self) -> bool:
        """A finite loss is no evidence, since oneDNN's ReLU turns NaN into 0."""
        parameters = (self._trainable | self._untrained).values()
        arrays = [p.list_data()[0] for p in parameters if p.dtype in ("float32", np.float32)]
        groups = batched(arrays, _MAX_FINITE_CHECK_ARRAYS)
        return all(mx.nd.multi_all_finite(*group, num_arrays=len(group)).asscalar() for group in groups)

    def _gather_replicas(self, parameter: gluon.Parameter) -> np.ndarray:
        mx.nd.waitall()  # the backward pass writes BatchNorm's statistics without telling the engine
        return self._group.gather(np.stack([data.asnumpy() for data in parameter.list_data()]))

    def average_running_statistics(self) -> None:
        if self._group.shard.size * len(self._contexts) > 1:
            for parameter in self._untrained.values():
                assign_parameter(parameter, average_replicas(self._gather_replicas(parameter)))

    def get_state(self) -> Arrays:
        state = {f"weight/{name}": get_parameter_value(p) for name, p in self._trainable.items()}
        state |= get_optimizer_state(self._trainer, list(self._trainable))
        state |= {f"average/{name}": values.asnumpy() for name, values in self._average.items()}
        return state | {f"replicas/{name}": self._gather_replicas(p) for name, p in self._untrained.items()}

    def load_state(self, state: Arrays, step_count: int) -> None:
        for name, parameter in self._trainable.items():
            assign_parameter(parameter, state[f"weight/{name}"])
        load_optimizer_state(self._trainer, self._trainable, state, step_count)
        self._average = {
            name: mx.nd.array(values, self._contexts[0]) for name, values in select_average(state).items()
        }
        shard, device_count = self._group.shard, len(self._contexts)
        for name, parameter in self._untrained.items():
            for index, data in enumerate(parameter.list_data(), shard.rank * device_count):
                overwrite(data, select_replica(state[f"replicas/{name}"], index, shard.size * device_count))

    def get_block(self) -> gluon.Block:
        return self._task.net

    def get_trainer(self) -> gluon.Trainer:
        return self._trainer

    def close(self) -> None:
        mx.nd.waitall()
