"""The blog's two blocks, step for step."""

from types import ModuleType
from typing import Unpack

from senet_gluon.blocks.attention import Attention, BlockOptions, GateFactory
from senet_gluon.blocks.dimensions import LayerFactory
from senet_gluon.blocks.functional import NormLayer, add, relu
from senet_gluon.blocks.numpy_arrays import accept_numpy_arrays
from senet_gluon.blocks.variants import dispatch_variant
from senet_gluon.runtime import Tensor, nn


class ResidualOptions(BlockOptions, total=False):
    """The published forms of a residual block.

    use_bias: Whether the convolutions have biases.
    shortcut_norm: Whether a BatchNorm follows the shortcut's convolution.
    preact: Whether BatchNorm and ReLU precede each convolution.
    branch_relu: Whether a ReLU follows the second BatchNorm.
    norm_layer: A function without arguments that creates a normalization layer.
    conv_layer: A function with the arguments of `nn.Conv2D` that creates a convolution.
    """

    use_bias: bool
    shortcut_norm: bool
    preact: bool
    branch_relu: bool
    norm_layer: NormLayer
    conv_layer: LayerFactory


class Residual(nn.HybridBlock):
    """conv1, bn1, ReLU, conv2, bn2, add the input (through conv3 with `use_1x1conv`), ReLU.

    The keywords give the published forms: `use_bias=False` and `shortcut_norm=True` for the
    paper's, `preact` for bn1, ReLU, conv1, bn2, ReLU, conv2, add, and `branch_relu` for a ReLU
    after bn2.
    """

    def __init__(
        self,
        num_channels: int,
        use_1x1conv: bool = False,
        strides: int = 1,
        *,
        use_bias: bool = True,
        shortcut_norm: bool = False,
        preact: bool = False,
        branch_relu: bool = False,
        norm_layer: NormLayer = nn.BatchNorm,
        conv_layer: LayerFactory = nn.Conv2D,
        **kwargs: Unpack[BlockOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.preact, self.branch_relu = preact, branch_relu
        with self.name_scope():
            self.conv1 = conv_layer(num_channels, 3, strides, padding=1, use_bias=use_bias)
            self.bn1 = norm_layer()
            self.conv2 = conv_layer(num_channels, 3, padding=1, use_bias=use_bias)
            self.bn2 = norm_layer()
            self.conv3 = conv_layer(num_channels, 1, strides, use_bias=use_bias) if use_1x1conv else None
            self.bn3 = norm_layer() if use_1x1conv and shortcut_norm else None

    @accept_numpy_arrays
    @dispatch_variant
    def hybrid_forward(self, F: ModuleType, X: Tensor) -> Tensor:
        Y = relu(F, self.bn1(self.conv1(X)))
        Y = self.bn2(self.conv2(Y))
        if self.conv3 is not None:
            X = self.shortcut_norm(self.conv3(X))
        return relu(F, add(F, Y, X))

    def shortcut_norm(self, X: Tensor) -> Tensor:
        """The shortcut's BatchNorm, if the block has one. The blog's has none."""
        return X if self.bn3 is None else self.bn3(X)


class SEResidual(Residual):
    """`Residual` whose branch is multiplied by the gates of `weight` before the add."""

    def __init__(
        self,
        num_channels: int,
        use_1x1conv: bool = False,
        strides: int = 1,
        reduction: int = 1,
        *,
        hidden: int | None = None,
        gate: GateFactory | None = None,
        **kwargs: Unpack[ResidualOptions],
    ) -> None:
        super().__init__(num_channels, use_1x1conv, strides, **kwargs)
        with self.name_scope():
            self.weight = gate(num_channels) if gate else Attention(num_channels, reduction, hidden=hidden)

    @accept_numpy_arrays
    @dispatch_variant
    def hybrid_forward(self, F: ModuleType, X: Tensor) -> Tensor:
        Y = relu(F, self.bn1(self.conv1(X)))
        Y = self.bn2(self.conv2(Y))
        W = self.weight(Y)
        if self.conv3 is not None:
            X = self.shortcut_norm(self.conv3(X))
        Y = F.broadcast_mul(Y, F.reshape(W, (0, 0, 1, 1)))
        return relu(F, add(F, Y, X))
