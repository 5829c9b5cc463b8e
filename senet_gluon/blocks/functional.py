"""Operations that the residual blocks share."""

from collections.abc import Callable
from types import ModuleType

from senet_gluon.errors import SenetError
from senet_gluon.runtime import NDArray, Tensor, nn

NormLayer = Callable[..., nn.HybridBlock]


def relu(F: ModuleType, x: Tensor) -> Tensor:
    # F.relu gives the same numbers, but converts the map out of oneDNN's layout and back.
    return F.Activation(x, act_type="relu")


def scale_channels(F: ModuleType, x: Tensor, gates: Tensor) -> Tensor:
    return F.broadcast_mul(x, F.reshape(gates, (0, 0, 1, 1)))


def add(F: ModuleType, branch: Tensor, shortcut: Tensor) -> Tensor:
    """Add without broadcasting. Symbols have no shape, so there the operator's name is the hint."""
    if isinstance(branch, NDArray) and branch.shape != shortcut.shape:
        raise SenetError(
            f"The shortcut has shape {shortcut.shape} but the branch has {branch.shape}. "
            "Pass use_1x1conv=True when a block changes the channels or has a stride."
        )
    return F.elemwise_add(branch, shortcut, name="shortcut_needs_use_1x1conv_if_shapes_differ")
