"""Groups of similar cells, from a column or by clustering the counts."""

import numpy as np
import pandas as pd
from natsort import natsorted

from dca.core import Array, create_generator, sample_rows
from dca.data.blocks import Cells
from dca.data.dataset import Dataset
from dca.data.outliers import find_inlier_rows
from dca.options import Options
from dca.preprocessing.covariates import get_labels
from dca.preprocessing.decomposition import SparseInputs, cluster_points
from dca.preprocessing.preprocessor import Preprocessor

MAX_CELLS = 5000
VARIABLE_GENE_COUNT = 2000
CELLS_PER_GROUP = 50
MAX_GROUPS = 10
SIGNAL_RATIO = 1.25


def group_cells(dataset: Dataset, key: str | None, seed: int) -> pd.Series:
    """Return labels indexed by row: those of the column ``key``, or clusters of a sample."""
    rows = find_inlier_rows(dataset)
    if key is not None:
        return get_labels(dataset.obs, key).reset_index(drop=True)[rows]
    options, rng = Options(genes=VARIABLE_GENE_COUNT), create_generator(seed, "groups")
    cells = Preprocessor.fit(dataset, options).transform(dataset)
    return cluster_cells(cells, sample_rows(rows, MAX_CELLS, rng), options, MAX_GROUPS, rng)


def cluster_cells(
    cells: Cells, rows: Array, options: Options, max_count: int, rng: np.random.Generator
) -> pd.Series:
    """Cluster the principal components of the network's input."""
    scores = SparseInputs.from_cells(cells, rows, options).compute_components(max_count, rng)[1]
    labels = cluster_points(
        drop_noise_components(scores), int(np.clip(len(rows) // CELLS_PER_GROUP, 1, max_count)), rng
    )
    return pd.Series(name_clusters(labels), rows)


def drop_noise_components(scores: Array) -> Array:
    """Keep the components that stand out from the last one.

    A cluster along a direction of noise would have its own chance markers.
    """
    variances = scores.var(axis=0)
    return scores[:, variances >= min(SIGNAL_RATIO * variances.min(), variances.max())]


def name_clusters(labels: Array) -> pd.Categorical:
    """Number the clusters from 1, by decreasing size."""
    ranks = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
    names = [f"cluster {rank + 1}" for rank in range(len(ranks))]
    return pd.Categorical.from_codes(ranks[labels], names)


def to_natural_categories(labels: pd.Series) -> pd.Categorical:
    """Return a categorical in which "2" precedes "10"."""
    return pd.Categorical(labels, natsorted(labels.dropna().unique()))
