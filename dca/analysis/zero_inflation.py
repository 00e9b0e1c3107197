"""Choose NB or ZINB, by comparing each gene's zero fraction with its mean in one group of cells."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy import sparse, special

from dca.analysis.groups import group_cells
from dca.core import Array, create_generator, sample_rows
from dca.data.dataset import Dataset
from dca.errors import DCAError, format_names
from dca.loss import compute_zero_probability
from dca.options import AUTO_TYPE, Options

logger = logging.getLogger(__name__)

SIGNIFICANCE_LEVEL = 0.01
MIN_CELLS, MAX_CELLS = 10, 5000
# A gene is informative if its mean is in this range and NB predicts few zeros.
INFORMATIVE_MEAN_RANGE = (3.0, 200.0)
INFORMATIVE_ZERO_FRACTION = 0.05
# Under NB, this fraction of them may have excess zeros, by chance or as markers of a subtype.
NULL_EXCESS_FRACTION = 0.25
EXCLUDED_CELL_FRACTION = 0.2
# Initial values of log θ. The loss is flat for large θ, where a single start can stall.
NB_STARTS = ([-1.0], [0.5], [2.0])


class ZeroFit(NamedTuple):
    """Zero fraction against mean, with logit π = slope · log mean + offset. For NB, π is 0."""

    loss: float
    theta: float
    slope: float = 0.0
    offset: float = -np.inf

    def predict_zero_fraction(self, mean: Array) -> Array:
        dropout = special.expit(self.slope * np.log(mean) + self.offset)
        return np.asarray(dropout + (1 - dropout) * compute_zero_probability(np, mean, self.theta))


@dataclass(frozen=True)
class NoiseTest:
    """Both fits and two tests. ``choice`` is ``"zinb"`` if either p is below 0.01, else ``"nb"``.

    ``statistic`` and ``p_value`` are the paper's likelihood-ratio test. That has little power for
    mild dropout, so ``excess_p_value`` tests whether many highly expressed genes have excess zeros.
    """

    group: str
    cell_count: int
    nb: ZeroFit
    zinb: ZeroFit
    excess_gene_count: int
    informative_gene_count: int
    mean: Array = field(repr=False)
    zero_fraction: Array = field(repr=False)

    @property
    def statistic(self) -> float:
        return max(0.0, 2 * (self.nb.loss - self.zinb.loss))

    @property
    def p_value(self) -> float:
        return float(special.chdtrc(2, self.statistic))

    @property
    def excess_p_value(self) -> float:
        trial_count = self.informative_gene_count
        return float(special.bdtrc(self.excess_gene_count - 1, trial_count, NULL_EXCESS_FRACTION))

    @property
    def choice(self) -> str:
        return "zinb" if min(self.p_value, self.excess_p_value) < SIGNIFICANCE_LEVEL else "nb"

    @property
    def reason(self) -> str:
        verdict = "more zeros than" if self.choice == "zinb" else "no more zeros than"
        return (
            f"The {self.cell_count} cells of {self.group!r} have {verdict} NB explains (likelihood "
            f"ratio p = {self.p_value:.2g}; {self.excess_gene_count} of "
            f"{self.informative_gene_count} highly expressed genes have excess zeros, "
            f"p = {self.excess_p_value:.2g})."
        )


def run_noise_test(
    dataset: Dataset, groupby: str | None = None, group: str | None = None, seed: int = 0
) -> NoiseTest:
    """Test within one group, the largest by default. Without a column, the cells are clustered."""
    labels = group_cells(dataset, groupby, seed)
    group = str(labels.value_counts().idxmax() if group is None else group)
    rows = labels.index[labels == group].to_numpy()
    rows = sample_rows(rows, MAX_CELLS, create_generator(seed, "noise test"))
    if len(rows) < MIN_CELLS:
        raise DCAError(
            f"The noise test needs {MIN_CELLS} cells in a group, and {group!r} has {len(rows)}. "
            f"The groups are {format_names(labels.unique())}."
        )
    counts = dataset.counts.read_rows(rows).astype("f8")
    counts = counts[:, np.flatnonzero(counts.getnnz(axis=0))]
    mean = np.asarray(counts.mean(axis=0)).ravel()
    zeros = 1 - counts.getnnz(axis=0) / len(rows)

    nb = _fit_curve(lambda p: ZeroFit(0, np.exp(p[0])), NB_STARTS, mean, zeros)
    starts = list(product([np.log(nb.theta), 2.0], [-1.0], [-8.0, 0.0, 3.0]))
    zinb = _fit_curve(lambda p: ZeroFit(0, np.exp(p[0]), p[1], p[2]), starts, mean, zeros)
    return NoiseTest(group, len(rows), nb, zinb, *_count_excess_genes(counts, mean), mean, zeros)


def resolve_model_type(dataset: Dataset, options: Options) -> tuple[Options, dict[str, Any]]:
    """Replace the type ``auto``. Also returns the reason, as entries for the model's summary."""
    if options.ae_type != AUTO_TYPE:
        return options, {}
    test = run_noise_test(dataset, seed=options.random_state)
    options = replace(options, ae_type=f"{test.choice}-conddisp")
    # At the warning level, so that a Python caller sees the choice without verbose=True.
    logger.warning("Chose the type %s. %s", options.ae_type, test.reason)
    return options, {"type_reason": test.reason}


def _fit_curve(
    create_fit: Callable[[Array], ZeroFit], starts: Any, mean: Array, zeros: Array
) -> ZeroFit:
    """Minimise the binary cross-entropy, summed over genes."""

    def compute_loss(parameters: Array) -> float:
        expected = np.clip(create_fit(parameters).predict_zero_fraction(mean), 1e-12, 1 - 1e-12)
        return float(-np.sum(zeros * np.log(expected) + (1 - zeros) * np.log1p(-expected)))

    bounds = [(-9, 14), (-10, 10), (-30, 30)][: len(starts[0])]
    # SciPy imports this submodule on first use, which most runs avoid.
    results = (scipy.optimize.minimize(compute_loss, start, bounds=bounds) for start in starts)
    best = min(results, key=lambda result: result.fun)
    return ZeroFit(float(best.fun), *map(float, create_fit(best.x)[1:]))


def _count_excess_genes(counts: sparse.csr_matrix, mean: Array) -> tuple[int, int]:
    """Count the informative genes with more zeros than their own NB predicts, and all of them."""
    size_factors = np.asarray(counts.sum(axis=1)) / mean.sum()
    low, high = INFORMATIVE_MEAN_RANGE
    genes = np.flatnonzero((mean >= low) & (mean <= high))[:2000]
    observed, expected = counts[:, genes].toarray(), size_factors * mean[genes]
    excess_variance = np.sum(np.square(observed - expected) - expected, axis=0)
    theta = 1 / np.maximum(excess_variance / np.square(expected).sum(axis=0), 1e-6)
    zero_probability = compute_zero_probability(np, expected, theta)
    # Dropout affects all cells. Zeros concentrated in a few indicate damaged cells.
    excess_by_cell = np.sum((observed == 0) - zero_probability, axis=1)
    is_intact = excess_by_cell <= np.quantile(excess_by_cell, 1 - EXCLUDED_CELL_FRACTION)
    expected_zeros, zeros = zero_probability[is_intact].sum(0), np.sum(observed[is_intact] == 0, 0)
    is_informative = expected_zeros < INFORMATIVE_ZERO_FRACTION * is_intact.sum()
    has_excess = (zeros > 0) & (special.pdtrc(np.maximum(zeros - 1, 0), expected_zeros) < 0.05)
    return int(np.sum(has_excess & is_informative)), int(is_informative.sum())
