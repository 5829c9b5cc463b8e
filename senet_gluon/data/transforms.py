"""Calling the user's transform."""

from collections.abc import Callable

import numpy as np

from senet_gluon.data.in_memory import as_numpy
from senet_gluon.errors import SenetError

type Transform = Callable[..., object]


def apply_transform(transform: Transform, samples: np.ndarray) -> np.ndarray:
    """On each sample of a batch. The caller has seeded the global generators."""
    is_albumentations = hasattr(transform, "set_random_seed")
    if hasattr(transform, "set_random_seed"):  # it has generators of its own
        transform.set_random_seed(np.random.randint(2**31))
    results = []
    for sample in samples:
        result = transform(image=sample) if is_albumentations else transform(sample)
        array = as_numpy(result["image"] if isinstance(result, dict) else result)
        array = array[..., None] if array.shape == sample.shape[:-1] and sample.shape[-1] == 1 else array
        if array.shape != sample.shape or array.dtype.kind != sample.dtype.kind:
            raise SenetError(
                f"transform got {sample.dtype} {sample.shape} and returned {array.dtype} {array.shape}. It "
                f"must keep both: "
                "set the input size with size=, and leave out any normalization."
            )
        results.append(array)
    return np.array(results, samples.dtype)
