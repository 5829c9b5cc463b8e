"""The layers with which the 2D blocks work on signals and volumes."""

from collections.abc import Callable
from types import ModuleType

from senet_gluon.blocks.functional import NormLayer
from senet_gluon.runtime import Tensor, nn

type LayerFactory = Callable[..., nn.HybridBlock]


def expand_signal(F: ModuleType, x: Tensor) -> Tensor:
    """(N, C, L) as a map of one row, since MXNet's 1D layers are slower and crash before a BatchNorm."""
    return F.expand_dims(x, axis=2)


def _create_row_convolution(
    channels: int, kernel: int, stride: int = 1, padding: int = 0, **options: object
) -> nn.HybridBlock:
    return nn.Conv2D(channels, (1, kernel), (1, stride), (0, padding), **options)


def _create_row_pooling(kernel: int, stride: int, padding: int = 0, **options: object) -> nn.HybridBlock:
    return nn.MaxPool2D((1, kernel), (1, stride), (0, padding), **options)


class _VolumeConvolution(nn.Conv3D):
    """It pads the depth axis itself, since oneDNN's filter gradient can be wrong with that padding."""

    def __init__(
        self, channels: int, kernel: int, stride: int = 1, padding: int = 0, **options: object
    ) -> None:
        super().__init__(channels, kernel, stride, (0, padding, padding), **options)
        self._depth_padding = padding

    def hybrid_forward(self, F: ModuleType, x: Tensor, **parameters: Tensor) -> Tensor:
        if padding := self._depth_padding:
            x = F.pad(x, mode="constant", pad_width=(0, 0, 0, 0, padding, padding, 0, 0, 0, 0))
        return super().hybrid_forward(F, x, **parameters)


CONVOLUTIONS: dict[int, LayerFactory] = {1: _create_row_convolution, 2: nn.Conv2D, 3: _VolumeConvolution}
MAX_POOLS: dict[int, LayerFactory] = {1: _create_row_pooling, 2: nn.MaxPool2D, 3: nn.MaxPool3D}


class VolumeNorm(nn.HybridBlock):
    """A norm between two copies. BatchNorm crashes in training on a volume that is in oneDNN's layout."""

    def __init__(self, norm_layer: NormLayer, **options: object) -> None:
        super().__init__()
        with self.name_scope():
            self.norm = norm_layer(**options)

    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        return F.slice_axis(self.norm(F.slice_axis(x, axis=0, begin=0, end=None)), axis=0, begin=0, end=None)
