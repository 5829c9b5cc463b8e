"""Support for `npx.set_np()`, after which blocks receive `mx.np` arrays that classic operators reject."""

import functools
from collections.abc import Callable
from types import ModuleType

from senet_gluon.runtime import Tensor, mx

_NUMPY_TYPES = (mx.np.ndarray, mx.symbol.numpy._Symbol)


class _ConvertingOperators:
    """Wraps `F`, or a member of it. Each operator takes and returns `mx.np` arrays, without a copy."""

    def __init__(self, wrapped: ModuleType | Callable[..., Tensor]) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> "_ConvertingOperators":
        return _ConvertingOperators(getattr(self._wrapped, name))

    def __call__(self, *arguments: Tensor, **attributes: object) -> Tensor:
        assert callable(self._wrapped)
        inputs = [value.as_nd_ndarray() if isinstance(value, _NUMPY_TYPES) else value for value in arguments]
        return self._wrapped(*inputs, **attributes).as_np_ndarray()


def accept_numpy_arrays(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate a function whose parameters are an optional `self`, then `F`, then tensors."""

    @functools.wraps(forward)
    def convert_operators(*arguments: Tensor) -> Tensor:
        if not isinstance(arguments[-1], _NUMPY_TYPES):
            return forward(*arguments)
        return forward(*(_ConvertingOperators(a) if isinstance(a, ModuleType) else a for a in arguments))

    return convert_operators
