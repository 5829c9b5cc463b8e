"""The residual blocks that aren't the blog's: pre-activation, a ReLU on the branch, and the bottleneck."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Unpack

from senet_gluon.blocks.attention import BlockOptions, GateFactory, reshape_to_column, scale_any_map
from senet_gluon.blocks.dimensions import LayerFactory
from senet_gluon.blocks.functional import NormLayer, add, relu, scale_channels
from senet_gluon.blocks.numpy_arrays import accept_numpy_arrays
from senet_gluon.runtime import Tensor, nn

type Forward[Block] = Callable[[Block, ModuleType, Tensor], Tensor]


def dispatch_variant[Block: nn.HybridBlock](blogs_forward: Forward[Block]) -> Forward[Block]:
    """Dispatch to `_forward_variant` if the block has `preact`, `branch_relu` or 3D convolutions."""

    @functools.wraps(blogs_forward)
    def forward(block: Block, F: ModuleType, x: Tensor) -> Tensor:
        is_variant = block.preact or block.branch_relu or isinstance(block.conv1, nn.Conv3D)
        return (_forward_variant if is_variant else blogs_forward)(block, F, x)

    return forward


def _apply_gate(block: nn.HybridBlock, F: ModuleType, x: Tensor) -> Tensor:
    if isinstance(block.conv1, nn.Conv3D):
        return scale_any_map(F, x, block.weight(reshape_to_column(F, x)))
    return scale_channels(F, x, block.weight(x))


def _forward_variant(block: nn.HybridBlock, F: ModuleType, x: Tensor) -> Tensor:
    if block.preact:
        entry = relu(F, block.bn1(x))
        y = block.conv2(relu(F, block.bn2(block.conv1(entry))))
    else:
        entry = x
        y = block.bn2(block.conv2(relu(F, block.bn1(block.conv1(x)))))
    if block.branch_relu:
        y = relu(F, y)
    if hasattr(block, "weight"):
        y = _apply_gate(block, F, y)
    y = add(F, y, x if block.conv3 is None else block.shortcut_norm(block.conv3(entry)))
    return y if block.preact else relu(F, y)


class Bottleneck(nn.HybridBlock):
    """1x1, grouped 3x3 and 1x1 convolutions of `widths`, a gate if given, and the add."""

    def __init__(
        self,
        widths: tuple[int, int, int],
        strides: tuple[int, int] = (1, 1),
        *,
        groups: int = 1,
        shortcut_kernel: int | None = None,
        gate: GateFactory | None = None,
        preact: bool = False,
        norm_layer: NormLayer = nn.BatchNorm,
        conv_layer: LayerFactory = nn.Conv2D,
        **kwargs: Unpack[BlockOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.preact = preact
        with self.name_scope():
            self.conv1 = conv_layer(widths[0], 1, strides[0], use_bias=False)
            self.bn1 = norm_layer()
            self.conv2 = conv_layer(widths[1], 3, strides[1], padding=1, groups=groups, use_bias=False)
            self.bn2 = norm_layer()
            self.conv3 = conv_layer(widths[2], 1, use_bias=False)
            self.bn3 = norm_layer()
            self.weight = gate(widths[2]) if gate else None
            self.downsample = nn.HybridSequential() if shortcut_kernel else None
            if shortcut_kernel and self.downsample is not None:
                shape = (shortcut_kernel, max(strides), shortcut_kernel // 2)
                self.downsample.add(conv_layer(widths[2], *shape, use_bias=False))
                if not preact:
                    self.downsample.add(norm_layer())

    @accept_numpy_arrays
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        if self.preact:
            entry = relu(F, self.bn1(x))
            y = relu(F, self.bn2(self.conv1(entry)))
            y = self.conv3(relu(F, self.bn3(self.conv2(y))))
        else:
            entry = x
            y = relu(F, self.bn1(self.conv1(x)))
            y = self.bn3(self.conv3(relu(F, self.bn2(self.conv2(y)))))
        if self.weight is not None:
            y = _apply_gate(self, F, y)
        y = add(F, y, x if self.downsample is None else self.downsample(entry))
        return y if self.preact else relu(F, y)
