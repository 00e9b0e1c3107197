"""Score the integration of batches, a kept condition, and a saved model on new data."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from harness import Harness, Metrics, add_scoring_arguments, create_parser, print_scores
from metrics import compute_proportions, sum_columns
from sklearn.neighbors import NearestNeighbors
from studies import load_detected_genes, score_markers

from dca.api import dca

NEIGHBOR_COUNT = 15
RESPONSE_GENE_COUNT = 30
BARON, KANG = "baron_pancreas_1000g", "kang_ifnb_2000g"


def find_neighbors(reference: np.ndarray, query: np.ndarray | None = None) -> np.ndarray:
    return NearestNeighbors(n_neighbors=NEIGHBOR_COUNT).fit(reference).kneighbors(query)[1]


def compute_accuracy(labels: np.ndarray, neighbor_labels: np.ndarray) -> float:
    """Return the balanced accuracy of the neighbours' majority vote."""
    names = np.unique(neighbor_labels)
    votes = names[(neighbor_labels[..., None] == names).sum(1).argmax(1)]
    return np.mean([np.mean(votes[labels == label] == label) for label in np.unique(labels)])


def compute_mixing(latent: np.ndarray, batches: np.ndarray, labels: np.ndarray) -> float:
    """Return the fraction of neighbours from other batches, over that fraction within types."""
    expected = 0.0
    for label in np.unique(labels):
        sizes = np.unique(batches[labels == label], return_counts=True)[1]
        expected += sizes @ (1 - sizes / sizes.sum()) / len(labels)
    return np.mean(batches[find_neighbors(latent)] != batches[:, None]) / expected


def score_integration(
    harness: Harness, method: str, name: str, key: str, **options: Any
) -> Metrics:
    adata = load_detected_genes(harness, name)
    batches, labels = (adata.obs[column].to_numpy(str) for column in (key, "label"))
    latent = harness.denoise(method, adata.X, batches, mode="latent", **options)
    other_labels = np.empty((len(labels), NEIGHBOR_COUNT), labels.dtype)
    for batch in np.unique(batches):
        mask = batches == batch
        other_labels[mask] = labels[~mask][find_neighbors(latent[~mask], latent[mask])]
    return {
        "mixing": compute_mixing(latent, batches, labels),
        "purity": compute_accuracy(labels, labels[find_neighbors(latent)]),
        "transfer": compute_accuracy(labels, other_labels),
    }


def score_kept_condition(harness: Harness, method: str, **options: Any) -> Metrics:
    """Return the range over types of the retained log fold change of the most induced genes."""
    if method != "dca":
        return {}
    adata = load_detected_genes(harness, KANG)
    keys = {"batch_key": "sample", "condition_key": "condition", "remove_batch": True}
    result = dca(adata, "full", copy=True, **keys, **options)
    labels, donors = (adata.obs[key].to_numpy(str) for key in ("label", "donor"))
    is_treated, retention = (adata.obs["condition"] == "stim").to_numpy(), []
    for label in np.unique(labels):
        masks = [(labels == label) & mask for mask in (is_treated, ~is_treated)]
        observed, output = (
            np.subtract(*(np.log(compute_proportions(values[m]) + 1e-7) for m in masks))
            for values in (adata.X, result.X)
        )
        is_expressed = sum_columns(adata.X[labels == label]) > 100
        genes = np.argsort(-observed * is_expressed)[:RESPONSE_GENE_COUNT]
        retention.append(np.median(output[genes] / observed[genes]))
    mixing = compute_mixing(result.obsm["X_dca"], donors, labels)
    return {"min_retained": min(retention), "max_retained": max(retention), "donor_mixing": mixing}


def score_unseen_types(
    harness: Harness, method: str, name: str, donor: str | None, unseen: list[str], **options: Any
) -> Metrics:
    """Fit without the ``unseen`` types and the query, a donor or a random third of the cells."""
    if method != "dca":
        return {}
    adata = load_detected_genes(harness, name)
    labels = adata.obs["label"].to_numpy(str)
    is_query = np.random.default_rng(1).random(len(labels)) < 1 / 3
    is_query = is_query if donor is None else adata.obs["donor"].to_numpy(str) == donor
    is_reference = ~is_query & ~np.isin(labels, unseen)
    adata = adata[:, adata.X[is_reference].getnnz(axis=0) > 0]
    model = dca(adata[is_reference].copy(), "latent", return_model=True, **options)
    result, labels = model.predict(adata[is_query]), labels[is_query]
    is_novel = result.obs["dca_is_novel"].to_numpy()
    flagged = {f"flagged {label}": is_novel[labels == label].mean() for label in unseen}
    flagged["flagged others"] = is_novel[~np.isin(labels, unseen)].mean()
    return score_markers(result.X, adata.X[is_query], labels, unseen) | flagged


def score_transfer(harness: Harness, method: str, name: str, key: str, **options: Any) -> Metrics:
    """Transfer the labels to the first donor, which is held out of the fit or is part of it."""
    adata = load_detected_genes(harness, name)
    donors = adata.obs["donor"].to_numpy(str)
    is_query = donors == np.unique(donors)[0]
    adata, count = adata[np.argsort(is_query, kind="stable")].copy(), int(is_query.sum())
    batches, labels = (adata.obs[column].to_numpy(str) for column in (key, "label"))

    def score_latent(latent: np.ndarray) -> float:
        neighbors = find_neighbors(latent[:-count], latent[-count:])
        return compute_accuracy(labels[-count:], labels[neighbors])

    if method == "scvi":
        latent, seconds = harness.time_denoiser(method, adata.X, batches, query_count=count)
        return {"mapped": score_latent(latent), "fit_and_map_seconds": seconds}
    latent, seconds = harness.time_denoiser(method, adata.X, batches, mode="latent", **options)
    metrics = {"joint": score_latent(latent), "joint_seconds": seconds}
    if method != "dca":
        return metrics
    reference = adata[:-count].copy()
    model = dca(reference, "latent", batch_key=key, return_model=True, **options)
    start = time.perf_counter()
    query = model.predict(adata[-count:], mode="latent")
    metrics["mapped_seconds"] = time.perf_counter() - start
    return metrics | {
        "mapped": score_latent(np.vstack([a.obsm["X_dca"] for a in (reference, query)]))
    }


CASES: dict[str, Callable[..., Metrics]] = {
    "integration-kang": partial(score_integration, name=KANG, key="condition"),
    "integration-baron": partial(score_integration, name=BARON, key="donor"),
    "integration-rnamix": partial(score_integration, name="rnamix_2tech_1000g", key="batch"),
    "kept-condition": score_kept_condition,
    "unseen-types": partial(
        score_unseen_types, name=BARON, donor="3", unseen=["delta", "endothelial"]
    ),
    "unseen-pbmc3k": partial(score_unseen_types, name="pbmc3k", donor=None, unseen=["B"]),
    "transfer-baron": partial(score_transfer, name=BARON, key="donor"),
    "transfer-kang": partial(score_transfer, name=KANG, key="sample"),
}


def main() -> None:
    parser = create_parser(__doc__, CASES)
    add_scoring_arguments(parser)
    parser.set_defaults(outputs="mean")
    print_scores(
        parser.parse_args(),
        CASES,
        lambda harness, case, method, **options: CASES[case](harness, method, **options),
    )


if __name__ == "__main__":
    main()
