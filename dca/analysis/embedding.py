"""A UMAP embedding (McInnes, Healy and Melville 2018) of a few thousand points.

umap-learn compiles its kernels in every process. This version updates all edges at once in NumPy.
"""

import numpy as np
from scipy import sparse

from dca.core import Array
from dca.preprocessing.decomposition import compute_distances

NEIGHBOR_COUNT = 15
EPOCH_COUNT = 200
NEGATIVE_SAMPLE_COUNT = 5
# The similarity at distance d is 1 / (1 + A d^2B), which corresponds to a min_dist of 0.5.
A, B = 0.583, 1.334


def compute_umap(points: Array, rng: np.random.Generator) -> Array:
    """Return two coordinates for each point. Time and memory are quadratic in the point count."""
    centered = points - points.mean(axis=0)
    components = centered @ np.linalg.svd(centered, full_matrices=False)[2][:2].T
    # Each position is a complex number.
    positions = components[:, 0] + 1j * components[:, -1]
    positions *= 10 / (np.abs(positions).max() + 1e-30)
    positions = (positions + rng.normal(0, 1e-2, (len(points), 2)) @ [1, 1j]).astype("c8")
    graph = _create_fuzzy_graph(centered)
    for rate in np.linspace(1, 0, EPOCH_COUNT, endpoint=False):
        is_sampled = rng.random(graph.nnz) < graph.data
        heads, tails = graph.row[is_sampled], graph.col[is_sampled]
        offsets = positions[heads] - positions[tails]
        squares = np.square(np.abs(offsets)) + 1e-9
        steps = -4 * A * B * squares ** (B - 1) / (1 + A * squares**B) * offsets
        others = rng.integers(len(points), size=(NEGATIVE_SAMPLE_COUNT, len(heads)))
        offsets = positions[heads] - positions[others]
        squares = np.square(np.abs(offsets))
        magnitudes = np.minimum(
            2 * B / ((1e-3 + squares) * (1 + A * squares**B)), 4 / np.sqrt(squares + 1e-9)
        )
        steps += (magnitudes * offsets).sum(axis=0)
        # Simultaneous updates would overshoot at the full rate.
        np.add.at(positions, heads, 0.3 * rate * steps)
    return np.column_stack([positions.real, positions.imag])


def _create_fuzzy_graph(points: Array) -> sparse.coo_matrix:
    distances = np.sqrt(compute_distances(points, points))
    np.fill_diagonal(distances, np.inf)
    count = min(NEIGHBOR_COUNT, len(points) - 1)
    neighbors = np.argpartition(distances, max(count - 1, 0), axis=1)[:, :count]
    distances = np.take_along_axis(distances, neighbors, axis=1)
    distances -= distances.min(axis=1, keepdims=True, initial=np.inf)
    # Bisect each point's log bandwidth, so that its weights sum to log2 of the neighbour count.
    log_bandwidth = np.zeros((len(points), 1))
    for step in 16 / 2 ** np.arange(1, 16):
        weights = np.exp(-distances / np.exp(log_bandwidth))
        log_bandwidth += step * np.sign(np.log2(count + 1) - weights.sum(axis=1, keepdims=True))
    indptr = count * np.arange(len(points) + 1)
    graph = sparse.csr_matrix((weights.ravel(), neighbors.ravel(), indptr), (len(points),) * 2)
    return (graph + graph.T - graph.multiply(graph.T)).tocoo()
