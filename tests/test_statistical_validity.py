"""False signal, marker recovery, calibration and batch correction, on simulations."""

import json

import anndata
import numpy as np
import pytest
from helpers import SHORT_FIT, compute_log_error, log_normalize, read_table, to_dense
from scipy import stats
from scipy.spatial import KDTree

from dca.api import dca
from dca.postprocessing.posterior import Posterior
from dca.simulate import simulate

SHAPE = (1500, 300)


def test_noise_genes_become_neither_markers_nor_correlated():
    adata = simulate(*SHAPE, groups=4, marker_share=0.2, depth=1500)
    counts = to_dense(adata.X)
    # With the total of all genes, the noise genes' fractions would differ between the groups.
    depth = counts[:, 80:].sum(1, keepdims=True)
    counts[:, :80] = np.random.default_rng(0).poisson(depth * counts[:, :80].sum(0) / depth.sum())
    adata.X = counts
    result, model = dca(adata, copy=True, return_model=True)

    values = log_normalize(result.X)[:, :80]
    group_masks = [
        (adata.obs["group"] == group).to_numpy() for group in adata.obs["group"].unique()
    ]
    log_folds = np.array([values[mask].mean(0) - values[~mask].mean(0) for mask in group_masks])
    assert np.mean(np.abs(log_folds).max(0) > 0.17) <= 0.002
    pairs = np.triu_indices(80, 1)
    assert np.mean(np.abs(np.corrcoef(values.T)[pairs]) > 0.3) <= 0.03
    assert np.mean(np.abs(model.correlations(adata).to_numpy()[pairs]) > 0.3) <= 0.02
    evidence = result.var["dca_evidence"]
    is_strong_marker = adata.var["marker"] & (counts.mean(0) > 1) & (np.arange(300) >= 80)
    assert evidence[:80].median() == 0
    assert evidence[is_strong_marker].quantile(0.05) > 0.9
    # The weakest marker has a mean count of 1.1 and a log fold change of 0.36: 0.8 to 0.9 by seed.
    assert evidence[is_strong_marker].min() > 0.75
    assert evidence[is_strong_marker & (counts.mean(0) > 2)].min() > 0.9


def test_weak_noise_genes_among_markers_stay_flat():
    """With few genes, the cells that have one molecule of such a gene form a latent cluster."""
    adata = simulate(2000, 200, groups=6, marker_share=0.7, depth=5000, truth=False)
    counts = to_dense(adata.X)
    depth = counts[:, 40:].sum(1, keepdims=True)
    counts[:, :40] = np.random.default_rng(0).poisson(0.02 * depth / depth.mean(), (2000, 40))
    result, model = dca(anndata.AnnData(counts), copy=True, return_model=True)
    is_flat = model.stages[0].score[:40] == 0
    assert is_flat.sum() > 20
    assert (result.var["dca_evidence"].to_numpy()[:40][is_flat] > 0).sum() <= 1


def test_one_population_gives_no_structure():
    adata = simulate(*SHAPE, groups=1, depth=1500)
    dca(adata)
    assert np.mean(adata.var["dca_evidence"] > 0.5) < 0.02


@pytest.mark.parametrize(("marker_count", "min_recovery"), [(4, 0.65), (20, 0.7)])
def test_rare_type_keeps_its_markers(marker_count, min_recovery):
    """This is the worst case: without other structure to learn, training stops early."""
    adata = simulate(*SHAPE, groups=1, depth=1500)
    counts, rng = to_dense(adata.X), np.random.default_rng(0)
    counts[:, :marker_count] = rng.poisson(0.02, (1500, marker_count))
    counts[-12:, :marker_count] = rng.poisson(8, (12, marker_count))
    adata.X, recoveries = counts, []
    for seed in range(4):
        result = dca(adata, random_state=seed, copy=True)
        recoveries.append(
            np.median(result.X[-12:, :marker_count].sum(0) / counts[-12:, :marker_count].sum(0))
        )
        assert result.var["dca_evidence"][:marker_count].min() > 0.99
    assert min_recovery < np.mean(recoveries) < 1.25


@pytest.mark.parametrize("genes", [None, 200])
def test_small_dataset_does_not_overfit(genes):
    adata = simulate(100, 300, groups=3, depth=100_000, theta=3)
    result = dca(adata, genes=genes, copy=True)
    truth = result.layers["mean"]
    assert compute_log_error(result.X, truth) < 0.25 * compute_log_error(result.raw.X, truth)


def test_time_course_is_recovered_under_heavy_dropout():
    rng, time = np.random.default_rng(0), np.linspace(-1, 1, 80)[:, None]
    slopes = rng.normal(0, 1, 300)
    clean = np.exp(rng.normal(6, 1, 300) + slopes * time)
    noisy = np.maximum(clean - rng.exponential(5 * np.median(clean, 0), clean.shape), 0).round()
    adata = anndata.AnnData(noisy)
    dca(adata, ae_type="zinb-conddisp")
    signed_correlation = stats.pearsonr(log_normalize(adata.X), time).statistic * np.sign(slopes)
    assert np.median(signed_correlation[np.abs(slopes) > 1]) > 0.85


@pytest.mark.parametrize(("ae_type", "midpoint"), [("nb", None), ("zinb", 1)])
def test_calibration(ae_type, midpoint):
    adata = simulate(*SHAPE, groups=3, depth=15_000, theta=4, dropout_midpoint=midpoint)
    adata = adata[:, to_dense(adata.X).any(0)].copy()
    counts, rate = to_dense(adata.X), adata.layers["rate"]
    dca(adata, ae_type=ae_type, return_info=True, uncertainty=True)
    mean, theta = adata.X.astype("f8"), adata.var["X_dca_dispersion"].to_numpy()
    assert np.median(theta) == pytest.approx(4, rel=0.15)

    dropout_posterior = adata.layers.get("dca_dropout_posterior", 0)
    cumulative_probability = dropout_posterior * stats.gamma.cdf(rate, theta, scale=mean / theta)
    cumulative_probability += (1 - dropout_posterior) * stats.gamma.cdf(
        rate, theta + counts, scale=mean / (theta + mean)
    )
    assert 0.87 <= np.mean(np.abs(cumulative_probability - 0.5) < 0.45) <= 0.93
    if midpoint:
        predicted, true = adata.obsm["X_dca_dropout"], adata.layers["dropout"]
        for low in (0.0, 0.2, 0.4, 0.6):
            is_in_bin = (predicted >= low) & (predicted < low + 0.2)
            assert predicted[is_in_bin].mean() == pytest.approx(true[is_in_bin].mean(), abs=0.05)
        assert not dropout_posterior[counts > 0].any()
        assert dropout_posterior[(counts == 0) & (adata.layers["true"] > 5)].mean() > 0.9


def test_posterior_formulae_match_sampling():
    """Rejection sampling: draw from the prior, and accept the rates that produce the count."""
    rng, (mean, theta, dropout) = np.random.default_rng(0), (3.0, 2.0, 0.3)
    rate = rng.gamma(theta, mean / theta, 2_000_000)
    counts = rng.poisson(rate) * (rng.random(len(rate)) > dropout)
    for count in (0, 4):
        arrays = (np.full((1, 200_000), value, "f4") for value in (count, mean, theta, dropout))
        posterior, accepted_rates = Posterior(*arrays), rate[counts == count]
        assert posterior.compute_mean()[0, 0] == pytest.approx(accepted_rates.mean(), rel=0.01)
        assert posterior.compute_variance()[0, 0] == pytest.approx(accepted_rates.var(), rel=0.02)
        assert stats.ks_2samp(posterior.draw_sample(rng)[0], accepted_rates).statistic < 0.01


def test_outputs(adata, default_fit, table_path, run_cli):
    result, model = default_fit
    mean, theta, counts = result.X, result.obsm["X_dca_dispersion"], to_dense(adata.X)
    normalized, posterior, sample = (
        dca(adata, output=output, copy=True, uncertainty=True, **SHORT_FIT)
        for output in ("normalized", "posterior", "sample")
    )
    np.testing.assert_allclose(normalized.X * result.obs[["size_factors"]].to_numpy(), mean, 1e-5)
    np.testing.assert_allclose(posterior.X, mean * (theta + counts) / (theta + mean), 1e-5)
    standardised = (sample.X - posterior.X) / posterior.layers["dca_posterior_sd"]
    assert standardised.std() == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(model.predict(adata, output="sample").X, sample.X)

    output_directory = run_cli(table_path, "--output", "sample", "--uncertainty")
    np.testing.assert_allclose(read_table(output_directory / "sample.tsv").T, sample.X, 1e-6, 1e-6)
    deviation = posterior.layers["dca_posterior_sd"]
    np.testing.assert_allclose(
        read_table(output_directory / "posterior_sd.tsv").T, deviation, 1e-6, 1e-6
    )
    np.testing.assert_allclose(
        read_table(output_directory / "genes.tsv")["evidence"],
        result.var["dca_evidence"],
        atol=1e-6,
    )


def test_correlations_are_more_accurate_than_raw_or_denoised_ones(tmp_path, run_cli):
    adata = simulate(*SHAPE, groups=4, marker_share=0.2, depth=600, theta=3)
    adata = adata[:, to_dense(adata.X).sum(0) > 50].copy()
    result, model = dca(adata, copy=True, return_model=True, epochs=30)

    def compute_error(correlations):
        return np.abs(correlations - np.corrcoef(compute_fractions(adata.layers["rate"]).T)).mean()

    def compute_fractions(values):
        return to_dense(values) / to_dense(values).sum(1, keepdims=True)

    actual = model.correlations(adata)
    assert compute_error(actual.to_numpy()) < min(
        compute_error(np.corrcoef(compute_fractions(m).T)) for m in (adata.X, result.X)
    )

    genes = list(adata.var_names[[5, 1, 9]])
    (tmp_path / "genes.txt").write_text("\n".join(genes))
    adata.write_h5ad(tmp_path / "in.h5ad")
    output_directory = run_cli(
        tmp_path / "in.h5ad", "-e", 30, "--correlations", tmp_path / "genes.txt"
    )
    np.testing.assert_allclose(
        read_table(output_directory / "correlations.tsv"), actual.loc[genes, genes], atol=1e-5
    )


def test_batches_mix_and_cell_types_stay_separated():
    adata = simulate(*SHAPE, groups=3, n_batches=2, depth=1500)
    # One type is in one batch only.
    adata = adata[(adata.obs["group"] != "group1") | (adata.obs["batch"] == "batch1")].copy()
    group, batch = (adata.obs[key].cat.codes.to_numpy() for key in ("group", "batch"))

    def compute_mixing_and_purity(result):
        indices = KDTree(result.obsm["X_dca"]).query(result.obsm["X_dca"], 11)[1][:, 1:]
        mixing = (batch[indices] != batch[:, None])[group > 0].mean()
        return mixing, (group[indices] == group[:, None]).mean()

    def compute_batch_difference(result):
        values = log_normalize(result.X)
        return np.abs(
            np.subtract(*(values[(group == 1) & (batch == b)].mean(0) for b in (0, 1)))
        ).mean()

    with_batch_effect, model = dca(adata, "full", batch_key="batch", copy=True, return_model=True)
    without_batch_effect = model.predict(adata, remove_batch=True)
    assert compute_mixing_and_purity(dca(adata, "latent", copy=True))[0] < 0.1
    mixing, purity = compute_mixing_and_purity(with_batch_effect)
    assert mixing > 0.35
    assert purity > 0.98
    assert compute_log_error(with_batch_effect.X, adata.layers["mean"]) < 0.2
    assert compute_batch_difference(without_batch_effect) < 0.2 * compute_batch_difference(
        with_batch_effect
    )
    flags = [
        r.uns["dca"]["batch_removed_from_expression"]
        for r in (with_batch_effect, without_batch_effect)
    ]
    assert flags == [False, True]


@pytest.mark.parametrize("separator", [",", "\t", ";"])
def test_batches_from_a_metadata_file(
    separator, adata, table_path, run_cli, run_cli_expecting_error, tmp_path
):
    path = tmp_path / "cells.csv"
    adata.obs[::-1].to_csv(path, sep=separator)
    flags = ["--metadata", path, "--batch-key", "group", "--remove-batch"]
    output_directory = run_cli(table_path, *flags)
    expected = dca(adata, batch_key="group", remove_batch=True, copy=True, **SHORT_FIT)
    np.testing.assert_allclose(read_table(output_directory / "mean.tsv").T, expected.X, 1e-6, 1e-6)
    files = json.loads((output_directory / "run.json").read_text("utf-8"))["files"]
    assert "batch effect removed" in files["mean.tsv"]
    applied = anndata.AnnData(read_table(output_directory / "mean.tsv").T)
    run_cli(
        table_path, "--model", output_directory / "model.dca", "--metadata", path, "--remove-batch"
    )
    np.testing.assert_array_equal(read_table(output_directory / "mean.tsv").T, applied.X)

    adata.obs[1:].to_csv(path, sep=separator)
    assert "lacks the cells 'cell1'" in run_cli_expecting_error(table_path, *flags)
