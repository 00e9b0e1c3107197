"""Cell types and condition effects survive denoising, and contaminating cells change nothing."""

import anndata
import numpy as np
import pytest
from helpers import SHORT_FIT, compute_log_error, to_dense, write_table
from scipy import sparse

from dca import options
from dca.api import dca
from dca.data.dataset import Dataset, create_annotation_frame, create_store
from dca.data.outliers import find_inlier_rows
from dca.data.thinning import OverdispersedThinning, estimate_noise_theta
from dca.simulate import simulate


def compute_proportions(values):
    return to_dense(values).sum(0) / values.sum()


def test_no_rare_type_of_an_atlas_is_lost():
    adata = simulate(4000, 300, groups=10, depth=600, truth=False)
    counts, rng = to_dense(adata.X), np.random.default_rng(0)
    # Twenty subtypes of 15 cells, each with three markers that are otherwise rare.
    counts[:, :60] = rng.poisson(0.01, (4000, 60))
    subtypes = [
        np.flatnonzero(adata.obs["group"] == f"group{i // 2 + 1}")[15 * (i % 2) :][:15]
        for i in range(20)
    ]
    for index, rows in enumerate(subtypes):
        counts[rows, 3 * index : 3 * index + 3] = rng.poisson(3, (15, 3))

    def compute_retention(**training_kwds):
        denoised = dca(anndata.AnnData(counts), copy=True, training_kwds=training_kwds).X
        ratios = [denoised[rows].sum(0) / counts[rows].sum(0).clip(1) for rows in subtypes]
        return np.array([np.median(r[3 * i : 3 * i + 3]) for i, r in enumerate(ratios)])

    retention = compute_retention()
    assert retention.min() > 0.5
    assert 0.8 < retention.mean() < 1.15
    assert retention.mean() > compute_retention(correct_residuals=False).mean()


def test_effect_in_one_type_of_some_donors_stays_in_that_type():
    adata = simulate(
        2400, 300, groups=4, marker_share=0.2, depth=1000, n_batches=6, batch_log_fold=0.1
    )
    counts = to_dense(adata.X)
    is_treated = adata.obs["batch"].cat.codes.to_numpy() % 2 == 0
    is_target = (adata.obs["group"] == "group1").to_numpy()
    genes = np.flatnonzero((counts.mean(0) > 1) & (counts.mean(0) < 4))[:15]
    entries = np.ix_(is_treated & is_target, genes)
    counts[entries] = np.random.default_rng(0).binomial(counts[entries].astype(int), 0.25)
    adata.X = counts
    result = dca(adata, batch_key="batch", copy=True)

    def compute_log_fold(values, rows):
        treated, control = (
            compute_proportions(values[rows & m]) for m in (is_treated, ~is_treated)
        )
        return np.log2(treated[genes] / control[genes])

    retained = compute_log_fold(result.X, is_target) / compute_log_fold(counts, is_target)
    leakage = compute_log_fold(result.X, ~is_target) - compute_log_fold(counts, ~is_target)
    assert 0.9 < np.median(retained) < 1.1
    assert abs(np.median(leakage)) < 0.06


def test_condition_effect_is_retained_without_a_batch_key():
    adata = simulate(3000, 400, groups=4, marker_share=0.2, depth=600, truth=False)
    counts, rng = to_dense(adata.X), np.random.default_rng(0)
    is_target = (adata.obs["group"] == "group1").to_numpy()
    is_treated = np.arange(3000) % 2 == 0
    genes = np.flatnonzero((counts[is_target].mean(0) > 0.8) & (counts.mean(0) < 3))[:30]
    entries = np.ix_(is_treated & is_target, genes)
    counts[entries] = rng.binomial(counts[entries].astype(int), 0.25)
    output, observed = (
        np.log(compute_proportions(values[is_target & is_treated])[genes])
        - np.log(compute_proportions(values[is_target & ~is_treated])[genes])
        for values in (dca(anndata.AnnData(counts), copy=True).X, counts)
    )
    assert 0.85 < np.median(output / observed) < 1.1


@pytest.mark.parametrize("contamination", ["empty droplets", "extreme counts"])
def test_contaminating_cells_do_not_change_the_fit(contamination, adata, default_fit):
    counts, rng = to_dense(adata.X), np.random.default_rng(0)
    if contamination == "empty droplets":
        added = rng.multinomial(
            rng.integers(1, 6, 20_000), compute_proportions(counts.astype("f8"))
        )
    else:
        added = counts[:3] + 1e6 * np.eye(3, 60)
    result, model = dca(
        anndata.AnnData(np.vstack([counts, added]).astype("f4")),
        copy=True,
        return_model=True,
        **SHORT_FIT,
    )
    assert model.summary["excluded_cells"] == len(added)
    np.testing.assert_allclose(result.X[:300], default_fit[0].X, rtol=1e-3)
    np.testing.assert_allclose(result.X[300:].sum(1), added.sum(1), rtol=1e-4)


def test_small_cells_and_secretory_cells_are_not_outliers():
    rng = np.random.default_rng(0)
    counts = rng.poisson(20, (500, 400))
    counts[:20] = rng.poisson(0.4, (20, 400))
    counts[20:28, 0] = 200_000
    counts[28] *= 30
    names = [create_annotation_frame(range(size)) for size in counts.shape]
    assert len(find_inlier_rows(Dataset(create_store(counts, None), *names))) == 500


@pytest.mark.parametrize("flags", [[], ["--genes", 10], ["--genes", 10, "--recipe", "paper"]])
def test_barcodes_with_one_count(flags, adata, tmp_path, run_cli):
    added = np.eye(60)[np.random.default_rng(0).integers(60, size=400)]
    path = write_table(anndata.AnnData(np.vstack([to_dense(adata.X), added])), tmp_path / "in.csv")
    result = anndata.read_h5ad(run_cli(path, "--format", "h5ad", *flags) / "denoised.h5ad")
    assert np.isfinite(result.X).all()


@pytest.mark.parametrize("ae_type", ["nb-conddisp", "zinb"])
def test_identical_cells(ae_type, adata):
    counts = np.tile(to_dense(adata.X)[0] + 1, (300, 1))
    result = dca(anndata.AnnData(counts), "full", ae_type, copy=True)
    np.testing.assert_allclose(result.X, counts, rtol=0.1)


@pytest.mark.parametrize(
    ("shape", "settings", "max_error"),
    [
        ((1000, 400), {"groups": 4}, 0.061),
        ((600, 300), {"groups": 3, "depth": 1e5, "theta": 3}, 0.075),
    ],
)
def test_mean_does_not_follow_the_noise_of_large_counts(shape, settings, max_error):
    adata = simulate(*shape, **settings)
    assert compute_log_error(dca(adata, copy=True).X, adata.layers["mean"]) < max_error


def test_large_data_is_trained_by_thinning(monkeypatch):
    adata = simulate(6000, 300, groups=5, marker_share=0.2, depth=600)
    averaged, averaged_model = dca(adata, copy=True, return_model=True)
    monkeypatch.setattr(options, "THINNING_CELL_COUNT", 5000)
    thinned, thinned_model = dca(adata, copy=True, return_model=True)
    assert (averaged_model.options.thinning, len(averaged_model.networks)) == ("off", 3)
    assert (thinned_model.options.thinning, len(thinned_model.networks)) == ("on", 1)
    truth = adata.layers["mean"]
    assert compute_log_error(thinned.X, truth) < compute_log_error(averaged.X, truth)


@pytest.mark.parametrize("theta", [3, 20])
def test_overdispersed_thinning_gives_independent_parts(theta):
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(theta, theta / (theta + 30), (2000, 100)).astype("f4")
    assert estimate_noise_theta(sparse.csr_matrix(counts), np.ones(2000)) == pytest.approx(
        theta, rel=0.1
    )
    drawn = OverdispersedThinning(0.3, theta).draw_counts(counts.ravel(), rng)
    assert drawn.sum() / counts.sum() == pytest.approx(0.3, abs=0.003)
    assert abs(np.corrcoef(drawn, counts.ravel() - drawn)[0, 1]) < 0.02
