"""The stage that shrinks each gene towards a flat profile, by its evidence of structure.

A network gives even a gene of pure noise a smooth pattern, which would pass for a marker.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dca.core import Array, create_generator, sample_rows
from dca.options import Options
from dca.postprocessing.evidence import compute_evidence
from dca.postprocessing.pearson_residuals import summarize_residuals
from dca.postprocessing.stage import ArrayReader, Estimates, EstimateSource
from dca.preprocessing.preprocessor import Preprocessor

MAX_CELLS = 100_000
# A flat gene keeps this fraction of its counts. Scaling or ranking it then shows sampling noise,
# and does not amplify rounding errors or the network's pattern.
COUNT_FRACTION = 1e-3
# The structured genes need this fraction of a cell's counts to preserve its total by themselves.
MIN_STRUCTURED_FRACTION = 0.5


@dataclass(frozen=True)
class Shrinkage:
    """By column: the evidence ``score`` is the weight of the network, against ``flat_fraction``.

    ``lost_variance`` is added to 1 / θ, which was fitted around a mean that followed noise.
    """

    options: Options
    score: Array
    f_ratio: Array
    flat_fraction: Array
    lost_variance: Array

    @classmethod
    def fit(
        cls, source: EstimateSource, rows: Array, options: Options, preprocessor: Preprocessor
    ) -> Self:
        rows = sample_rows(rows, MAX_CELLS, create_generator(options.random_state, "evidence"))
        totals = preprocessor.genes.column_totals
        residuals = summarize_residuals(source, rows, totals / totals.sum())
        score, f_ratio, noise_fraction = compute_evidence(residuals.correlations, len(rows) - 1)
        # A mean that follows a count's noise is still near that cell's rate, unless the noise is
        # dropout. So zero-inflated types add all noise variance, and other types add half.
        noise_fraction *= 1.0 if options.model_type.dropout else 0.5
        lost_fraction = np.square(1 - score) + np.square(score) * noise_fraction
        arrays = (
            score,
            f_ratio,
            residuals.flat_fraction,
            residuals.relative_variance * lost_fraction,
        )
        return cls(options, *(values.astype("f4") for values in arrays))

    @classmethod
    def from_arrays(
        cls, read_array: ArrayReader, options: Options, preprocessor: Preprocessor
    ) -> Self:
        names = ("score", "statistic", "flat_share", "lost_variance")
        return cls(options, *(read_array(n, (preprocessor.genes.column_count,)) for n in names))

    def to_arrays(self) -> dict[str, Array]:
        return {
            "score": self.score,
            "statistic": self.f_ratio,
            "flat_share": self.flat_fraction,
            "lost_variance": self.lost_variance,
        }

    def apply(self, estimates: Estimates) -> Estimates:
        if not self.options.shrink or estimates.mean is None:
            return estimates
        (counts, _, total, *_), effect = estimates.block, estimates.batch_effect
        mean = self._shrink_mean(estimates.mean, counts, total, effect)
        batch_free_mean, theta = estimates.batch_free_mean, estimates.theta
        if batch_free_mean is not None:
            no_effect = np.ones((1, 1), "f4")
            batch_free_mean = self._shrink_mean(batch_free_mean, counts / effect, total, no_effect)
        theta = theta if theta is None else self.adjust_dispersion(theta)
        return replace(
            estimates,
            mean=mean,
            theta=theta,
            batch_free_mean=batch_free_mean,
            structure_weight=self.score,
        )

    def adjust_dispersion(self, theta: Array) -> Array:
        if not self.options.shrink or self.options.model_type.dispersion == "cell":
            return theta
        return np.asarray(theta / (1 + theta * self.lost_variance))

    def _shrink_mean(self, mean: Array, counts: Array, total: Array, batch_effect: Array) -> Array:
        """Return ``(1 - score) * flat + score * mean``, where both are fractions of the total.

        Only the network's part is rescaled to preserve the total, because rescaling the flat part
        would give all flat genes the same false pattern. If the network's part is small, rescaling
        it alone would erase it, so the flat part is then rescaled too.
        """
        flat = self.flat_fraction * batch_effect
        flat *= (1 - COUNT_FRACTION) / flat.sum(axis=1, keepdims=True)
        weights = np.column_stack([self.score, 1 - self.score])
        # Each cell's sums over the structured part and over the flat part.
        mean_sums, count_sums = mean @ weights, counts @ weights
        mean_total = mean_sums.sum(axis=1)
        count_scale = COUNT_FRACTION / (count_sums.sum(axis=1) + 1e-30)
        target, flat_sum = (flat @ weights + count_sums * count_scale[:, None]).T
        slack = 4 * np.maximum(MIN_STRUCTURED_FRACTION - target, 0)
        mean_scale = (target + slack) / (mean_sums[:, 0] + slack * mean_total)
        # With dropout, the mean sums to more than the observed total.
        total = mean_total if self.options.model_type.dropout else total
        scale = total / (flat_sum + mean_scale * mean_sums[:, 0])

        result: Array = counts * count_scale[:, None]
        result += flat
        result *= 1 - self.score
        structured = mean * self.score
        structured *= mean_scale[:, None]
        result += structured
        result *= scale[:, None]
        return result
