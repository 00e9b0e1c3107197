"""Regularisation for few cells with large counts.

The noise of large counts comes mostly from amplification and dropout. Withheld molecules share
that noise with the rest of their count, so the validation loss does not detect overfitting.
"""

import logging
from dataclasses import replace

import numpy as np

from dca import io
from dca.core import Array, Weights
from dca.data.blocks import Cells
from dca.data.thinning import has_large_counts
from dca.options import Options

logger = logging.getLogger(__name__)

# The rate decreases to 0 over this range, because with more cells it erases rare types' markers.
CELLS_PER_NEURON_RANGE = (2, 8)
MAX_DROPOUT_RATE = 0.3


def regularize_few_cells(
    options: Options, weights: Weights, cells: Cells, rows: Array
) -> tuple[Options, Weights]:
    """Return the options and the initial weights, changed only for few cells with large counts."""
    cells_per_neuron = len(rows) / options.hidden_size[-1]
    rate = np.interp(cells_per_neuron, CELLS_PER_NEURON_RANGE, (MAX_DROPOUT_RATE, 0))
    if not rate or options.hold_out != "molecules" or any(options.hidden_dropout):
        return options, weights
    counts = cells.read_counts(rows)
    counts.sum_duplicates()
    if not has_large_counts(counts):
        return options, weights
    logger.info("Few cells with large counts: training with a hidden dropout of %.2g.", rate)
    if options.data_init:
        # From the arithmetic mean, π or θ would explain every zero at once, and μ would not learn
        # where a gene is not expressed.
        logarithms = io.normalize_counts(counts, cells.size_factor[rows], log1p=True)
        geometric_mean = np.expm1(np.asarray(logarithms.mean(axis=0, dtype="f8")).ravel())
        weights = weights | {"mean.bias": np.log(np.maximum(geometric_mean, 1e-9)).astype("f4")}
    return replace(options, hidden_dropout=(rate,)), weights
