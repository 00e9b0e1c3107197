"""The test of differential expression."""

import logging
from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

from dca import pipeline
from dca.analysis.differential_expression import DesignKeys, StudyDesign, compare_conditions
from dca.core import limit_threads, log_to_stderr, resolve_seed
from dca.preprocessing.covariates import get_labels
from dca.readers.anndata import get_aligned_latent, load_original_counts

CLUSTER_KEY = "dca_cluster"


def run_differential_expression(
    adata: AnnData,
    *,
    condition_key: str,
    sample_key: str,
    paired_key: str | None = None,
    groupby: str | None = None,
    contrast: Sequence[str] | None = None,
    layer: str | None = None,
    check_counts: bool = True,
    random_state: int = 0,
    verbose: bool = False,
) -> pd.DataFrame:
    """Test each gene between two conditions, by PyDESeq2 on raw counts summed by sample and group.

    Parameters
    ----------
    adata
        Raw counts, cells × genes, or the result of :func:`dca`, whose stored counts are then used.
    condition_key
        The ``obs`` column of the conditions.
    sample_key
        The ``obs`` column of the replicates. If any has both conditions, the test is paired.
    paired_key
        The ``obs`` column, such as the donor, that pairs samples of the two conditions.
    groupby
        The ``obs`` column of the groups to test separately. None clusters the latent space, and
        writes the clusters to ``obs["dca_cluster"]``. Unless ``obsm["X_dca"]`` was fitted with a
        ``batch_key``, that fits a model with the samples as batches.
    contrast
        The tested condition and the reference. By default the reference is the first of two
        categories, or of two sorted values.
    layer, check_counts, random_state, verbose
        As in :func:`dca`.

    Returns
    -------
    pandas.DataFrame
        The columns ``group``, ``gene``, ``baseMean``, ``log2FoldChange``, ``lfcSE``, ``stat``,
        ``pvalue`` and ``padj``, which is adjusted within each group. ``attrs["contrast"]`` names
        the two conditions. Groups without replicates are omitted, with a warning.

    Raises
    ------
    DCAError
        If no group has two replicates of each condition, or PyDESeq2 is not installed.
    """
    with log_to_stderr(logging.INFO if verbose else None), limit_threads(0):
        dataset = load_original_counts(adata, layer, check_counts)
        keys = DesignKeys(condition_key, sample_key, paired_key, contrast)
        design = StudyDesign.from_dataset(dataset, keys)
        if groupby is not None:
            return compare_conditions(dataset, design, get_labels(dataset.obs, groupby))
        latent, seed = get_aligned_latent(adata), resolve_seed(random_state)
        clusters = pipeline.cluster_study(dataset, design, latent, seed)
        result = compare_conditions(dataset, design, clusters)
    adata.obs = adata.obs.assign(**{CLUSTER_KEY: clusters.array})
    return result
