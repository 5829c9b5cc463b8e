"""L2-regularized logistic or linear regression, with the penalty chosen on a part of the training images."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize

from senet_gluon.objective import Objective

_PENALTIES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6)  # for features of unit length
_BASIS_IMAGES = 3000


def fit_head(
    features: np.ndarray,
    targets: np.ndarray,
    objective: Objective,
    class_weights: np.ndarray | None = None,
    offsets: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The weight, as (classes, features), and the bias. `features` should be scaled as they are to count.

    `offsets` are logits that the result is added to, so the penalty pulls towards the head that gave them.
    """
    offsets = np.zeros_like(targets) if offsets is None else offsets
    mean = features.mean(axis=0)
    centered = features - mean
    length = max(float(np.sqrt(np.square(centered).sum(axis=1).mean())), 1e-12)
    centered /= length
    order = np.random.default_rng(0).permutation(len(features))
    spanning = centered if len(centered) <= _BASIS_IMAGES else centered[order[:_BASIS_IMAGES]]
    coordinates, to_features = _project_on_principal_axes(centered, spanning)
    inputs = np.hstack([coordinates, np.ones((len(centered), 1), np.float32)])
    weights = np.ones_like(targets) * (
        1 if class_weights is None else objective.compute_loss_weights(targets, class_weights)
    )

    # Decrease the penalty until the loss on a held-out fifth stops improving.
    held, fitted = np.split(order, [len(order) // 5])
    solution = best = np.zeros((inputs.shape[1], targets.shape[1]), np.float32)
    chosen, least = _PENALTIES[4], np.inf
    for penalty in _PENALTIES if len(held) >= 10 else ():
        solution = _solve(
            inputs[fitted], targets[fitted], weights[fitted], offsets[fitted], objective, penalty, solution
        )
        loss = objective.compute_losses(inputs[held] @ solution + offsets[held], targets[held]).mean()
        if loss > 0.98 * least and penalty < _PENALTIES[2]:
            break
        chosen, least, best = penalty, loss, solution
    solution = _solve(inputs, targets, weights, offsets, objective, chosen, best)
    weight = to_features(solution[:-1]).T / length
    return weight.astype(np.float32), (solution[-1] - weight @ mean).astype(np.float32)


def _project_on_principal_axes(
    rows: np.ndarray, spanning: np.ndarray
) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The rows on the principal axes of `spanning`, and the way from weights on those axes to features.

    The solution lies in the span of the images, which is often far smaller than the features' space.
    """
    if len(spanning) >= spanning.shape[1]:
        _, axes = _compute_eigenpairs(spanning.T @ spanning)
        return rows @ axes, lambda weights: axes @ weights
    # Each axis is a mixture of images. Multiplying the axes out would cost more than the whole fit.
    among_spanning = spanning @ spanning.T
    values, vectors = _compute_eigenpairs(among_spanning)
    mixtures = vectors / np.sqrt(values)
    products = among_spanning if rows is spanning else rows @ spanning.T
    return products @ mixtures, lambda weights: spanning.T @ (mixtures @ weights)


def _compute_eigenpairs(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Excluding eigenvalues at the level of rounding error."""
    values, vectors = eigh(products, driver="evd")
    kept = values > max(1e-5 * values[-1], 1e-20)
    return values[kept], vectors[:, kept]


def _solve(
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    objective: Objective,
    penalty: float,
    start: np.ndarray,
) -> np.ndarray:
    """L-BFGS, on axes scaled by their rough curvature so that a few steps are enough."""
    count, classes = targets.shape
    penalties = np.full((inputs.shape[1], 1), penalty, np.float32)
    penalties[-1] = 1e-6  # the bias is all but free
    scale = (np.square(inputs).mean(axis=0)[:, None] * 0.5 / classes + penalties) ** -0.5

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        solution = scale * flat.reshape(start.shape).astype(np.float32)
        loss, gradients = objective.compute_loss_and_gradient(inputs @ solution + offsets, targets, weights)
        gradient = inputs.T @ gradients / count + penalties * solution
        penalized = loss / count + float((penalties * solution**2).sum()) / 2
        return penalized, (scale * gradient).ravel().astype(float)

    options = {"maxiter": 40, "ftol": 1e-4, "maxcor": 5}
    result = minimize(
        loss_and_gradient, (start / scale).ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return scale * result.x.reshape(start.shape).astype(np.float32)
