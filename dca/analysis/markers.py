"""Marker genes of groups of cells, selected from the counts alone."""

import numpy as np
from scipy import sparse

from dca.core import Array
from dca.preprocessing.decomposition import create_indicator


def find_markers(counts: sparse.csr_matrix, groups: Array, markers_per_group: int) -> Array:
    """Return gene indices, group by group, ranked by the Poisson deviance of their enrichment."""
    observed = (create_indicator(groups) @ counts).toarray().astype("f8")
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / observed.sum()
    log_ratio = np.log((observed + 0.5) / (expected + 0.5))
    # The last factor ranks a large fold change above high expression.
    scores = (observed * log_ratio - observed + expected) * np.maximum(log_ratio, 0)
    markers = np.argsort(-scores, axis=1, kind="stable")[:, :markers_per_group]
    return np.array(list(dict.fromkeys(markers.ravel())))
