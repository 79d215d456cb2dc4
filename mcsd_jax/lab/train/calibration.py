"""Fits and evaluates predicted probabilities of acceptance."""

import numpy as np
from jaxtyping import Float


def logistic_fit(
    features: Float[np.ndarray, "examples features"], labels: Float[np.ndarray, "examples"]
) -> Float[np.ndarray, "features"]:
    """Fits a logistic regression to soft labels, with a unit Gaussian prior that keeps it finite on few examples."""
    features = features.astype(np.float64)
    weights = np.zeros(features.shape[1])
    # This matrix is an upper bound on the loss's Hessian. Using it in place of the true Hessian makes every step
    # lower the loss, which Newton's method does not guarantee.
    curvature = features.T @ features / 4 + np.eye(len(weights))
    for _ in range(300):
        predictions = (1 + np.tanh(features @ weights / 2)) / 2
        weights -= np.linalg.solve(curvature, features.T @ (predictions - labels) + weights)
    return weights


def score_predictions(
    predictions: Float[np.ndarray, "examples"], labels: Float[np.ndarray, "examples"]
) -> dict[str, float]:
    """Returns the cross-entropy `loss` of predicted probabilities, and their expected `calibration_error` over ten
    bins.
    """
    clipped = predictions.astype(np.float64).clip(1e-4, 1 - 1e-4)
    gaps = np.bincount((10 * clipped).astype(int), predictions - labels)
    return {
        "loss": float(-(labels * np.log(clipped) + (1 - labels) * np.log1p(-clipped)).mean()),
        "calibration_error": float(np.abs(gaps).sum() / len(labels)),
    }
