"""Gene-gene correlations that account for the uncertainty of the denoised values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dca.errors import DCAError
from dca.inference.fields import OutputRequest
from dca.inference.prediction import Prediction, select_output_genes

# The matrix then takes 0.8 GB.
MAX_GENES = 10_000


def check_gene_count(gene_count: int) -> None:
    if gene_count > MAX_GENES:
        raise DCAError(f"Correlations are limited to {MAX_GENES} genes; got {gene_count}.")


def compute_correlations(prediction: Prediction, genes: Sequence[str] | None) -> pd.DataFrame:
    """Return the Pearson correlations of the depth-normalised expression behind the counts.

    Given the model, the genes' posteriors are independent. The covariance is therefore that of the
    posterior means, and each variance also includes the mean posterior variance.
    """
    model = prediction.model
    request = OutputRequest("posterior", bool(model.covariate_keys.effect_keys), genes=genes)
    if genes is not prediction.request.genes:
        indices = select_output_genes(model.preprocessor.genes, prediction.dataset, request)
        prediction = replace(prediction, genes=indices)
    prediction = replace(prediction, request=request)
    gene_count, totals = len(prediction.genes), prediction.cells.total
    check_gene_count(gene_count)
    products, (sums, variances) = np.zeros((gene_count, gene_count)), np.zeros((2, gene_count))
    depths = prediction.cells.size_factor if model.options.normalize_per_cell else totals
    for row_slice, fields in prediction.iterate_blocks(["posterior", "posterior_sd"]):
        has_counts = totals[row_slice] > 0
        depth = depths[row_slice][has_counts, None].astype("f8")
        mean, deviation = (values[has_counts] / depth for values in fields.values())
        products += mean.T @ mean
        sums += mean.sum(axis=0)
        variances += np.square(deviation).sum(axis=0)
    products -= np.outer(sums, sums / np.count_nonzero(totals))
    scale = np.sqrt(np.maximum(np.diag(products) + variances, 1e-150))
    products /= scale
    products /= scale[:, None]
    np.fill_diagonal(products, 1)
    return pd.DataFrame(products, prediction.gene_names, prediction.gene_names, copy=False)
