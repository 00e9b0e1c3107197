"""Exclude from a fit the near-empty barcodes, and the cells with an extreme count."""

from collections import Counter

import numpy as np

from dca.core import Array
from dca.data.dataset import Dataset

# A barcode is near-empty below both limits. The absolute one protects small cells in deep data.
NEAR_EMPTY_FRACTION, NEAR_EMPTY_TOTAL = 0.05, 100
# A count is extreme above this multiple of the typical total, if it is most of its cell's total.
EXTREME_RATIO = 10
# Such counts of one gene in this many cells mark a cell type, such as plasma cells.
MIN_TYPE_SIZE = 5


def find_inlier_rows(dataset: Dataset) -> Array:
    """Return the rows that are neither near-empty nor dominated by an extreme count."""
    totals = dataset.totals.cells
    # These weights ignore any number of empty droplets, and the size of any one count.
    weights = np.square(np.minimum(np.diff(dataset.counts.indptr), totals))
    typical_total = np.quantile(totals, 0.5, weights=weights, method="inverted_cdf")
    is_inlier = totals >= min(NEAR_EMPTY_FRACTION * typical_total, NEAR_EMPTY_TOTAL)
    is_inlier &= totals > 0

    genes = {}
    for row in np.flatnonzero(totals > EXTREME_RATIO * typical_total):
        counts = dataset.counts.read_rows(np.array([row]))
        if counts.data.max() > max(EXTREME_RATIO * typical_total, totals[row] / 2):
            genes[row] = counts.indices[counts.data.argmax()]
    cells_by_gene = Counter(genes.values())
    is_inlier[[row for row, gene in genes.items() if cells_by_gene[gene] < MIN_TYPE_SIZE]] = False
    return np.flatnonzero(is_inlier)
