"""The gate: one weight for each channel of each image."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Literal, TypedDict, Unpack, get_args

from senet_gluon.blocks.numpy_arrays import accept_numpy_arrays
from senet_gluon.errors import SenetError
from senet_gluon.runtime import Tensor, gluon, mx, nn

Squeeze = Literal["avg", "max"]
Excitation = Literal["sigmoid", "hard_sigmoid", "tanh", "relu"]
# From a number of channels to a block that maps (N, C, H, W) to (N, C) gates.
GateFactory = Callable[[int], nn.HybridBlock]


class BlockOptions(TypedDict, total=False):
    """What every Gluon block takes.

    prefix: The start of the names of the block's parameters.
    params: Another block's parameters, to share.
    """

    prefix: str | None
    params: gluon.ParameterDict | None


class GlobalAvgPool(nn.GlobalAvgPool2D):
    """Gluon's layer, but on the CPU on another operator, because `Pooling` has a very slow gradient there."""

    @accept_numpy_arrays
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        # Gluon sets the current context to the input's, also while hybridizing.
        if mx.current_context().device_type == "gpu":
            return F.Pooling(x, name="fwd", **self._kwargs)
        return F.contrib.AdaptiveAvgPooling2D(x, output_size=1)


class HardSigmoid(nn.HybridBlock):
    """MobileNetV3's: a line from 0 at -3 to 1 at 3."""

    @accept_numpy_arrays
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        return F.hard_sigmoid(x, alpha=1 / 6, beta=0.5)


def create_excitation_layers(
    channels: int, hidden: int, excitation: Excitation = "sigmoid", inner: nn.HybridBlock | None = None
) -> list[nn.HybridBlock]:
    """Dense, ReLU or `inner`, Dense, and the function that gives the gates."""
    if excitation not in get_args(Excitation):
        raise SenetError(f"Unknown excitation {excitation!r}. Use one of: {', '.join(get_args(Excitation))}.")
    return [
        nn.Dense(hidden, in_units=channels),
        nn.Activation("relu") if inner is None else inner,
        nn.Dense(channels, in_units=hidden),
        HardSigmoid() if excitation == "hard_sigmoid" else nn.Activation(excitation),
    ]


def compute_hidden_width(channels: int, reduction: int, hidden: int | None) -> int:
    if channels < 1 or reduction < 1 or (hidden is not None and hidden < 1):
        raise SenetError("A gate's channels, reduction and hidden width must be at least 1.")
    return hidden or max(1, int(channels // reduction))


class _Layers(nn.HybridSequential):
    def __getitem__(self, key: int | slice) -> nn.HybridBlock:
        # Gluon would slice by calling our constructor with no arguments.
        layers = list(self._children.values())[key]
        if not isinstance(layers, list):
            return layers
        part = nn.HybridSequential(prefix=self.prefix)
        part.add(*layers)
        return part


class Attention(_Layers):
    """Global average pool, Dense, ReLU, Dense, sigmoid: (N, C, H, W) maps to (N, C) gates."""

    def __init__(
        self,
        num_channels: int,
        reduction: int = 1,
        squeeze: Squeeze = "avg",
        excitation: Excitation = "sigmoid",
        *,
        hidden: int | None = None,
        activation: nn.HybridBlock | None = None,
        **kwargs: Unpack[BlockOptions],
    ) -> None:
        super().__init__(**kwargs)
        if squeeze not in get_args(Squeeze):
            raise SenetError(f"Unknown squeeze {squeeze!r}. Use avg or max.")
        hidden = compute_hidden_width(num_channels, reduction, hidden)
        with self.name_scope():
            self.add(GlobalAvgPool() if squeeze == "avg" else nn.GlobalMaxPool2D())
            self.add(*create_excitation_layers(num_channels, hidden, excitation, activation))


class ECA(nn.HybridBlock):
    """Efficient channel attention (Wang et al., 2020): each gate sees only its neighbors' averages."""

    def __init__(
        self, num_channels: int, *, kernel_size: int | None = None, **kwargs: Unpack[BlockOptions]
    ) -> None:
        super().__init__(**kwargs)
        if num_channels < 1 or (kernel_size is not None and (kernel_size < 1 or kernel_size % 2 == 0)):
            raise SenetError("ECA needs at least 1 channel, and an odd kernel_size.")
        size = kernel_size or max(3, int((math.log2(num_channels) + 1) / 2) | 1)
        with self.name_scope():
            self.pool = GlobalAvgPool()
            self.conv = nn.Conv2D(1, (size, 1), padding=(size // 2, 0), use_bias=False, in_channels=1)

    @accept_numpy_arrays
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        column = F.reshape(self.pool(x), (0, 1, -1, 1))
        return F.reshape(F.sigmoid(self.conv(column)), (0, -1))


class SqueezeExcitation(nn.HybridBlock):
    """Squeeze, excitation and scale on a 1D, 2D or 3D map. The output has the input's shape."""

    def __init__(
        self, channels: int, reduction: int = 16, hidden: int | None = None, **kwargs: Unpack[BlockOptions]
    ) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.squeeze = nn.HybridSequential()
            self.squeeze.add(nn.HybridLambda(reshape_to_column), GlobalAvgPool(), nn.Flatten())
            self.excitation = nn.HybridSequential()
            self.excitation.add(
                *create_excitation_layers(channels, compute_hidden_width(channels, reduction, hidden))
            )
            self.scale = nn.HybridLambda(scale_any_map)

    @accept_numpy_arrays
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        return self.scale(x, self.excitation(self.squeeze(x)))


@accept_numpy_arrays
def reshape_to_column(F: ModuleType, x: Tensor) -> Tensor:
    """(N, C, ...) as (N, C, positions, 1), so that the map's rank doesn't matter."""
    # Copy first: a hybridized reshape changes x's layout in place, which corrupts a max pool's gradient.
    return F.reshape(x * 1, (0, 0, -1, 1))


@accept_numpy_arrays
def scale_any_map(F: ModuleType, x: Tensor, gates: Tensor) -> Tensor:
    return F.reshape_like(F.broadcast_mul(reshape_to_column(F, x), F.reshape(gates, (0, 0, 1, 1))), x)
