"""Prediction with PyTorch's operators."""

from functools import lru_cache

import numpy as np
import torch

from senet_gluon.backends.torch.cuda import configure_cudnn, to_device
from senet_gluon.backends.torch.lowering import LoweredGraph, to_tensor
from senet_gluon.graph.execution import MXNET_LOCK
from senet_gluon.graph.ir import Graph
from senet_gluon.runtime import Context


class TorchRunner:
    def __init__(self, graph: Graph, context: Context, uses_bfloat16: bool) -> None:
        self._graph, self._device, self._uses_bfloat16 = graph.copy(), to_device(context), uses_bfloat16
        self._parameters = {n: to_tensor(v, self._device) for n, v in self._graph.get_parameters().items()}
        self._get_lowered = lru_cache(64)(
            lambda size: LoweredGraph(self._graph.copy(size), self._device, training=False)
        )
        self._get_lowered(1)  # raises for an unsupported operator

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        # The lock also covers the cuDNN settings, which are global.
        with (
            MXNET_LOCK,
            torch.no_grad(),
            configure_cudnn(),
            torch.autocast(self._device.type, torch.bfloat16, self._uses_bfloat16),
        ):
            lowered = self._get_lowered(len(inputs))
            outputs, _ = lowered(
                lowered.select_variables(self._parameters | {"data": to_tensor(inputs, self._device)}), []
            )
        return [np.ascontiguousarray(output.float().cpu().numpy()) for output in outputs]
