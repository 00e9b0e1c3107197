"""The return values and the AnnData fields of ``dca.api.dca``, its imports and the docstrings."""

import inspect
import re

import anndata
import numpy as np
import pytest
from helpers import SHORT_FIT, assert_unchanged, run_python, to_dense

from dca import api, pl
from dca.api import DCAError, Model, dca
from dca.io import read_counts
from dca.simulate import simulate

ORIGINAL_DEFAULTS = {
    **{"mode": "denoise", "ae_type": "nb-conddisp", "normalize_per_cell": True, "scale": True},
    **{"log1p": True, "hidden_size": (64, 32, 64), "hidden_dropout": 0.0, "batchnorm": True},
    **{"activation": "relu", "init": "glorot_uniform", "network_kwds": None, "epochs": 300},
    **{"reduce_lr": 10, "early_stop": 15, "batch_size": 32, "optimizer": "RMSprop"},
    **{"learning_rate": None, "random_state": 0, "threads": None, "verbose": False},
    **{"training_kwds": None, "return_model": False, "return_info": False, "copy": False},
    "check_counts": True,
}
PUBLIC_FUNCTIONS = [
    *filter(inspect.isfunction, (getattr(api, name) for name in api.__all__)),
    *(method for name, method in inspect.getmembers(Model, inspect.isfunction) if name[0] != "_"),
    *(getattr(pl, name) for name in pl.__all__),
    read_counts,
    simulate,
]


def test_positional_parameters_match_the_original():
    _, *parameters = inspect.signature(dca).parameters.values()
    actual = [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert actual == list(ORIGINAL_DEFAULTS.items())


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda function: function.__qualname__)
def test_docstring_lists_every_parameter(function):
    section = inspect.getdoc(function).partition("Parameters\n----------\n")[2]
    section = re.split(r"^\w+\n-+$", section, flags=re.MULTILINE)[0]
    # The descriptions are indented, and the names are not.
    name_lines = [line.partition(":")[0] for line in section.splitlines() if line[:1].strip()]
    documented = set(re.findall(r"\w+", " ".join(name_lines)))
    assert documented == set(inspect.signature(function).parameters) - {"self"}


def test_return_values(adata):
    before = adata.copy()
    assert isinstance(dca(adata, copy=True, **SHORT_FIT), anndata.AnnData)
    copied, model = dca(adata, copy=True, return_model=True, **SHORT_FIT)
    assert isinstance(model, Model)
    assert_unchanged(adata, before)
    assert isinstance(dca(before, return_model=True, **SHORT_FIT), Model)
    assert dca(adata, **SHORT_FIT) is None
    np.testing.assert_array_equal(adata.X, copied.X)


def test_denoise_keeps_counts_and_totals(adata, capfd):
    counts = to_dense(adata.X)
    dca(adata, **SHORT_FIT)
    np.testing.assert_array_equal(to_dense(adata.raw.X), counts)
    totals = counts.sum(1)
    np.testing.assert_allclose(adata.obs["size_factors"], totals / np.median(totals), rtol=1e-6)
    np.testing.assert_allclose(adata.X.sum(1), totals, rtol=1e-5)
    assert not adata.obsm
    assert capfd.readouterr() == ("", "")


def test_verbose_prints_the_losses(adata, capsys):
    dca(adata, verbose=True, **SHORT_FIT)
    assert "Epoch 4: loss" in capsys.readouterr().err


def test_latent_mode_does_not_modify_x(adata, default_fit):
    counts = to_dense(adata.X)
    dca(adata, "latent", **SHORT_FIT)
    np.testing.assert_array_equal(to_dense(adata.X), counts)
    np.testing.assert_allclose(adata.obsm["X_dca"], default_fit[0].obsm["X_dca"], atol=1e-5)
    adata.X.data *= 0
    np.testing.assert_array_equal(to_dense(adata.raw.X), counts)


def test_history_has_a_value_for_each_epoch(default_fit):
    history = default_fit[0].uns["dca_loss_history"]
    assert {name: len(values) for name, values in history.items()} == dict.fromkeys(history, 4)
    assert set(history) == {"loss", "val_loss", "lr"}


def test_layer_and_key_added(adata, default_fit):
    adata.layers["counts"] = adata.X.copy()
    adata.X = np.log1p(to_dense(adata.X))
    before = adata.X.copy()
    with pytest.raises(DCAError, match="log-normalised.* counts in the layer"):
        dca(adata)
    dca(adata, layer="counts", key_added="denoised", **SHORT_FIT)
    np.testing.assert_array_equal(adata.layers["denoised"], default_fit[0].X)
    np.testing.assert_array_equal(adata.X, before)
    assert adata.raw is None


def test_view_does_not_modify_its_parent(adata):
    before, view = adata.copy(), adata[:200]
    dca(view, **SHORT_FIT)
    assert_unchanged(adata, before)
    np.testing.assert_array_equal(view.X, dca(before[:200].copy(), copy=True, **SHORT_FIT).X)


def test_denoised_values_are_not_denoised_again(default_fit):
    with pytest.raises(DCAError, match="denoised by DCA already"):
        dca(default_fit[0].copy())


def test_counts_kept_by_an_earlier_call_are_not_overwritten(adata):
    adata.raw = adata
    adata.layers["dca_counts"] = adata.layers["true"]
    with pytest.raises(DCAError, match="would be overwritten"):
        dca(adata)


def test_result_can_be_saved(default_fit, tmp_path):
    default_fit[0].copy().write_h5ad(tmp_path / "result.h5ad")
    record = anndata.read_h5ad(tmp_path / "result.h5ad").uns["dca"]
    assert record["results"]["mean"] == "X"


@pytest.mark.parametrize("shape", [(3, 2), (5, 60), (40, 3)])
def test_minimal_shapes(shape):
    counts = np.random.default_rng(0).poisson(5, shape) + 1
    result = dca(anndata.AnnData(counts), "full", copy=True)
    np.testing.assert_allclose(result.X.sum(1), counts.sum(1), rtol=1e-4)


def test_second_call_compiles_nothing(adata, monkeypatch):
    dca(adata, copy=True, **SHORT_FIT)
    trace_calls = []
    monkeypatch.setattr("dca.training.objective.Autoencoder", lambda *_: trace_calls.append(1))
    dca(adata[::-1], copy=True, random_state=3, learning_rate=0.001, **SHORT_FIT)
    assert not trace_calls


def test_import_loads_no_array_library():
    code = "import sys, dca, dca.__main__; print({'keras', 'numpy'} & set(sys.modules))"
    assert run_python(code).strip() == "set()"


def test_applying_a_model_imports_no_training_framework(adata, default_fit, tmp_path):
    default_fit[1].save(tmp_path / "model.dca")
    adata.write_h5ad(tmp_path / "in.h5ad")
    code = """import os, sys
def assert_no_framework(step):
    assert not {"keras", "tensorflow", "jax"} & set(sys.modules), step
os.chdir(sys.argv[1])
import dca.api
assert_no_framework("import")
model, adata = dca.api.load_model("model.dca"), dca.io.read_counts("in.h5ad")
assert_no_framework("load_model")
model.predict(adata, return_info=True, uncertainty=True)
assert_no_framework("predict")
model.correlations(adata)
assert_no_framework("correlations")
dca.api.report(model, adata, "report.html")
assert_no_framework("report")
from dca.__main__ import main
assert main(["in.h5ad", "results", "--model", "model.dca"]) == 0
assert_no_framework("--model")"""
    run_python(code, tmp_path)


def test_none_selects_the_default_of_an_option(adata):
    model = dca(adata, epochs=2, batchnorm=None, batch_size=None, return_model=True)
    assert (model.options.batchnorm, model.options.batch_size) == (True, 32)
