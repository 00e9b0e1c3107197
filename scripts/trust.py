"""Check uncertainty, correlations and the noise test. See ``docs/accuracy.md``."""

from itertools import product

import numpy as np
from anndata import AnnData
from harness import Harness, create_parser, print_record
from metrics import log_normalize
from scipy import stats
from yardstick import insert_null_genes

from dca.api import dca, noise_test
from dca.simulate import simulate

SIMULATIONS = {
    "deep": ("nb", {"n_genes": 200, "depth": 5000, "theta": 4}),
    "shallow": ("nb", {"n_genes": 1000, "depth": 1000, "theta": 2}),
    "dropout": ("zinb", {"n_genes": 500, "depth": 20000, "theta": 4, "dropout_midpoint": 1}),
    "heavy dropout": ("zinb", {"n_genes": 500, "depth": 5000, "theta": 4, "dropout_midpoint": 1.5}),
}
NOISE_DATASETS = (
    *("splatter_g1_d3", "splatter_g2_d5", "splatter_g6_d1", "goolam_smartseq2"),
    *("zheng_pbmc_facs", "paul15", "pbmc3k"),
)


def check_calibration(_: Harness) -> None:
    """Compare θ, π and 90% posterior intervals with the simulation's true values."""
    for name, (family, settings) in SIMULATIONS.items():
        truth = simulate(groups=3, **settings)
        truth = truth[:, np.asarray(truth.X.sum(0)).ravel() > 0].copy()
        counts, true_rate = truth.X.toarray(), truth.layers["rate"]
        for ae_type in (family, f"{family}-conddisp"):
            result = dca(truth, ae_type=ae_type, copy=True, return_info=True, uncertainty=True)
            mean = result.X.astype("f8")
            theta = np.asarray({**result.var, **result.obsm}["X_dca_dispersion"]) + 0 * mean
            dropout_posterior = result.layers.get("dca_dropout_posterior", 0 * mean)
            quantile = dropout_posterior * stats.gamma.cdf(true_rate, theta, scale=mean / theta)
            quantile += (1 - dropout_posterior) * stats.gamma.cdf(
                true_rate, theta + counts, scale=mean / (theta + mean)
            )
            metrics = {
                "coverage": np.mean(np.abs(quantile - 0.5) < 0.45),
                "theta_over_true": np.percentile(theta.mean(0), [10, 50, 90]) / settings["theta"],
            }
            if family == "zinb":
                predicted_pi, true_pi = result.obsm["X_dca_dropout"], truth.layers["dropout"]
                bin_indices = np.minimum((predicted_pi * 5).astype(int), 4).ravel()
                bin_sizes = np.bincount(bin_indices)
                metrics["predicted_pi"] = np.bincount(bin_indices, predicted_pi.ravel()) / bin_sizes
                metrics["true_pi"] = np.bincount(bin_indices, true_pi.ravel()) / bin_sizes
            print_record(case="calibration", data=name, type=ae_type, **metrics)


def check_correlations(harness: Harness) -> None:
    """Measure the correlations of null genes, and of two antagonistic regulators."""
    adata, counts = harness.load_top_genes("pbmc3k")
    null_genes = adata.var_names[insert_null_genes(counts)]
    adata = AnnData(counts, var=adata.var.copy())
    model = dca(adata, mode="latent", return_model=True)
    null_pairs = model.correlations(adata, null_genes).to_numpy()[
        np.triu_indices(len(null_genes), 1)
    ]
    print_record(case="correlations", data="noise", beyond_03=np.mean(np.abs(null_pairs) > 0.3))

    gene_pair = ["Sfpi1", "Gata1"]
    adata, counts = harness.load_top_genes("paul15", extra_genes=gene_pair)
    columns = adata.var_names.get_indexer(gene_pair)
    adata = adata.copy()
    model = dca(adata, mode="latent", return_model=True)
    print_record(
        case="correlations",
        data="Sfpi1 and Gata1",
        raw=np.corrcoef((counts / counts.sum(1, keepdims=True))[:, columns].T)[0, 1],
        raw_log=np.corrcoef(log_normalize(counts)[:, columns].T)[0, 1],
        dca=model.correlations(adata, gene_pair).iloc[0, 1],
    )


def check_noise_test(harness: Harness) -> None:
    """Run the noise test on real data, with and without labels, and on simulations."""
    for name in NOISE_DATASETS:
        adata = harness.read_dataset(name)
        labelled, unlabelled = noise_test(adata, "label"), noise_test(adata)
        print_record(
            case="noise",
            data=name,
            p=f"{labelled.p_value:.3g}",
            excess_p=f"{labelled.excess_p_value:.2g}",
            with_labels=labelled.choice,
            without=unlabelled.choice,
        )
    for midpoint, depth in product((None, 0, 2), (2000, 20_000)):
        settings = {"groups": 3, "depth": depth, "dropout_midpoint": midpoint, "truth": False}
        datasets = (
            simulate(1500, 500, theta=(2, 10)[seed % 2], seed=seed, **settings)
            for seed in range(20)
        )
        zinb_count = sum(noise_test(adata).choice == "zinb" for adata in datasets)
        print_record(case="noise", midpoint=midpoint, depth=depth, zinb_of_20=zinb_count)


CASES = {
    "calibration": check_calibration,
    "correlations": check_correlations,
    "noise": check_noise_test,
}


def main() -> None:
    arguments = create_parser(__doc__, CASES).parse_args()
    for case in arguments.cases or CASES:
        CASES[case](Harness.from_arguments(arguments))


if __name__ == "__main__":
    main()
