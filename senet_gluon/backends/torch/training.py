"""The training backend on PyTorch. The Gluon block stays on the CPU, and gets the weights back."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from senet_gluon.backends.protocol import (
    Arrays,
    StepOutputs,
    TrainingBatch,
    average_replicas,
    select_average,
    select_replica,
)
from senet_gluon.backends.task import TrainingTask, partition_parameters
from senet_gluon.backends.torch.cuda import capture_graph, configure_cudnn, stage_for_upload, to_device
from senet_gluon.backends.torch.distributed import join_torch_distributed
from senet_gluon.backends.torch.lowering import LoweredGraph
from senet_gluon.backends.torch.optimizers import FlatOptimizer
from senet_gluon.backends.torch.parameters import FlatLayout
from senet_gluon.backends.torch.step import ForwardPass, Tensors, compute_gradients
from senet_gluon.backends.torch.verification import trace_for_torch, trace_loss, verify_lowering
from senet_gluon.data.deferred_images import DeferredImages, NetworkInputs
from senet_gluon.environment import log, log_fallback
from senet_gluon.equivalence import BFLOAT16_STEP, GRADIENTS, Results, VerificationError, find_mismatch
from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.graph.ir import Shape
from senet_gluon.graph.tracing import assign_parameter, get_named_parameters, get_parameter_values
from senet_gluon.models.initialization import GlobalStream, derive_seed
from senet_gluon.runtime import gluon

# Compiling takes about a minute, and saves about that much over this many convolution outputs.
_COMPILE_MIN_ACTIVATION_COUNT = 3e12


class TorchTrainingBackend:
    def __init__(self, task: TrainingTask) -> None:
        self._task, self._group, self._device = task, task.process_group, to_device(task.contexts[0])
        self._exit_stack = ExitStack()
        is_cuda = self._device.type == "cuda"
        gpu_name = f" ({torch.cuda.get_device_name(self._device)})" if is_cuda else ""
        self.description = f"{task.contexts[0]}{gpu_name} with PyTorch"
        self.synchronization_interval = 100 if is_cuda else 10
        self._graphs = {
            mode: trace_for_torch(task.forward, [task.input_shape], mode, "network") for mode in (True, False)
        }
        verify_lowering(self._graphs[True], task.forward, self._device, "network")
        loss_block, self._loss_graph = trace_loss(
            task.create_loss(), task.input_shape[0], task.class_count, task.loss_weight_width
        )
        verify_lowering(self._loss_graph, loss_block, self._device, "loss")

        trainable, untrained = partition_parameters(task.net)
        self._optimizer: FlatOptimizer = FlatOptimizer(
            task.optimizer, trainable, task.input_shape[0], self._device
        )
        optimizer = self._optimizer
        self._untrained_layout = FlatLayout([{name: p.shape} for name, p in untrained.items()], self._device)
        self._untrained = self._untrained_layout.create_buffer()
        self._gradients = optimizer.layout.create_views(optimizer.gradients)
        # `.data` gives each view a version counter of its own, so that autograd treats it as a leaf.
        self._parameters = {
            n: v.data.requires_grad_() for n, v in optimizer.layout.create_views(optimizer.weights).items()
        }
        self._parameters |= {
            n: v.data for n, v in self._untrained_layout.create_views(self._untrained).items()
        }
        self._is_block_newer = True

        self._resident_images: dict[int, tuple[np.ndarray, Tensor]] = {}
        self._fast_step: tuple[Shape, Tensors, Callable[[], Tensor]] | None = None
        self._update: Callable[[], None] | None = None
        self._outputs: list[Tensor] = []
        self._averages: list[tuple[FlatLayout, Tensor, Tensor]] = []  # each with its source buffer
        self._get_forward, self._get_loss = cache(self._create_forward), cache(self._create_loss)
        if is_cuda:
            self._exit_stack.enter_context(torch.cuda.device(self._device))
        self._exit_stack.enter_context(torch.random.fork_rng([self._device] * is_cuda))
        self._exit_stack.enter_context(join_torch_distributed(self._group, self._device))

    def _create_forward(self, shape: Shape, training: bool, compiles: bool = False) -> ForwardPass:
        network = LoweredGraph(
            self._graphs[training].resized(lambda _: shape), self._device, training, compiles
        )
        return ForwardPass(
            network,
            self._parameters,
            self._task.precision == "bfloat16",
            self._task.ends_in_softmax,
            compiles,
        )

    def _create_loss(self, batch_size: int) -> LoweredGraph:
        return LoweredGraph(self._loss_graph.copy(batch_size), self._device, training=True)

    def _stage_inputs(self, inputs: NetworkInputs, **others: np.ndarray | None) -> Tensors:
        """Host tensors, apart from a whole data set, which is uploaded once."""
        arrays, resident = dict(others), {}
        if isinstance(inputs, DeferredImages):
            arrays |= {"mean": np.array(inputs.preprocessing.mean), "std": np.array(inputs.preprocessing.std)}
            arrays["mixup_lambda"] = None if inputs.mixup_lambda is None else np.array([inputs.mixup_lambda])
            resident["transforms"] = stage_for_upload(inputs.transforms, self._device)
            if inputs.is_resident and id(inputs.pixels) not in self._resident_images:
                self._resident_images[id(inputs.pixels)] = (
                    inputs.pixels,
                    torch.tensor(inputs.pixels, device=self._device),
                )
            resident["pixels"] = (
                self._resident_images[id(inputs.pixels)][1]
                if inputs.is_resident
                else stage_for_upload(inputs.pixels, self._device)
            )
        else:
            arrays["inputs"] = inputs
        staged = {
            key: values.astype(np.float32, copy=False) for key, values in arrays.items() if values is not None
        }
        return resident | {key: stage_for_upload(values, self._device) for key, values in staged.items()}

    def _upload(self, staged: Tensors) -> Tensors:
        return {key: tensor.to(self._device, non_blocking=True) for key, tensor in staged.items()}

    def run_step(self, batch: TrainingBatch, learning_rate: float, step_index: int) -> None:
        self._read_block_if_newer()
        shape, task = batch.inputs.shape, self._task
        seed = derive_seed(task.seed, GlobalStream.DROPOUT, step_index, self._group.shard.rank)
        self._optimizer.set_learning_rate(learning_rate, step_index)
        if shape[0]:
            staged = self._stage_inputs(batch.inputs, targets=batch.targets, loss_weights=batch.loss_weights)
            self._outputs.append(self._run_forward_and_backward(shape, staged, seed))
        else:
            self._optimizer.gradients.zero_()
            self._outputs.append(torch.zeros(1, task.class_count, device=self._device))
        if self._group.shard.size > 1:
            torch.distributed.all_reduce(self._optimizer.gradients)
        if self._update is None:
            self._update = self._optimize(
                self._optimizer.update, lambda: self._optimizer.update, seed, "the update"
            )
        self._update()

    def _run_forward_and_backward(self, shape: Shape, staged: Tensors, seed: int) -> Tensor:
        """A short batch occurs once in an epoch, and stays eager."""
        is_full = shape[0] == len(self._group.shard.select(np.arange(self._task.input_shape[0])))
        with configure_cudnn(is_full, self._task.deterministic, allow_tf32=True):
            if not is_full:
                self._seed(seed)
                return self._bind_step(shape, self._upload(staged), compiles=False)()
            if self._fast_step is None or self._fast_step[0] != shape:
                self._fast_step = None  # releases the previous size's memory
                resident = [images for _, images in self._resident_images.values()]
                static = {
                    k: t if any(t is r for r in resident) else t.to(self._device, copy=True)
                    for k, t in staged.items()
                }
                compiles = self._should_compile(shape)
                eager = self._bind_step(shape, static, compiles=False)
                step = self._optimize(
                    eager, partial(self._bind_step, shape, static, compiles), seed, "the step", compiles
                )
                self._fast_step = shape, static, step
            _, static, step = self._fast_step
            for key, tensor in staged.items():
                if tensor is not static[key]:
                    static[key].copy_(tensor, non_blocking=True)
            self._seed(seed)
            return step().clone()

    def _bind_step(self, shape: Shape, batch: Tensors, compiles: bool) -> Callable[[], Tensor]:
        return partial(
            compute_gradients,
            self._get_forward(shape, True, compiles),
            self._get_loss(shape[0]),
            batch,
            self._gradients,
        )

    def _seed(self, seed: int) -> None:
        is_cuda = self._device.type == "cuda"
        (
            torch.cuda.default_generators[self._device.index] if is_cuda else torch.default_generator
        ).manual_seed(seed)

    def _should_compile(self, shape: Shape) -> bool:
        compiles = self._task.compile is True
        if self._task.compile == "auto" and self._device.type == "cuda":
            shapes = self._graphs[True].resized(lambda _: shape).infer_shapes()
            count = sum(math.prod(output) for node, output in shapes.items() if node.op == "Convolution")
            compiles = count * self._task.steps_per_shape >= _COMPILE_MIN_ACTIVATION_COUNT
        if compiles:
            log.info("Compiling the step for inputs of shape %s.", shape)
        return compiles

    def _optimize[T](
        self,
        eager: Callable[[], T],
        create_fast: Callable[[], Callable[[], T]],
        seed: int,
        name: str,
        compiles: bool = False,
    ) -> Callable[[], T]:
        """The captured form of `create_fast()` if it matches `eager`, and else `eager`. The state is
        unchanged.
        """
        if not self._task.accelerate or not (compiles or self._device.type == "cuda"):
            return eager
        optimizer = self._optimizer
        buffers = [optimizer.weights, optimizer.gradients, self._untrained, *optimizer.states.values()]
        originals = [buffer.to("cpu", copy=True) for buffer in buffers]

        def restore() -> None:
            for buffer, original in zip(buffers, originals):
                buffer.copy_(original)

        def evaluate(function: Callable[[], T], weights: np.ndarray) -> Results:
            restore()
            optimizer.weights.copy_(torch.from_numpy(weights))
            self._seed(seed)
            output = function()
            if not isinstance(output, Tensor):
                return {"the update": optimizer.weights.cpu().numpy() - weights}
            changes = (self._untrained.cpu() - originals[2]).numpy()
            results = {
                f"the gradient of {key}": g
                for key, g in optimizer.layout.read_arrays(optimizer.gradients).items()
            }
            return results | {"the logits": output[:-1].cpu().numpy(), "the running statistics": changes}

        try:
            weights, tolerance = (
                originals[0].numpy(),
                BFLOAT16_STEP if self._task.precision == "bfloat16" else GRADIENTS,
            )
            fast = capture_graph(create_fast(), self._device)
            if mismatch := find_mismatch(
                [evaluate(fast, weights)], partial(evaluate, eager), [weights], tolerance
            ):
                raise VerificationError(str(mismatch))
            return fast
        except Exception as error:  # the eager form is unaffected by any such error
            log_fallback(f"Running {name} eagerly, which is slower", get_error_summary(error))
            return eager
        finally:
            restore()

    def _create_averages(self) -> None:
        sources = (
            (self._optimizer.layout, self._optimizer.weights),
            (self._untrained_layout, self._untrained),
        )
        self._averages = [(layout, layout.create_buffer(), source) for layout, source in sources]

    def update_average(self, fraction: float) -> None:
        if not self._averages:
            self._create_averages()
        for _, average, source in self._averages:
            average.lerp_(source, fraction)

    def collect_step_outputs(self) -> list[StepOutputs]:
        outputs, self._outputs = self._outputs, []
        rows = torch.cat(outputs).cpu().split([len(output) for output in outputs]) if outputs else ()
        return [StepOutputs(step[:-1].numpy(), float(step[-1, 0])) for step in rows]

    def predict_logits(self, inputs: NetworkInputs) -> np.ndarray:
        if not inputs.shape[0]:
            return np.zeros((0, self._task.class_count), np.float32)
        self._read_block_if_newer()
        with torch.no_grad(), configure_cudnn(deterministic=self._task.deterministic, allow_tf32=True):
            return (
                self._get_forward(inputs.shape, False)(self._upload(self._stage_inputs(inputs)))[0]
                .cpu()
                .numpy()
            )

    def has_finite_parameters(self) -> bool:
        self._read_block_if_newer()
        return bool(self._optimizer.weights.isfinite().all() & self._untrained.isfinite().all())

    def average_running_statistics(self) -> None:
        if self._group.shard.size > 1:
            self._read_block_if_newer()
            self._untrained.copy_(
                torch.from_numpy(average_replicas(self._group.gather(self._untrained.cpu().numpy()[None])))
            )

    def get_state(self) -> Arrays:
        self._read_block_if_newer()
        weights = self._optimizer.layout.read_arrays(self._optimizer.weights)
        untrained = self._untrained_layout.read_arrays(self._untrained)
        state = {f"weight/{name}": values for name, values in weights.items()} | self._optimizer.get_state()
        for layout, average, _ in self._averages:
            state |= {f"average/{name}": values for name, values in layout.read_arrays(average).items()}
        return state | {
            f"replicas/{name}": self._group.gather(values[None]) for name, values in untrained.items()
        }

    def load_state(self, state: Arrays, step_count: int) -> None:
        shard, values = self._group.shard, {}
        for name in self._parameters:
            is_trainable = name in self._gradients
            values[name] = (
                state[f"weight/{name}"]
                if is_trainable
                else select_replica(state[f"replicas/{name}"], shard.rank, shard.size)
            )
        self._write_parameters(values)
        if averages := select_average(state):
            self._create_averages()
            for layout, average, _ in self._averages:
                layout.write_arrays(average, averages)
        if step_count:
            self._optimizer.load_state(state)

    def _write_parameters(self, values: Arrays) -> None:
        self._optimizer.layout.write_arrays(self._optimizer.weights, values)
        self._untrained_layout.write_arrays(self._untrained, values)
        self._is_block_newer = False

    def _read_block_if_newer(self) -> None:
        if self._is_block_newer:
            self._write_parameters(get_parameter_values(self._task.net))

    def get_block(self) -> gluon.Block:
        if not self._is_block_newer:
            values = self._optimizer.layout.read_arrays(self._optimizer.weights)
            values |= self._untrained_layout.read_arrays(self._untrained)
            for name, parameter in get_named_parameters(self._task.net).items():
                assign_parameter(parameter, values[name])
            self._is_block_newer = True  # the caller may modify it
        return self._task.net

    def get_trainer(self) -> gluon.Trainer:
        raise SenetError(
            "run.trainer exists only with backend mxnet. The torch backend has no gluon.Trainer."
        )

    def close(self) -> None:
        with self._exit_stack:
            self.get_block()
        self._fast_step = self._update = None
        self._resident_images.clear()
