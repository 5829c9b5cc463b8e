"""Seeding and parameter initialization."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

from senet_gluon.blocks import Attention
from senet_gluon.graph.tracing import get_named_parameters, is_initialized, iterate_children
from senet_gluon.runtime import Context, NDArray, gluon, mx


class GlobalStream(IntEnum):
    TRANSFORMS = 1
    DROPOUT = 2


def derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence([int(key) for key in keys]).generate_state(1)[0] >> 1)


def reseed(*keys: int) -> None:
    """MXNet's generator has no state to save, so all three are seeded from where the run is."""
    state = derive_seed(*keys)
    mx.random.seed(state)
    np.random.seed(state)
    random.seed(state)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the generators of `random` and NumPy on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _FanInInitializer(mx.init.Initializer):
    """A variance of 1 / fan-in, and a third of that in dense layers, so that gates start near 0.5."""

    def __init__(self, key: tuple[int, int]) -> None:
        super().__init__()
        self._key = key

    def _init_weight(self, name: str, array: NDArray) -> None:
        variance = (1 / 3 if array.ndim == 2 else 1) * len(array) / array.size
        array[:] = variance**0.5 * np.random.default_rng(self._key).standard_normal(array.shape, np.float32)


def initialize_network(net: gluon.Block, contexts: list[Context], seed: int) -> None:
    """Move a network to `contexts`, and initialize the parameters that have no value.

    Each value depends on `seed` and the parameter's path, so a network and its baseline start with equal
    filters.
    """
    gates = [block for _, block in iterate_children(net) if isinstance(block, Attention)]
    hidden_biases = {gate[1].bias for gate in gates}
    for name, param in get_named_parameters(net).items():
        if is_initialized(param):
            if param.list_ctx() != contexts:
                param.reset_ctx(contexts)
        elif param in hidden_biases:  # a gate has few hidden units, and can't afford dead ones
            param.initialize(mx.init.Constant(0.5), contexts)
        else:
            param.initialize(ctx=contexts, default_init=_FanInInitializer((seed, zlib.crc32(name.encode()))))
