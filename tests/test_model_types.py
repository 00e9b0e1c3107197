"""Every model type trains, and has the outputs that its entry in ``TYPES`` specifies."""

import numpy as np
import pytest
from helpers import compute_log_error, read_table

from dca.api import dca, load_model
from dca.options import TYPES


@pytest.mark.parametrize("ae_type", TYPES)
def test_model_type(ae_type, adata, table_path, run_cli):
    truth, counts, model_type = adata.layers["mean"], adata.X.copy(), TYPES[ae_type]
    output_directory = run_cli(table_path, "--type", ae_type, "-e", 12)
    dca(adata, "full", ae_type, epochs=12, return_info=True)

    assert adata.X.dtype == np.float32
    assert adata.X.min() > 0
    assert compute_log_error(adata.X, truth) < 0.6 * compute_log_error(counts, truth)
    losses = adata.uns["dca_loss_history"]["loss"]
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(
        read_table(output_directory / "mean.tsv").T, adata.X, rtol=1e-6, atol=1e-6
    )

    assert ("X_dca_dispersion" in adata.var) == (model_type.dispersion == "gene")
    for name, granularity in (
        ("dispersion", model_type.dispersion),
        ("dropout", model_type.dropout),
    ):
        assert (output_directory / f"{name}.tsv").exists() == bool(granularity)
        assert (f"X_dca_{name}" in adata.obsm) == (granularity not in (None, "gene"))
        if not granularity:
            continue
        written = read_table(output_directory / f"{name}.tsv", header=False).to_numpy().T
        if granularity == "gene":
            values = adata.var["X_dca_dispersion"].to_numpy()[None]
        else:
            values = adata.obsm[f"X_dca_{name}"]
            assert values.shape == (300, 1 if granularity == "cell" else 60)
            assert written.shape == (300, 60)
        assert values.min() > 0
        assert name == "dispersion" or values.max() < 1
        np.testing.assert_allclose(written, np.broadcast_to(values, written.shape), 1e-5, 1e-6)
    assert load_model(output_directory / "model.dca").options.ae_type == ae_type


def test_sharedpi_has_one_slope_and_one_offset(adata):
    options = {"ae_type": "zinb-elempi", "epochs": 3, "return_model": True}
    model = dca(adata, network_kwds={"sharedpi": True}, **options)
    assert model.weights["dropout.slope"].shape == model.weights["dropout.bias"].shape == (1,)
    assert model.weights["dropout.slope"][0] < 0
