"""Several batch keys, continuous covariates, given size factors, and a condition to keep."""

import anndata
import numpy as np
import pandas as pd
import pytest
from helpers import SHORT_FIT, assert_unchanged, compute_log_fold, to_dense, write_table
from sklearn.neighbors import NearestNeighbors

from dca.api import DCAError, dca, load_model
from dca.simulate import simulate


def simulate_cells(cell_count=1500, **options):
    return simulate(cell_count, 200, groups=3, marker_share=0.2, depth=1000, theta=20, **options)


def resample_counts(adata, factors):
    """Draw new counts, whose rates are multiplied by ``factors``."""
    adata.X = np.random.default_rng(1).poisson(adata.layers["rate"] * factors).astype("f4")


def get_neighbors(adata):
    return NearestNeighbors(n_neighbors=15).fit(adata.obsm["X_dca"]).kneighbors()[1]


def compute_agreement(adata, key):
    """Return the fraction of latent neighbours with a cell's own value."""
    values = adata.obs[key].to_numpy()
    return np.mean(values[get_neighbors(adata)] == values[:, None])


def test_several_batch_keys_are_all_removed():
    adata, rng = simulate_cells(n_batches=2), np.random.default_rng(0)
    adata.obs["chemistry"] = is_new = rng.random(1500) < 0.5
    resample_counts(adata, np.exp(np.outer(is_new, rng.normal(0, 0.7, 200))))
    result = dca(adata, "full", batch_key=["batch", "chemistry"], remove_batch=True, copy=True)
    assert result.uns["dca"]["batch_key"] == ["batch", "chemistry"]
    assert compute_agreement(result, "group") > 0.98
    for key, mask in (("batch", adata.obs["batch"] == "batch1"), ("chemistry", is_new)):
        assert compute_agreement(result, key) < 0.6
        before, after = (np.abs(compute_log_fold(a.X, mask, ~mask)) for a in (adata, result))
        assert np.median(after) < 0.1 * np.median(before)


def test_continuous_effect_is_fitted_and_removed():
    adata, rng = simulate_cells(), np.random.default_rng(0)
    adata.obs["stress"] = stress = rng.exponential(size=1500)
    resample_counts(adata, np.exp(np.outer(stress - 1, rng.normal(0, 0.3, 200))))
    result, model = dca(adata, "full", continuous_keys=["stress"], copy=True, return_model=True)
    is_high, is_expressed = stress > 1, adata.X.mean(0) > 1
    observed, kept, removed = (
        compute_log_fold(values, is_high, ~is_high)[is_expressed]
        for values in (adata.X, result.X, model.predict(adata, remove_batch=True).X)
    )
    assert 0.9 < kept @ observed / (observed @ observed) < 1.1
    assert abs(removed @ observed / (observed @ observed)) < 0.1
    assert compute_agreement(result, "group") > 0.98
    assert np.corrcoef(stress, stress[get_neighbors(result)].mean(1))[0, 1] < 0.5


@pytest.mark.parametrize("scale", ["totals", "around 1"])
def test_size_factors_preserve_fold_changes_after_gene_filtering(scale):
    adata = simulate_cells()
    is_treated, is_induced = np.arange(1500) % 2 == 0, np.arange(200) < 20
    factors = np.where(np.outer(is_treated, is_induced), 4.0, 1.0)
    resample_counts(adata, factors)
    totals = adata.layers["mean"].sum(1)
    adata.obs["depth"] = 2 * totals if scale == "totals" else totals / totals.mean()
    adata = adata[:, :60].copy()

    def compute_null_fold(**options):
        values = dca(adata, output="normalized", copy=True, **options).X[:, 20:]
        return np.median(np.log2(values[is_treated].mean(0) / values[~is_treated].mean(0)))

    assert compute_null_fold() < -0.5
    assert abs(compute_null_fold(size_factor_key="depth")) < 0.05


def test_size_factors_around_1_are_used_as_they_are(adata):
    adata.obs["size_factors"] = values = np.linspace(0.7, 1.5, adata.n_obs)
    result, model = dca(
        adata, size_factor_key="size_factors", copy=True, return_model=True, **SHORT_FIT
    )
    np.testing.assert_array_equal(result.obs["size_factors"], values)
    normalized = model.predict(adata, output="normalized").X
    np.testing.assert_allclose(normalized * values[:, None], result.X, rtol=1e-4)


@pytest.mark.parametrize("design", ["nested", "unbalanced"])
def test_condition_is_kept_while_batches_are_removed(design):
    adata, rng = simulate_cells(3000, n_batches=6, batch_log_fold=0.3), np.random.default_rng(0)
    is_treated = adata.obs["batch"].cat.codes.to_numpy() < 3
    if design == "unbalanced":
        is_treated ^= rng.random(3000) < 0.2
    adata.obs["condition"] = np.where(is_treated, "treated", "control")
    is_target, is_induced = (adata.obs["group"] == "group1").to_numpy(), np.arange(200) < 30
    resample_counts(adata, np.where(np.outer(is_treated & is_target, is_induced), 4.0, 1.0))
    options = {"batch_key": "batch", "remove_batch": True, "copy": True}
    result = dca(adata, "full", condition_key="condition", **options)

    def compute_effect(values, rows):
        log_fold = compute_log_fold(values, rows & is_treated, rows & ~is_treated)
        return np.median(log_fold[is_induced]) - np.median(log_fold[~is_induced])

    effects = [compute_effect(result.X, rows) for rows in (is_target, ~is_target)]
    assert 0.9 < (effects[0] - effects[1]) / 2 < 1.1
    if design == "unbalanced":
        # The contrast within batches identifies the effect, which is 0 in the other types.
        log_fold = compute_log_fold(result.X, ~is_target & is_treated, ~is_target & ~is_treated)
        assert np.median(np.abs(log_fold)) < 0.1
    else:
        observed, kept, removed = (
            compute_log_fold(values, is_treated & ~is_target, ~is_treated & ~is_target)
            for values in (adata.X, result.X, dca(adata, **options).X)
        )
        assert 0.9 < kept @ observed / (observed @ observed) < 1.1
        assert removed @ observed / (observed @ observed) < 0.5
    first, second = (is_treated & (adata.obs["batch"] == b) for b in ("batch1", "batch2"))
    before, after = (np.abs(compute_log_fold(a.X, first, second)) for a in (adata, result))
    assert np.median(after) < 0.25 * np.median(before)
    assert compute_agreement(result, "batch") < 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_key": "score"}, "floating-point numbers. Pass a quantity as continuous_keys"),
        ({"batch_key": ["group", "missing"]}, "no column 'missing'"),
        ({"batch_key": 3}, "name of one obs column"),
        ({"continuous_keys": "group"}, "must hold finite numbers"),
        ({"continuous_keys": "constant"}, "the same in all cells"),
        ({"size_factor_key": "score"}, "must be positive"),
        ({"size_factor_key": "constant", "normalize_per_cell": False}, "replaces normtype"),
        ({"batch_key": "group", "condition_key": "group"}, "cannot separate 'group'"),
        ({"batch_key": ["lane", "site"], "condition_key": "group"}, "cannot separate 'site'"),
    ],
)
def test_invalid_covariate_is_refused(options, message, adata):
    adata.obs["score"], adata.obs["constant"] = np.linspace(-1, 1, adata.n_obs), 2.0
    adata.obs["site"], adata.obs["lane"] = adata.obs["group"] == "group1", np.arange(300) % 2
    before = adata.copy()
    with pytest.raises(DCAError, match=message):
        dca(adata, **options)
    assert_unchanged(adata, before)


def test_command_equals_the_api_and_stores_the_covariates(
    adata, tmp_path, run_cli, run_cli_expecting_error
):
    indices = np.arange(adata.n_obs)
    adata.obs = pd.DataFrame(
        {
            "lane": indices % 2,
            "donor": indices % 3,
            "condition": indices % 5 > 2,
            "score": np.sin(indices).round(3),
            "total": 2 * to_dense(adata.X).sum(1),
        },
        adata.obs_names,
    )
    adata.obs.to_csv(tmp_path / "cells.csv")
    source = [write_table(adata, tmp_path / "counts.csv"), "--metadata", tmp_path / "cells.csv"]
    assert "--continuous-key" in run_cli_expecting_error(*source, "--batch-key", "score")
    flags = "--batch-key lane --batch-key donor --continuous-key score --size-factor-key total"
    directory = run_cli(
        *source,
        *flags.split(),
        "--condition-key",
        "condition",
        "--remove-batch",
        "--format",
        "h5ad",
        "--report",
    )
    expected = dca(
        adata,
        "full",
        batch_key=["lane", "donor"],
        continuous_keys="score",
        size_factor_key="total",
        condition_key="condition",
        remove_batch=True,
        copy=True,
        **SHORT_FIT,
    )
    model = load_model(directory / "model.dca")
    for actual in (
        anndata.read_h5ad(directory / "denoised.h5ad"),
        model.predict(adata, remove_batch=True),
    ):
        np.testing.assert_allclose(actual.X, expected.X, rtol=1e-4)
        np.testing.assert_allclose(actual.obsm["X_dca"], expected.obsm["X_dca"], atol=1e-4)
    del adata.obs["condition"]
    assert model.predict(adata).shape == adata.shape
    with pytest.raises(DCAError, match="no column 'condition'"):
        model.predict(adata, remove_batch=True)


def test_type_of_one_batch_is_not_merged_with_another():
    adata = simulate(2400, 200, groups=4, marker_share=0.1, depth=1000, n_batches=2)
    group, batch = adata.obs["group"].cat.codes, adata.obs["batch"].cat.codes
    adata = adata[(group > 1) | (group == batch)].copy()
    dca(adata, "latent", batch_key="batch")
    assert compute_agreement(adata, "group") > 0.95
    assert compute_agreement(adata[adata.obs["group"].cat.codes > 1], "batch") < 0.6
