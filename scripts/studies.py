"""Score how well DCA and its peers preserve cell types and condition effects in a study."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from harness import Harness, Matrix, Metrics, add_scoring_arguments, create_parser, print_scores
from metrics import compute_heldout_gain, compute_proportions, sum_columns
from scipy import sparse
from scipy.special import softmax

# Maps counts, and optionally batch labels, to denoised values. It never receives cell types.
type Denoiser = Callable[..., np.ndarray]
type Contaminator = Callable[[np.ndarray, np.random.Generator], Matrix]


class Atlas(NamedTuple):
    """Simulated counts, each cell's type, and each type's gene proportions and frequency."""

    counts: sparse.csr_matrix
    type_indices: np.ndarray
    profiles: np.ndarray
    frequencies: np.ndarray


def load_detected_genes(harness: Harness, name: str) -> AnnData:
    """Return the genes that are detected in at least 3 cells."""
    adata = harness.read_dataset(name)
    return adata[:, adata.X.getnnz(axis=0) >= 3].copy()


def score_markers(
    denoised: np.ndarray,
    counts: sparse.csr_matrix,
    labels: np.ndarray,
    scored_labels: Sequence[str] = (),
) -> Metrics:
    """Count the types and markers whose denoised level is below half the observed level.

    A type's markers are up to 20 genes, enriched 8-fold, with 15 molecules in at least 5 cells.
    A type is lost if its median marker is.
    """
    gene_totals, retention = sum_columns(counts), []
    for label in scored_labels or np.unique(labels):
        is_member = labels == label
        type_totals = sum_columns(counts[is_member])
        other_totals = gene_totals - type_totals
        observed = type_totals / type_totals.sum()
        enrichment = observed / ((other_totals + 1) / other_totals.sum())
        is_detected = (type_totals >= 15) & (counts[is_member].getnnz(axis=0) >= 5)
        is_marker = is_detected & (enrichment >= 8)
        markers = np.argsort(-enrichment * is_marker)[: min(20, is_marker.sum())]
        if is_member.sum() >= 10 and len(markers) >= 2:
            retention.append(compute_proportions(denoised[is_member])[markers] / observed[markers])
    return {
        "types": len(retention),
        "types_lost": int(sum(np.median(ratios) < 0.5 for ratios in retention)),
        "markers_lost": np.mean(np.concatenate(retention) < 0.5),
    }


def score_types(harness: Harness, denoise: Denoiser, name: str) -> Metrics:
    adata = load_detected_genes(harness, name)
    return score_markers(denoise(adata.X), adata.X, adata.obs["label"].to_numpy(str))


def simulate_atlas(reference: AnnData, cell_count: int) -> Atlas:
    """Sample cells from the profiles of the types in ``reference``. The rarest are 0.03% each."""
    rng, labels = np.random.default_rng(0), reference.obs["label"].to_numpy(str)
    names, sizes = np.unique(labels, return_counts=True)
    sums = [np.asarray(reference.X[labels == name].sum(0)).ravel() for name in names[sizes >= 30]]
    profiles = np.array([(row + 0.05) / (row + 0.05).sum() for row in sums], "float32")
    frequencies = sizes[sizes >= 30] ** 1.7
    frequencies = np.maximum(frequencies / frequencies.sum(), 3e-4)
    frequencies /= frequencies.sum()
    type_indices, blocks = rng.choice(len(profiles), cell_count, p=frequencies), []
    for block_types in np.array_split(type_indices, max(1, cell_count // 20_000)):
        rates = profiles[block_types] * rng.lognormal(np.log(600), 0.4, (len(block_types), 1))
        rates *= rng.standard_gamma(10, rates.shape, dtype="float32") / 10
        blocks.append(sparse.csr_matrix(rng.poisson(rates), dtype="float32"))
    return Atlas(sparse.vstack(blocks).tocsr(), type_indices, profiles, frequencies)


def score_atlas(harness: Harness, denoise: Denoiser, cell_count: int) -> Metrics:
    """Score markers, and the KL divergence from each cell's true profile in nats per molecule."""
    reference = load_detected_genes(harness, "mca_microwell")
    counts, type_indices, profiles, frequencies = simulate_atlas(reference, cell_count)
    denoised = denoise(counts)
    rows = np.arange(0, cell_count, 10)
    truth = profiles[type_indices[rows]]
    oracle = softmax(counts[rows] @ np.log(profiles).T + np.log(frequencies), axis=1) @ profiles

    def compute_divergence(rates: np.ndarray) -> float:
        proportions = np.maximum(rates / rates.sum(1, keepdims=True), 1e-12)
        return (truth * np.log(truth / proportions)).sum(1).mean()

    return score_markers(denoised, counts, type_indices) | {
        "divergence": compute_divergence(denoised[rows]),
        "oracle_divergence": compute_divergence(oracle),
    }


def score_condition(harness: Harness, denoise: Denoiser, label: str, use_batch: bool) -> Metrics:
    """Thin 30 genes 4-fold in type ``label`` of four of eight untreated donors, and score them.

    ``retained`` is the fraction of that log fold change in the output. ``leakage`` is the spurious
    log2 fold change in the other types.
    """
    adata, rng = load_detected_genes(harness, "kang_ifnb_2000g"), np.random.default_rng(0)
    adata = adata[adata.obs["condition"] == "ctrl"]
    counts, donors = adata.X.toarray(), adata.obs["donor"].to_numpy(str)
    counts = counts[:, counts.sum(0) > 0]
    is_treated = np.isin(donors, np.unique(donors)[::2])
    is_target = adata.obs["label"].to_numpy(str) == label
    is_eligible = (counts[is_target].mean(0) > 0.3) & (counts[~is_target].mean(0) > 0.2)
    genes = rng.choice(np.flatnonzero(is_eligible & (counts.mean(0) < 3)), 30, replace=False)
    entries = np.ix_(is_target & is_treated, genes)
    counts[entries] = rng.binomial(counts[entries].astype("int64"), 0.25)
    denoised = denoise(counts, donors if use_batch else None)

    def compute_log_fold(values: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
        treated = compute_proportions(values[row_mask & is_treated])
        control = compute_proportions(values[row_mask & ~is_treated])
        return np.log2(treated[genes] / control[genes])

    retention = compute_log_fold(denoised, is_target) / compute_log_fold(counts, is_target)
    leakage = compute_log_fold(denoised, ~is_target) - compute_log_fold(counts, ~is_target)
    return {"retained": np.median(retention), "leakage": np.median(leakage)}


def score_contamination(harness: Harness, denoise: Denoiser, contaminate: Contaminator) -> Metrics:
    """Return the held-out gain of 1,500 real cells after ``contaminate``, over the gain before."""
    rng, counts = np.random.default_rng(0), load_detected_genes(harness, "pbmc3k").X[:1500]
    counts = counts[:, np.argsort(-sum_columns(counts), kind="stable")[:500]].toarray()
    train = rng.binomial(counts.astype("int64"), 0.9).astype("float32")
    clean_gain, contaminated_gain = (
        compute_heldout_gain(denoise(matrix)[: len(train)], train, counts - train)
        for matrix in (train, contaminate(train, rng))
    )
    return {"relative_gain": contaminated_gain / clean_gain}


def add_empty_droplets(
    counts: np.ndarray, rng: np.random.Generator, droplet_count: int = 150_000
) -> Matrix:
    """Append ``droplet_count`` barcodes of 1 to 5 molecules."""
    rows = np.repeat(np.arange(droplet_count), rng.integers(1, 6, droplet_count))
    columns = rng.choice(counts.shape[1], len(rows), p=compute_proportions(counts))
    shape = (droplet_count, counts.shape[1])
    droplets = sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), shape)
    return sparse.vstack([sparse.csr_matrix(counts), droplets])


def add_outlier_cells(
    counts: np.ndarray, rng: np.random.Generator, outlier_count: int = 3
) -> Matrix:
    """Append copies of ``outlier_count`` cells, each with one count of a million."""
    outliers = counts[:outlier_count].copy()
    outliers[np.arange(outlier_count), rng.choice(counts.shape[1], outlier_count)] = 1e6
    return np.vstack([counts, outliers])


CASES: dict[str, Callable[[Harness, Denoiser], Metrics]] = {
    "types-mca": partial(score_types, name="mca_microwell"),
    "types-pbmc3k": partial(score_types, name="pbmc3k"),
    "types-baron": partial(score_types, name="baron_pancreas_1000g"),
    "types-cao": partial(score_types, name="cao_worm_neuron"),
    "atlas": partial(score_atlas, cell_count=300_000),
    "condition-mono": partial(score_condition, label="CD14 Mono", use_batch=False),
    "condition-mono-by-sample": partial(score_condition, label="CD14 Mono", use_batch=True),
    "condition-b-by-sample": partial(score_condition, label="B", use_batch=True),
    "empty-droplets": partial(score_contamination, contaminate=add_empty_droplets),
    "outlier-cells": partial(score_contamination, contaminate=add_outlier_cells),
}


def score_case(harness: Harness, case: str, method: str, **options: Any) -> Metrics:
    """Return the metrics of ``case``, with the seconds of the method's last call."""
    timing: Metrics = {}

    def denoise(counts: Matrix, batch: np.ndarray | None = None) -> np.ndarray:
        matrix = sparse.csr_matrix(counts)
        denoised, timing["seconds"] = harness.time_denoiser(method, matrix, batch, **options)
        return denoised

    return CASES[case](harness, denoise) | timing


def main() -> None:
    parser = create_parser(__doc__, CASES)
    add_scoring_arguments(parser)
    print_scores(parser.parse_args(), CASES, score_case)


if __name__ == "__main__":
    main()
