"""The test for NB or ZINB, and its error rates on simulations."""

import json

import pytest
from helpers import SHORT_FIT

from dca.api import DCAError, dca, noise_test
from dca.simulate import simulate


@pytest.mark.parametrize("theta", [2, 10])
@pytest.mark.parametrize(("midpoint", "expected"), [(None, "nb"), (0, "zinb"), (3, "zinb")])
def test_no_errors_over_seeds_without_labels(midpoint, expected, theta):
    settings = {"groups": 3, "depth": 10_000, "theta": theta, "dropout_midpoint": midpoint}
    choices = [noise_test(simulate(1500, 300, **settings, seed=seed)).choice for seed in range(4)]
    assert choices == [expected] * 4


def test_heavy_dropout_is_fitted_and_fails_the_likelihood_ratio_test():
    adata = simulate(1000, 1000, groups=(3, 1), depth=100_000, dropout_midpoint=3)
    result = noise_test(adata, "group")
    assert (result.group, result.cell_count) == ("group1", (adata.obs["group"] == "group1").sum())
    assert result.statistic == pytest.approx(2 * (result.nb.loss - result.zinb.loss))
    assert result.p_value < 0.01
    assert result.zinb.slope == pytest.approx(-0.8, abs=0.3)
    nb_error, zinb_error = (
        abs(fit.predict_zero_fraction(result.mean) - result.zero_fraction).mean()
        for fit in (result.nb, result.zinb)
    )
    assert zinb_error < 0.4 * nb_error
    # Sampling alone gives 0.011. The rest is bias: the curve takes the mean after dropout as μ.
    assert zinb_error < 0.03


def test_nb_fit_estimates_theta():
    result = noise_test(simulate(1000, 1000, groups=2, depth=2000, theta=1), "group", "group2")
    assert result.nb.theta == pytest.approx(0.9, rel=0.15)
    assert result.p_value > 0.7


def test_unknown_group(adata):
    with pytest.raises(DCAError, match="'T cells' has 0. The groups are"):
        noise_test(adata, "group", "T cells")


def test_auto_records_the_selected_type_and_the_reason(adata, table_path, run_cli, capsys):
    result = noise_test(adata)
    dca(adata, ae_type="auto", **SHORT_FIT)
    assert adata.uns["dca"]["ae_type"] == f"{result.choice}-conddisp"
    assert adata.uns["dca"]["type_reason"] == result.reason
    record = json.loads((run_cli(table_path, "--type", "auto") / "run.json").read_text("utf-8"))
    assert record["options"]["ae_type"] == adata.uns["dca"]["ae_type"]
    assert result.reason in capsys.readouterr().err
