"""The inverted residual of MobileNetV3 and EfficientNet."""

from collections.abc import Callable
from types import ModuleType

from senet_gluon.blocks.attention import GateFactory
from senet_gluon.blocks.functional import NormLayer, scale_channels
from senet_gluon.blocks.numpy_arrays import accept_numpy_arrays
from senet_gluon.runtime import Tensor, nn

ActivationLayer = Callable[[], nn.HybridBlock]


class SiLU(nn.HybridBlock):
    @accept_numpy_arrays
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        return x * F.Activation(x, act_type="sigmoid")  # F.sigmoid would leave oneDNN's layout


class HardSwish(nn.HybridBlock):
    @accept_numpy_arrays
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        return x * F.hard_sigmoid(x, alpha=1 / 6, beta=0.5)


class InvertedResidual(nn.HybridBlock):
    """Widen by a 1x1 convolution, filter each channel, gate, and narrow. `widths` is (in, wide, out)."""

    def __init__(
        self,
        widths: tuple[int, int, int],
        kernel: int,
        stride: int,
        activation: ActivationLayer,
        gate: GateFactory | None,
        norm_layer: NormLayer,
    ) -> None:
        super().__init__()
        narrow, wide, out = widths
        self.has_shortcut = stride == 1 and narrow == out
        with self.name_scope():
            self.expand, self.depthwise, self.project = (nn.HybridSequential() for _ in range(3))
            if wide != narrow:
                self.expand.add(nn.Conv2D(wide, 1, use_bias=False), norm_layer(), activation())
            filters = nn.Conv2D(
                wide, kernel, stride, kernel // 2, groups=wide, use_bias=False, in_channels=wide
            )
            self.depthwise.add(filters, norm_layer(), activation())
            self.weight = gate(wide) if gate else None
            self.project.add(nn.Conv2D(out, 1, use_bias=False), norm_layer())

    @accept_numpy_arrays
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        y = self.depthwise(self.expand(x))
        if self.weight is not None:
            y = scale_channels(F, y, self.weight(y))
        y = self.project(y)
        return y + x if self.has_shortcut else y
