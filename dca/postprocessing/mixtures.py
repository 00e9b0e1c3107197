"""Gaussian mixtures of the latent space whose components share one covariance.

In the metric of that covariance, a direction that separates two groups of cells outweighs a
direction of continuous variation, even if its variance is lower. k-means would miss such groups.
"""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from dca.core import Array, map_in_threads, sample_rows

MAX_CELLS = 8192
COMPONENT_COUNT, MIN_CELLS_PER_COMPONENT = 16, 100
# Each start finds only some of the groups, so all results are used.
START_COUNT = 10
ITERATION_COUNT = 25
# This fraction of the total variance is added to each direction, for unused neurons.
VARIANCE_FLOOR = 3e-5


class Mixture(NamedTuple):
    """``means`` is components × neurons, and ``precision`` is the inverse of the covariance."""

    means: Array
    precision: Array
    weights: Array

    @classmethod
    def fit(cls, latent: Array, rng: np.random.Generator) -> Self:
        """Fit by EM, with random cells as the initial means."""
        second_moment, center = latent.T @ latent / len(latent), latent.mean(axis=0)
        covariance = second_moment - np.outer(center, center)
        ridge = (VARIANCE_FLOOR * np.trace(covariance) + 1e-8) * np.eye(len(covariance))
        count = min(COMPONENT_COUNT, len(latent) // MIN_CELLS_PER_COMPONENT + 1)
        means = latent[rng.choice(len(latent), count, replace=False)]
        mixture = cls(means, np.linalg.inv(covariance + ridge), np.ones(count))
        for _ in range(ITERATION_COUNT):
            membership = softmax(mixture.compute_logits(latent), axis=1)
            sizes = membership.sum(axis=0) + 1e-12
            means, weights = membership.T @ latent / sizes[:, None], sizes / len(latent)
            covariance = second_moment - means.T * weights @ means
            mixture = cls(means, np.linalg.inv(covariance + ridge), weights)
        return mixture

    def compute_logits(self, latent: Array) -> Array:
        """Return each cell's log-probability of each component, up to a constant per cell."""
        slopes = self.means @ self.precision
        offsets = np.log(self.weights) - np.vecdot(self.means, slopes) / 2
        return np.asarray(latent @ slopes.T + offsets)


def fit_mixtures(latent: Array, rng: np.random.Generator) -> list[Mixture]:
    sample = latent[sample_rows(np.arange(len(latent)), MAX_CELLS, rng)].astype("f8")
    return list(map_in_threads(partial(Mixture.fit, sample), rng.spawn(START_COUNT)))
