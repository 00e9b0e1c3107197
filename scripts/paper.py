"""Reproduce the experiments of Eraslan et al. 2019. ``docs/paper.md`` has the results."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from harness import Harness, create_parser, print_record
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from metrics import (
    compute_principal_components,
    compute_silhouette,
    correlate_columns,
    log_normalize,
)
from scipy.stats import spearmanr
from yardstick import PROTEIN_GENES, correlate_proteins

from dca import api

SPLATTER_DATASETS = ("splatter_g2_d5", "splatter_g6_d1")


def list_methods(harness: Harness) -> list[str]:
    return ["raw", *harness.select_peers("original", "magic"), "dca"]


def run_methods(
    harness: Harness, counts: np.ndarray, ae_type: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each method's name and result, starting with the raw counts."""
    for method in list_methods(harness):
        yield method, harness.denoise(method, counts, ae_type=ae_type)


def plot_points(ax: Axes, points: np.ndarray, labels: np.ndarray, title: str) -> None:
    is_continuous = np.asarray(labels).dtype.kind == "f"
    colors = labels if is_continuous else pd.factorize(labels)[0] % 10
    style = {} if is_continuous else {"cmap": "tab10", "vmin": 0, "vmax": 9}
    ax.scatter(*points.T, c=colors, s=4, linewidths=0, **style)
    ax.set(title=title, xticks=[], yticks=[])


def create_axes_grid(figure: Figure, row_count: int, column_count: int) -> np.ndarray:
    figure.set_size_inches(2.4 * column_count, 2.3 * row_count)
    return figure.subplots(row_count, column_count, squeeze=False)


def plot_simulations(harness: Harness, figure: Figure) -> None:
    """Reproduce Figure 2."""
    grid = create_axes_grid(figure, 2, len(list_methods(harness)) + 2)
    for name, axes in zip(SPLATTER_DATASETS, grid, strict=True):
        adata, counts = harness.load_top_genes(name)
        labels = adata.obs["label"].to_numpy(str)
        truth = log_normalize(adata.layers["true"].toarray())
        results = dict(run_methods(harness, counts, "zinb-conddisp"))
        results["dca, MSE"] = harness.denoise("dca", counts, ae_type="normal")
        # A small F statistic marks a gene whose true counts do not differ between the groups.
        variance_ratio = pd.DataFrame(truth).groupby(labels).mean().var() / truth.var(0)
        is_null_gene = (variance_ratio * len(labels) / len(set(labels)) < 2).to_numpy()
        results["dca, null genes"] = results["dca"][:, is_null_gene]
        for ax, (method, values) in zip(axes, results.items(), strict=True):
            points = compute_principal_components(log_normalize(values))
            plot_points(ax, points, labels, method)
            silhouette = compute_silhouette(points, labels)
            print_record(figure="2", data=name, method=method, silhouette=silhouette)


def plot_dropout(harness: Harness, figure: Figure) -> None:
    """Reproduce Figure S2."""
    options = {"ae_type": "zinb-conddisp", "network_kwds": {"ridge": 0.005}, "return_info": True}
    runs = {"dca": ("dca", {}), "paper recipe": ("dca", {"recipe": "paper"})}
    runs |= {peer: (peer, {}) for peer in harness.select_peers("original")}
    for name, ax in zip(SPLATTER_DATASETS, create_axes_grid(figure, 1, 2)[0], strict=True):
        adata, counts = harness.load_top_genes(name)
        is_true_zero = adata.layers["true"].toarray() == 0
        masks = {"dropouts": (counts == 0) & ~is_true_zero, "true_zeros": is_true_zero}
        for index, (label, (method, overrides)) in enumerate(runs.items()):
            pi = harness.denoise(method, counts, **options, **overrides)
            medians = {zero_type: np.median(pi[mask]) for zero_type, mask in masks.items()}
            print_record(figure="S2", data=name, method=label, **medians)
            samples, positions = [pi[mask] for mask in masks.values()], [index - 0.2, index + 0.2]
            ax.boxplot(samples, positions=positions, widths=0.3, showfliers=False)
        ax.set_xticks(range(len(runs)), runs, rotation=20)
        ax.set(title=name, ylabel="π: dropouts, true zeros")


def compute_pseudotime(points: np.ndarray, root_index: int) -> np.ndarray:
    adata = AnnData(points.astype("f4"), obsm={"points": points}, uns={"iroot": root_index})
    sc.pp.neighbors(adata, n_neighbors=30, use="obsm.points")
    sc.tl.diffmap(adata)
    sc.tl.dpt(adata)
    return adata.obs["dpt_pseudotime"].to_numpy()


def plot_two_neurons(harness: Harness, figure: Figure) -> None:
    """Reproduce Figure 3."""
    axes = create_axes_grid(figure, 1, 3)[0]
    for name, ax in zip(("zheng_pbmc_facs", "paul15"), axes, strict=False):
        adata, counts = harness.load_top_genes(name)
        latent = harness.denoise("dca", counts, mode="latent", hidden_size=(16, 2, 16))
        labels = adata.obs.get("cell_type", adata.obs["label"]).to_numpy(str)
        components = compute_principal_components(log_normalize(counts), 20)
        plot_points(ax, latent, labels, name)
        print_record(
            figure="3",
            data=name,
            dca=compute_silhouette(latent, labels),
            pca=compute_silhouette(components[:, :2], labels),
        )
    root_index = int(adata.obs["Pseudotime"].to_numpy().argmin())
    pseudotimes = np.column_stack(
        [compute_pseudotime(points, root_index) for points in (components, latent)]
    )
    plot_points(axes[2], pseudotimes, labels, "pseudotime: PCA, DCA")
    print_record(figure="3", data="paul15", pseudotime_spearman=spearmanr(pseudotimes)[0])


def plot_time_course(harness: Harness, figure: Figure) -> None:
    """Reproduce Figure 4."""
    adata, clean = harness.load_top_genes("celegans_adult_timecourse")
    time, rng = adata.obs["time"].to_numpy("f8")[:, None], np.random.default_rng(0)
    noisy = np.maximum(np.round(clean - rng.exponential(5 * np.median(clean, 0), clean.shape)), 0)
    clean, noisy = clean[:, noisy.any(0)], noisy[:, noisy.any(0)]
    true_correlations = correlate_columns(log_normalize(clean), time)
    top_genes = np.argsort(-np.abs(true_correlations))[:500]
    top_genes = top_genes[np.argsort(true_correlations[top_genes])]
    results = {"before noise": clean, **dict(run_methods(harness, noisy, "zinb-conddisp"))}
    axes = create_axes_grid(figure, 1, len(results))[0]
    for ax, (method, values) in zip(axes, results.items(), strict=True):
        values = log_normalize(values)[:, top_genes]
        correlations = correlate_columns(values, time) * np.sign(true_correlations[top_genes])
        print_record(
            figure="4",
            method=method,
            zeros=np.mean(noisy == 0),
            median_correlation=np.median(correlations),
        )
        z_scores = (values - values.mean(0)) / (values.std(0) + 1e-9)
        ax.imshow(z_scores[np.argsort(time[:, 0])].T, aspect="auto", cmap="RdBu_r", vmin=-2, vmax=2)
        ax.set(title=method, xticks=[], yticks=[], xlabel="time")


def compute_log_fold(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the log2 fold change of counts per million, with a pseudocount of 10."""
    return np.subtract(*(np.log2(v.sum(0) / v.sum() * 1e6 + 10) for v in (first, second)))


def plot_fold_changes(harness: Harness, figure: Figure) -> None:
    """Reproduce Figure 5 for the two largest cell lines."""
    adata, counts = harness.load_top_genes("mixology_celseq2_5cl")
    bulk_path = harness.data_directory / "mixology_celseq2_5cl.bulk.tsv.gz"
    bulk = pd.read_csv(bulk_path, sep="\t", index_col=0)
    is_in_bulk = adata.var_names.isin(bulk.index)
    bulk, labels = bulk.loc[adata.var_names[is_in_bulk]], adata.obs["label"]
    cell_lines = labels.value_counts().index[:2]
    rows_by_line = [np.flatnonzero(labels == line) for line in cell_lines]
    expected = compute_log_fold(*(bulk.filter(like=line).to_numpy().T for line in cell_lines))
    correlations = {}
    for method, values in run_methods(harness, counts, "nb-conddisp"):
        rng = np.random.default_rng(0)
        samples = (
            [values[rng.choice(rows, 20, False)][:, is_in_bulk] for rows in rows_by_line]
            for _ in range(100)
        )
        correlations[method] = [np.corrcoef(compute_log_fold(*s), expected)[0, 1] for s in samples]
        print_record(figure="5", method=method, median_correlation=np.median(correlations[method]))
    figure.set_size_inches(4.5, 2.6)
    ax = figure.subplots()
    ax.boxplot(list(correlations.values()))
    ax.set(xticklabels=list(correlations), ylabel="correlation with bulk")


def plot_proteins(harness: Harness, figure: Figure) -> None:
    """Reproduce Figures 6 and 8."""
    adata, counts = harness.load_top_genes(
        "citeseq_pbmc_bremsc", extra_genes=PROTEIN_GENES.values()
    )
    proteins, labels = np.log1p(adata.obsm["protein"]), adata.obs["label"].astype(str)
    cd3e_index, *nk_gene_indices = adata.var_names.get_indexer(["CD3E", "FCGR3A", "NCAM1"])
    is_t_cell, is_nk_cell = (
        labels.str.contains(pattern).to_numpy() for pattern in (r"CD4\+? ?T|CD8", "NK")
    )
    contrast = (proteins["CD16"] - proteins["CD56"]).to_numpy()[is_nk_cell]
    nk_subtypes = np.where(contrast > np.median(contrast), "CD16", "CD56")
    grid = create_axes_grid(figure, 2, len(list_methods(harness)))
    results = run_methods(harness, counts, "nb-conddisp")
    for (t_cell_ax, nk_cell_ax), (method, values) in zip(grid.T, results, strict=True):
        log_values = log_normalize(values)
        nk_points = log_values[is_nk_cell][:, nk_gene_indices]
        print_record(
            figure="6",
            method=method,
            median_spearman=np.median(correlate_proteins(adata, log_values)),
            # A denoised value is never 0, so a gene counts as detected if it rounds to 1 or more.
            cd3e_in_t_cells=np.mean(values[is_t_cell, cd3e_index] >= 0.5),
        )
        silhouette = compute_silhouette(nk_points, nk_subtypes)
        print_record(figure="8", method=method, cells=len(nk_points), silhouette=silhouette)
        cd3_points = np.column_stack([proteins["CD3"], log_values[:, cd3e_index]])
        plot_points(t_cell_ax, cd3_points, is_t_cell, method)
        t_cell_ax.set(xlabel="CD3 protein", ylabel="CD3E")
        plot_points(nk_cell_ax, nk_points, nk_subtypes, "")
        nk_cell_ax.set(xlabel="FCGR3A in NK cells", ylabel="NCAM1")


def plot_scaling(harness: Harness, figure: Figure) -> None:
    """Reproduce Figure 7, up to the size of the largest real data set."""
    counts = harness.load_top_genes("mca_microwell")[1]
    row_order = np.random.default_rng(0).permutation(len(counts))
    figure.set_size_inches(4.5, 2.8)
    ax = figure.subplots()
    for method in list_methods(harness)[1:]:
        cell_counts = (100, 1000, 10_000, 23_831)[: 3 if method == "original" else 4]
        subsets = (counts[row_order[:cell_count]] for cell_count in cell_counts)
        seconds = [harness.time_in_subprocess(method, s[:, s.any(0)])[1] for s in subsets]
        print_record(figure="7", method=method, cells=cell_counts, seconds=seconds)
        ax.loglog(cell_counts, seconds, "o-", label=method)
    ax.set(xlabel="cells", ylabel="seconds")
    ax.legend(frameon=False)


def plot_regulators(harness: Harness, figure: Figure) -> None:
    """Reproduce Figure 9."""
    genes = ["Sfpi1", "Gata1"]
    adata, counts = harness.load_top_genes("paul15", extra_genes=genes)
    axes = create_axes_grid(figure, 1, len(list_methods(harness)))[0]
    for ax, (method, values) in zip(axes, run_methods(harness, counts, "nb-conddisp"), strict=True):
        points = log_normalize(values)[:, adata.var_names.get_indexer(genes)]
        print_record(figure="9", method=method, correlation=np.corrcoef(points.T)[0, 1])
        plot_points(ax, points, adata.obs["cell_type"].to_numpy(str), method)
        ax.set(xlabel=genes[0], ylabel=genes[1])


def plot_bottleneck(harness: Harness, figure: Figure) -> None:
    """Reproduce Figure 10, with the held-out gain as the reconstruction metric."""
    sizes, seed_count = (4, 8, 16, 32, 64), 5
    ae_types = {"splatter_g2_d5": "zinb-conddisp", "zheng_pbmc_facs": "nb-conddisp"}
    for axes, (name, ae_type) in zip(create_axes_grid(figure, 2, 2), ae_types.items(), strict=True):
        adata = harness.load_top_genes(name)[0].copy()
        gains, silhouettes = np.zeros((2, len(sizes), seed_count))
        for index, seed in np.ndindex(gains.shape):
            options: dict[str, Any] = {"hidden_size": (64, sizes[index], 64), "random_state": seed}
            result, model = api.dca(adata, ae_type=ae_type, copy=True, return_model=True, **options)
            points = sc.pp.pca(log_normalize(result.X), n_comps=2)
            gains[index, seed] = model.summary["held_out_gain"]
            silhouettes[index, seed] = compute_silhouette(points, adata.obs["label"].to_numpy(str))
        print_record(
            figure="10", data=name, sizes=sizes, gain=gains.mean(1), silhouette=silhouettes.mean(1)
        )
        metrics = {"held-out gain": gains, "silhouette": silhouettes}
        for ax, (label, values) in zip(axes, metrics.items(), strict=True):
            ax.plot(values, "o", color="C0", markersize=3)
            ax.set(title=name, ylabel=label, xticks=range(len(sizes)), xticklabels=sizes)


CASES: dict[str, Callable[[Harness, Figure], None]] = {
    "simulations": plot_simulations,
    "dropout": plot_dropout,
    "two_neurons": plot_two_neurons,
    "time_course": plot_time_course,
    "fold_changes": plot_fold_changes,
    "proteins": plot_proteins,
    "scaling": plot_scaling,
    "regulators": plot_regulators,
    "bottleneck": plot_bottleneck,
}


def main() -> None:
    parser = create_parser(__doc__, CASES)
    parser.add_argument(
        "--pictures", type=Path, default=Path("pictures"), help="the output directory of PNG files"
    )
    arguments = parser.parse_args()
    arguments.pictures.mkdir(exist_ok=True)
    for case in arguments.cases or CASES:
        figure = Figure(layout="constrained")
        CASES[case](Harness.from_arguments(arguments), figure)
        figure.savefig(arguments.pictures / f"{case}.png", dpi=80)


if __name__ == "__main__":
    main()
