"""Estimate each covariate's shift of the input, and its factor on each gene's mean."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_matrix

from dca.core import Array, map_in_threads, sample_rows
from dca.data.blocks import Cells, GeneTables
from dca.options import Options
from dca.preprocessing.decomposition import (
    SparseInputs,
    cluster_points,
    compute_centroids,
    create_indicator,
)

SAMPLE_SIZE = 20_000
MIN_SAMPLE_SIZE_PER_BATCH = 100
COMPONENT_COUNT = 20
MAX_CLUSTERS = 30
ITERATION_COUNT = 4
# The numbers of cells and of molecules at which an effect is shrunk by half.
PRIOR_CELLS = 5.0
PRIOR_MOLECULES = 5.0
# The fit of the slopes is dense, so it uses fewer cells.
SLOPE_ENTRIES, MIN_SLOPE_CELLS = 2**25, 4000
NEWTON_ITERATIONS, MAX_NEWTON_STEP = 6, 0.5


def sample_each_batch(cells: Cells, rows: Array, rng: np.random.Generator) -> Array:
    """Return a sample of the rows that is stratified by batch."""
    size = max(SAMPLE_SIZE // cells.batch_count, MIN_SAMPLE_SIZE_PER_BATCH)
    batches = cells.batch[rows]
    return np.concatenate(
        [sample_rows(rows[batches == batch], size, rng) for batch in range(cells.batch_count)]
    )


def choose_cluster_count(cell_count: int, batch_count: int, limit: int = MAX_CLUSTERS) -> int:
    """Allow for 20 cells in each combination of cluster and batch."""
    return int(np.clip(cell_count // (20 * batch_count), 1, limit))


def fit_batch_effects(
    cells: Cells, rows: Array, options: Options, rng: np.random.Generator
) -> GeneTables:
    """Return the cells' tables with the batch effects.

    Batches also differ in cell type composition, which must be preserved. Effects are therefore
    estimated within clusters, and the clusters are recomputed after each correction.
    """
    rows, (center, inverse_scale, *_) = sample_each_batch(cells, rows, rng), cells.tables
    inputs = SparseInputs.from_cells(cells, rows, options)
    design, batch_count = inputs.design, cells.batch_count
    by_cluster = create_indicator(np.zeros(len(rows), int))
    shift = _fit_shifts(inputs.values, by_cluster, design, batch_count, 0 * inputs.offsets)
    for _ in range(ITERATION_COUNT):
        corrected = replace(inputs, offsets=inputs.offsets + shift)
        scores = corrected.compute_components(COMPONENT_COUNT, rng)[1]
        scores /= np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-12)
        cluster_count = choose_cluster_count(len(rows), batch_count)
        by_cluster = create_indicator(labels := cluster_points(scores, cluster_count, rng))
        shift = _fit_shifts(inputs.values, by_cluster, design, batch_count, shift)

    shift *= np.divide(1, inverse_scale, out=np.zeros_like(inverse_scale), where=inverse_scale > 0)
    tables = cells.tables._replace(
        center=center + shift[:batch_count], center_slopes=shift[batch_count:]
    )
    if len(tables.log_slopes):
        groups = np.column_stack([labels, cells.batch[rows], cells.condition[rows]])
        tables = tables._replace(log_slopes=_fit_log_slopes(cells, rows, groups, rng))
    log_factors = fit_log_factors(replace(cells, tables=tables), rows, by_cluster)
    return tables._replace(log_batch_effect=log_factors)


def _fit_shifts(
    values: csr_matrix, by_cluster: csr_matrix, design: csr_matrix, batch_count: int, prior: Array
) -> Array:
    """Return the design's terms of a ridge fit of cluster + design, shrunk towards ``prior``."""
    table = (by_cluster @ design.T).toarray().astype("f8")
    batch_sizes = table[:, :batch_count].sum(axis=0)
    composition = table / table[:, :batch_count].sum(axis=1, keepdims=True)
    gram = (design.astype("f8") @ design.T).toarray() + PRIOR_CELLS * np.eye(len(prior))
    residual_sums = (design @ values).toarray() - composition.T @ (by_cluster @ values).toarray()
    shift = np.linalg.solve(gram - table.T @ composition, residual_sums + PRIOR_CELLS * prior)
    shift[:batch_count] -= batch_sizes @ shift[:batch_count] / batch_sizes.sum()
    return np.asarray(shift, "f4")


def _fit_log_slopes(cells: Cells, rows: Array, groups: Array, rng: np.random.Generator) -> Array:
    """Return the slopes of each gene's Poisson regression, with an intercept for each group."""
    limit = max(SLOPE_ENTRIES // cells.column_count, MIN_SLOPE_CELLS)
    selected = sample_rows(np.arange(len(rows)), limit, rng)
    rows, groups = rows[selected], np.unique(groups[selected], axis=0, return_inverse=True)[1]
    counts, by_group = cells.read_counts(rows).tocsc(), create_indicator(groups)
    z_scores = cells.continuous[rows] - compute_centroids(cells.continuous[rows], groups)[groups]
    count = z_scores.shape[1]
    products = np.einsum("ia,ib->iab", z_scores, z_scores).reshape(len(rows), -1)

    def fit_genes(columns: Array) -> Array:
        observed, slopes = counts[:, columns].toarray(), np.zeros((len(columns), count), "f4")
        group_sums, moments = by_group @ observed, observed.T @ z_scores
        for _ in range(NEWTON_ITERATIONS):
            fitted = np.exp((z_scores @ slopes.T).clip(-20, 20)) * cells.total[rows, None]
            fitted *= (group_sums / (by_group @ fitted))[groups]
            gradient = moments - fitted.T @ z_scores - PRIOR_MOLECULES * slopes
            hessian = (fitted.T @ products).reshape(-1, count, count).astype("f8")
            step = np.linalg.solve(hessian + PRIOR_MOLECULES * np.eye(count), gradient[..., None])
            slopes += step[..., 0].clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)
        return slopes.T

    part_count = min(cells.column_count, len(rows) * cells.column_count // 2**19 + 1)
    parts = np.array_split(np.arange(cells.column_count), part_count)
    return np.ascontiguousarray(np.hstack(list(map_in_threads(fit_genes, parts))))


def fit_log_factors(cells: Cells, rows: Array, by_cluster: csr_matrix) -> Array:
    """Return the batch terms of a Poisson fit of cluster × batch. By depth, they average 1."""
    counts = cells.read_counts(rows).tocoo()
    for z_scores, slopes in zip(cells.continuous[rows].T, cells.tables.log_slopes, strict=True):
        counts.data = counts.data * np.exp(-z_scores[counts.row] * slopes[counts.col])
    by_batch = create_indicator(cells.batch[rows], cells.batch_count)
    depth = (by_cluster.multiply(cells.total[rows]) @ by_batch.T).toarray()
    cluster_sums, batch_sums = (by_cluster @ counts).toarray(), (by_batch @ counts).toarray()
    factor = np.ones_like(batch_sums)
    for _ in range(30):
        expected = depth.T @ (cluster_sums / (depth @ factor))
        factor = (batch_sums + PRIOR_MOLECULES) / (expected + PRIOR_MOLECULES)
        factor /= np.average(factor, axis=0, weights=depth.sum(axis=0))
    return np.asarray(np.log(factor), "f4")
