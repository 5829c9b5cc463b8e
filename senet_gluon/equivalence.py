"""Numerical comparison of an optimized computation with its reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from senet_gluon.errors import SenetError

Precision = Literal["float32", "bfloat16"]
Results = dict[str, np.ndarray]
Inputs = np.ndarray | tuple[np.ndarray, ...]
Computation = Callable[..., Results]

_NOISE_MARGIN = 8


@dataclass(frozen=True)
class Tolerance:
    """An array passes if norm(actual - expected) <= relative_tolerance * norm(expected) + 8 * d.

    d is the change in `expected` when the input has a relative perturbation of `input_perturbation`.
    """

    relative_tolerance: float
    input_perturbation: float = 1e-6
    min_element_count: int = 0  # smaller arrays are concatenated and compared as one
    vector_floor: float = 0  # a 1D array may also differ by this fraction of the largest array's norm


OUTPUTS = Tolerance(1e-4)
# Rounding flips the sign of a few ReLU inputs, and each can change a gradient by 0.5%.
# The gradient of a bias before a BatchNorm is zero, and its rounding error may not depend on the input.
GRADIENTS = Tolerance(2e-2, vector_floor=2e-6)
BFLOAT16 = Tolerance(5e-2, input_perturbation=2**-8)
# In bfloat16, one such sign flip can change most of a small array.
BFLOAT16_STEP = Tolerance(5e-2, input_perturbation=2**-8, min_element_count=256)
INT8 = Tolerance(0.1, input_perturbation=2**-7)


@dataclass(frozen=True)
class Mismatch:
    name: str
    relative_error: float | None  # None if the shapes differ

    @property
    def is_non_finite(self) -> bool:
        return self.relative_error is not None and not np.isfinite(self.relative_error)

    def __str__(self) -> str:
        if self.relative_error is None:
            return f"{self.name} have other shapes than the reference's"
        return (
            f"{self.name} isn't finite"
            if self.is_non_finite
            else f"{self.name} is off by {self.relative_error:.2%}"
        )


class VerificationError(SenetError):
    pass


def generate_random_inputs(shape: tuple[int, ...], count: int = 2) -> list[np.ndarray]:
    """Fixed random inputs. The global generators are not used."""
    return [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in range(count)]


def generate_input_sets(shapes: Iterable[tuple[int, ...]]) -> list[tuple[np.ndarray, ...]]:
    """Two sets of inputs for a network that may take several."""
    arrays = [generate_random_inputs(shape, 2 * index + 2)[-2:] for index, shape in enumerate(shapes)]
    return list(zip(*arrays))


def find_mismatch(
    actual: Sequence[Results], reference: Computation, inputs: Sequence[Inputs], tolerance: Tolerance
) -> Mismatch | None:
    """The first array of `actual` that differs from the reference's result for `inputs`, if any."""
    for results, value in zip(actual, inputs, strict=True):
        arrays = value if isinstance(value, tuple) else (value,)
        expected = unmasked = reference(*arrays)
        if {name: a.shape for name, a in results.items()} != {name: e.shape for name, e in expected.items()}:
            return Mismatch("the results", None)
        results, expected = _mask_non_finite(results, expected), _mask_non_finite(expected, expected)
        results, expected = (_concatenate_small_arrays(each, tolerance) for each in (results, expected))
        norms = {name: _compute_norm(values) for name, values in expected.items()}
        floor = tolerance.vector_floor * max(filter(np.isfinite, norms.values()), default=0)
        excess = {
            name: _compute_norm(results[name] - values)
            - tolerance.relative_tolerance * norms[name]
            - floor * (values.ndim == 1)
            for name, values in expected.items()
        }
        failing_names = [name for name in expected if not excess[name] <= 0]  # NaN fails too
        if not failing_names:
            continue
        # Some arrays are only rounding error, such as the gradient of a bias before a BatchNorm.
        draw_noise = np.random.default_rng(99).standard_normal
        perturbed_inputs = [
            array * (1 + tolerance.input_perturbation * draw_noise(array.shape, np.float32))
            for array in arrays
        ]
        perturbed = _concatenate_small_arrays(
            _mask_non_finite(reference(*perturbed_inputs), unmasked), tolerance
        )
        for name in failing_names:
            if not excess[name] <= _NOISE_MARGIN * _compute_norm(perturbed[name] - expected[name]):
                error = _compute_norm(results[name] - expected[name]) / max(
                    _compute_norm(expected[name]), 1e-30
                )
                return Mismatch(name, error)
    return None


def _mask_non_finite(results: Results, expected: Results) -> Results:
    """Zero the elements where `expected` overflows on random input, unless all of them do."""
    masks = {name: np.isfinite(values) for name, values in expected.items()}
    return {
        name: values if masks[name].all() or not masks[name].any() else np.where(masks[name], values, 0)
        for name, values in results.items()
    }


def _concatenate_small_arrays(results: Results, tolerance: Tolerance) -> Results:
    small = [name for name, values in results.items() if values.size < tolerance.min_element_count]
    joined = {"the small arrays": np.concatenate([results[name].ravel() for name in small])} if small else {}
    return {name: values for name, values in results.items() if name not in small} | joined


def is_significantly_worse(scores: np.ndarray, baseline_scores: np.ndarray, z_threshold: float) -> bool:
    """A paired test of per-sample scores. For booleans it is McNemar's."""
    losses = baseline_scores.astype(float) - scores
    return bool(losses.sum() > z_threshold * np.linalg.norm(losses))


def name_outputs(outputs: Sequence[np.ndarray]) -> Results:
    return {f"output {index}": output for index, output in enumerate(outputs)}


def _compute_norm(values: np.ndarray) -> float:
    flat = values.reshape(-1)
    return float(np.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64, casting="unsafe")))
