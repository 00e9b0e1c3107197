"""The distribution of a gene's expression in a cell, given the model and the cell's own count.

The NB is a Poisson whose rate is Gamma(θ, θ/μ). Given x, that rate is Gamma(θ + x, θ/μ + 1). If a
zero is a dropout, the rate keeps its prior.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dca.core import Array
from dca.loss import compute_zero_probability


@dataclass(frozen=True)
class Posterior:
    counts: Array
    prior_mean: Array
    theta: Array
    dropout: Array | None

    @cached_property
    def dropout_probability(self) -> Array:
        """The probability that the count is a dropout; 0 where it is positive."""
        if self.dropout is None:
            return np.zeros((1, 1), "f4")
        nb_zero = compute_zero_probability(np, self.prior_mean, self.theta)
        any_zero = self.dropout + (1 - self.dropout) * nb_zero
        return np.asarray((self.counts == 0) * self.dropout / np.maximum(any_zero, 1e-37))

    @cached_property
    def _nb_scale(self) -> Array:
        return np.asarray(self.prior_mean / (self.theta + self.prior_mean))

    @cached_property
    def _nb_mean(self) -> Array:
        return np.asarray((self.theta + self.counts) * self._nb_scale)

    def compute_mean(self) -> Array:
        if self.dropout is None:
            return self._nb_mean
        weight = self.dropout_probability
        return np.asarray(weight * self.prior_mean + (1 - weight) * self._nb_mean)

    def compute_variance(self) -> Array:
        nb_variance = self._nb_mean * self._nb_scale
        if self.dropout is None:
            return np.asarray(nb_variance)
        weight = self.dropout_probability
        between_variance = weight * np.square(self.prior_mean - self._nb_mean)
        prior_variance = np.square(self.prior_mean) / self.theta
        return np.asarray(weight * prior_variance + (1 - weight) * (nb_variance + between_variance))

    def draw_sample(self, rng: np.random.Generator, rows: slice = slice(None)) -> Array:
        theta = np.broadcast_to(self.theta, self.counts.shape)[rows]
        scale = self._nb_scale[rows]
        if self.dropout is not None:
            is_dropout = rng.random(scale.shape, "f4") < self.dropout_probability[rows]
            scale = np.where(is_dropout, self.prior_mean[rows] / theta, scale)
        return np.asarray(rng.standard_gamma(theta + self.counts[rows], dtype="f4") * scale)
