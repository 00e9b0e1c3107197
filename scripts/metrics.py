"""Transforms and metrics that several scripts use."""

import numpy as np
from harness import Matrix
from scipy.spatial.distance import cdist


def log_normalize(values: np.ndarray) -> np.ndarray:
    return np.log1p(values / values.sum(1, keepdims=True) * 1e4)


def sum_columns(values: Matrix) -> np.ndarray:
    return np.asarray(values.sum(0, dtype="float64")).ravel()


def compute_proportions(values: Matrix) -> np.ndarray:
    """Return each gene's fraction of the total of ``values``."""
    column_sums = sum_columns(values)
    return column_sums / column_sums.sum()


def compute_heldout_gain(denoised: np.ndarray, train: np.ndarray, test: np.ndarray) -> float:
    """Return the log-likelihood ratio per ``test`` molecule over the gene proportions of ``train``.

    This is independent of ``dca.api.heldout_gain``, so that the package does not score itself.
    """
    rates = np.maximum(denoised.astype("float64"), 1e-12)
    log_ratio = np.log(rates / rates.sum(1, keepdims=True) / compute_proportions(train))
    return (test * log_ratio).sum() / test.sum(dtype="float64")


def correlate_columns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation of each pair of corresponding columns."""
    x, y = (values - values.mean(0, dtype="float64") for values in (first, second))
    return (x * y).sum(0) / np.sqrt((x * x).sum(0) * (y * y).sum(0) + 1e-30)


def compute_principal_components(values: np.ndarray, component_count: int = 2) -> np.ndarray:
    left_vectors, singular_values, _ = np.linalg.svd(values - values.mean(0), full_matrices=False)
    return left_vectors[:, :component_count] * singular_values[:component_count]


def compute_silhouette(points: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean silhouette width of ``labels``."""
    is_member = labels[:, None] == np.unique(labels)
    mean_distances = cdist(points, points) @ is_member / (is_member.sum(0) - is_member)
    within, between = mean_distances[is_member], np.where(is_member, np.inf, mean_distances).min(1)
    return float(np.mean((between - within) / np.maximum(np.maximum(within, between), 1e-30)))
