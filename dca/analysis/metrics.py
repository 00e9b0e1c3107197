"""Molecular cross-validation (Batson, Royer and Webber 2019): score a denoiser without a truth.

The molecules of each count are split into two sets with independent noise. A denoiser that sees
one set can predict the other only by estimating the expression behind both.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy import sparse

from dca.core import Array
from dca.data.dataset import Dataset
from dca.data.store import MemoryStore
from dca.data.thinning import split_counts
from dca.errors import DCAError
from dca.inference.fields import OutputRequest
from dca.inference.prediction import Prediction
from dca.loss import compute_expected_count

# A floor on a gene's fraction of a cell's total. A prediction of 0 would otherwise score -∞.
MIN_FRACTION = 1e-12
HELD_OUT_FRACTION = 0.1


def compute_heldout_gain(
    predictions: Iterable[tuple[slice, Array]], train: sparse.csr_matrix, test: sparse.csr_matrix
) -> float:
    """Return the log-likelihood per held-out molecule, in nats, over one profile for all cells.

    Cells and genes without training molecules are excluded.
    """
    gene_totals = np.asarray(train.sum(axis=0, dtype="f8")).ravel()
    profile, total_gain, molecule_count = gene_totals / gene_totals.sum(), 0.0, 0.0
    for row_slice, predicted in predictions:
        if not ((predicted >= 0) & (predicted < np.inf)).all():
            raise DCAError("Denoised values must be finite and not negative: not logged or scaled.")
        entries = test[row_slice].tocoo()
        has_counts = np.diff(train[row_slice].indptr) > 0
        is_used = (gene_totals[entries.col] > 0) & has_counts[entries.row]
        cells, genes, counts = entries.row[is_used], entries.col[is_used], entries.data[is_used]
        totals = np.maximum(predicted @ (gene_totals > 0).astype("f8"), 1e-300)
        fractions = np.maximum(predicted[cells, genes] / totals[cells], MIN_FRACTION)
        total_gain += counts @ np.log(fractions / profile[genes])
        molecule_count += counts.sum(dtype="f8")
    if not molecule_count:
        raise DCAError("No molecules were held out; the counts are too few.")
    return float(total_gain / molecule_count)


def score_prediction(prediction: Prediction, test: sparse.csr_matrix) -> float:
    """Return the gain of the expected counts, for the output genes, on the ``test`` molecules."""
    names = ["mean", "dropout"] if prediction.model.options.model_type.dropout else ["mean"]
    blocks = prediction.iterate_blocks(names)
    expected = ((rows, compute_expected_count(f["mean"], f.get("dropout"))) for rows, f in blocks)
    train = prediction.dataset.read_matrix()
    return compute_heldout_gain(expected, train[:, prediction.genes], test[:, prediction.genes])


def measure_gain(prediction: Prediction, rows: Array, rng: np.random.Generator) -> float:
    """Hold out molecules of these cells, and score the model's prediction from the others."""
    dataset, cells = prediction.dataset, prediction.cells
    counts = dataset.counts.read_rows(rows)
    train, test = split_counts(counts, HELD_OUT_FRACTION, rng)
    dataset = Dataset(MemoryStore(train), dataset.obs.iloc[rows], dataset.var)
    kept_fraction = np.ravel(train.sum(axis=1) / counts.sum(axis=1))
    size_factor = cells.size_factor[rows] * (
        kept_fraction if prediction.model.options.normalize_per_cell else 1
    )
    total = cells.total[rows] * kept_fraction
    cells = replace(
        cells.select_rows(rows), store=dataset.counts, size_factor=size_factor, total=total
    )
    adaptation = prediction.estimator.adaptation
    adaptation = adaptation and adaptation.select_rows(rows)
    estimator = replace(prediction.estimator, cells=cells, adaptation=adaptation)
    return score_prediction(
        replace(prediction, dataset=dataset, request=OutputRequest(), estimator=estimator), test
    )
