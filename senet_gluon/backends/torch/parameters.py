"""A block's parameters on a device, with the trainable ones as views of one flat buffer."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from senet_gluon.backends.protocol import Arrays
from senet_gluon.graph.ir import Shape

_ALIGNMENT = 64  # elements; the fastest kernels need aligned addresses


class FlatLayout:
    """With one buffer, an update or an all-reduce takes a few kernels, whatever the number of layers."""

    def __init__(self, groups: list[dict[str, Shape]], device: torch.device) -> None:
        """The members of a group are adjacent, with no padding between them."""
        self._shapes = {name: shape for group in groups for name, shape in group.items()}
        self._slices: dict[str, slice] = {}
        self.group_slices: list[slice] = []
        self._device, end = device, 0
        for group in groups:
            start = end = -(-end // _ALIGNMENT) * _ALIGNMENT
            for name, shape in group.items():
                self._slices[name] = slice(end, end := end + int(np.prod(shape)))
            self.group_slices.append(slice(start, end))
        self._size = end

    def create_buffer(self) -> Tensor:
        return torch.zeros(self._size, device=self._device)

    def create_views(self, buffer: Tensor) -> dict[str, Tensor]:
        """In MXNet's shapes. Arrays with four axes are stored channels last."""
        views = {}
        for name, shape in self._shapes.items():
            flat = buffer[self._slices[name]]
            is_filter = len(shape) == 4
            views[name] = (
                flat.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
                if is_filter
                else flat.view(shape)
            )
        return views

    def read_arrays(self, buffer: Tensor) -> Arrays:
        views = self.create_views(buffer.to("cpu", copy=True))
        return {name: np.ascontiguousarray(view.numpy()) for name, view in views.items()}

    def write_arrays(self, buffer: Tensor, arrays: Mapping[str, np.ndarray]) -> None:
        host = torch.zeros(self._size)
        for name, view in self.create_views(host).items():
            view.numpy()[...] = arrays[name]
        buffer.copy_(host)
