"""A regression test for each reported defect of the original DCA."""

import gc
import json
import os
import random
import sys
import zipfile

import anndata
import numpy as np
import pytest
from helpers import (
    SHORT_FIT,
    assert_unchanged,
    compute_log_error,
    read_table,
    run_python,
    to_dense,
    write_table,
)
from scipy import sparse

from dca.api import DCAError, dca, load_model
from dca.backend import keras
from dca.simulate import simulate


def test_every_output_comes_from_the_input(adata, table_path, run_cli):
    output_directory = run_cli(table_path)
    prediction = load_model(output_directory / "model.dca").predict(adata, return_info=True)
    tolerance = {"rtol": 1e-6, "atol": 1e-6}
    np.testing.assert_allclose(
        read_table(output_directory / "latent.tsv", False), prediction.obsm["X_dca"], **tolerance
    )
    dispersion = read_table(output_directory / "dispersion.tsv", False).T
    np.testing.assert_allclose(dispersion, prediction.obsm["X_dca_dispersion"], **tolerance)


def test_seed_determines_the_result_in_every_interface(adata, table_path, run_cli, default_fit):
    np.testing.assert_array_equal(dca(adata, copy=True, **SHORT_FIT).X, default_fit[0].X)
    reseeded = dca(adata, copy=True, random_state=np.int64(1), **SHORT_FIT).X
    assert not np.allclose(reseeded, default_fit[0].X)
    written = read_table(run_cli(table_path, "--seed", 1) / "mean.tsv").T
    np.testing.assert_allclose(written, reseeded, rtol=1e-6, atol=1e-6)


def test_accuracy_is_independent_of_cell_order():
    adata = simulate(1000, 60, groups=(0.93, 0.07), marker_share=0.3, depth=600)
    is_rare = (adata.obs["group"] == "group2").to_numpy()
    errors = []
    for order in (np.arange(1000), np.argsort(is_rare, kind="stable")):
        result = dca(adata[order], copy=True)[is_rare[order]]
        errors.append(compute_log_error(result.X, result.layers["mean"]))
    flat_profile = np.tile(adata.layers["mean"].mean(0), (is_rare.sum(), 1))
    assert errors[1] == pytest.approx(errors[0], rel=0.25)
    assert errors[1] < 0.4 * compute_log_error(flat_profile, adata.layers["mean"][is_rare])


def test_outputs_come_from_the_best_weights(adata):
    options = {"copy": True, "return_model": True, "reduce_lr": 0, "early_stop": 0}
    long_result, model = dca(adata, epochs=120, **options)
    best_epoch = int(np.argmin(model.history["val_loss"])) + 1
    assert best_epoch < 120
    np.testing.assert_array_equal(dca(adata, epochs=best_epoch, **options)[0].X, long_result.X)


@pytest.mark.parametrize("flags", [[], ["-t"]])
def test_h5ad_is_cells_by_genes(flags, adata, tmp_path, run_cli):
    adata.write_h5ad(tmp_path / "in.h5ad")
    written = read_table(run_cli(tmp_path / "in.h5ad", *flags) / "mean.tsv")
    assert list(written.index) == list(adata.var_names)


def test_negative_count_is_refused_by_name(adata, tmp_path, run_cli_expecting_error):
    adata.X = to_dense(adata.X)
    adata.X[7, 3] = -2
    message = run_cli_expecting_error(write_table(adata, tmp_path / "in.csv"), "--nocheckcounts")
    assert "negative: cell 'cell8', gene 'gene4' is -2" in message


@pytest.mark.parametrize("ae_type", ["nb-conddisp", "zinb", "poisson"])
@pytest.mark.parametrize("level", [3, 5e6, 1e9])
def test_constant_gene_keeps_its_level(level, ae_type, adata):
    adata.X = to_dense(adata.X)
    adata.X[:, 0] = level
    dca(adata, "full", ae_type, return_info=True, epochs=40)
    assert all(np.isfinite(values).all() for values in (adata.X, *adata.obsm.values()))
    assert adata.X[:, 0].mean() == pytest.approx(level, rel=0.1)


def test_constant_gene_without_size_factors(adata):
    adata.X = to_dense(adata.X)
    adata.X[:, 0] = 3
    dca(adata, normalize_per_cell=False, epochs=30)
    assert np.median(adata.X[:, 0]) == pytest.approx(3, rel=0.15)


def test_all_values_are_checked_and_the_message_names_one(adata):
    adata.X = to_dense(adata.X)
    adata.X[299, 59] = np.nan
    with pytest.raises(DCAError, match="cell 'cell300', gene 'gene60' is nan"):
        dca(adata)


def test_numeric_cell_names(adata, tmp_path, run_cli):
    adata.obs_names = [str(index) for index in range(300)]
    written = read_table(run_cli(write_table(adata, tmp_path / "in.csv")) / "mean.tsv")
    assert list(written.columns) == list(adata.obs_names)
    assert list(written.index) == list(adata.var_names)


def test_empty_genes_and_cells_keep_their_indices_as_zeros(adata, default_fit):
    counts = np.insert(np.insert(to_dense(adata.X), 5, 0, axis=0), 2, 0, axis=1)
    padded = anndata.AnnData(counts)
    dca(padded, "full", return_info=True, uncertainty=True, **SHORT_FIT)
    assert padded.shape == (301, 61)
    for values in (padded.X, padded.layers["dca_posterior_sd"]):
        assert not values[5].any()
        assert not values[:, 2].any()
    assert not padded.obsm["X_dca"][5].any()
    assert padded.obsm["X_dca_dispersion"].min() > 0
    np.testing.assert_allclose(
        np.delete(np.delete(padded.X, 5, 0), 2, 1), default_fit[0].X, rtol=1e-4
    )


def test_existing_raw_is_preserved(adata):
    adata.raw = adata[:, :10].copy()
    counts = to_dense(adata.X)
    dca(adata, **SHORT_FIT)
    assert adata.raw.shape == (300, 10)
    np.testing.assert_array_equal(to_dense(adata.layers["dca_counts"]), counts)


@pytest.mark.parametrize(
    "target",
    ["dca.training.schedule.Plateau.record_loss", "dca.inference.prediction.select_columns"],
)
def test_failed_call_changes_nothing(target, adata, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(target, raise_interrupt)
    before = adata.copy()
    with pytest.raises(KeyboardInterrupt):
        dca(adata, "full", return_info=True, **SHORT_FIT)
    assert_unchanged(adata, before)


@pytest.mark.parametrize("dtype", ["u2", "i8", "f2", "f8"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csc_matrix, sparse.csr_array])
def test_any_numeric_matrix(container, dtype, adata, default_fit):
    if dtype == "f2" and container is not np.asarray:
        pytest.skip("scipy has no sparse float16")
    adata.X = container(to_dense(adata.X).astype(dtype))
    dca(adata, **SHORT_FIT)
    assert type(adata.X) is np.ndarray
    np.testing.assert_array_equal(adata.X, default_fit[0].X)


def test_dropout_for_each_layer(adata, default_fit):
    first, second = (
        dca(adata, copy=True, hidden_dropout=(0.3, 0, 0.1), **SHORT_FIT).X for _ in "ab"
    )
    np.testing.assert_array_equal(first, second)
    assert not np.allclose(first, default_fit[0].X)


def test_denoisesubset_and_debug(table_path, run_cli, tmp_path, default_fit):
    (tmp_path / "genes.txt").write_bytes(b"gene9\r\n\r\ngene2\r\n")
    output_directory = run_cli(table_path, "--denoisesubset", tmp_path / "genes.txt", "--debug")
    written = read_table(output_directory / "mean.tsv")
    assert list(written.index) == list(read_table(output_directory / "dispersion.tsv", False).index)
    assert list(written.index) == ["gene9", "gene2"]
    np.testing.assert_allclose(written.T, default_fit[0].X[:, [8, 1]], rtol=1e-6, atol=1e-6)


def test_normtype_deseq_is_the_median_of_ratios(adata, table_path, run_cli):
    output_directory = run_cli(table_path, "--normtype", "deseq")
    size_factors = (
        read_table(output_directory / "mean.tsv").sum()
        / read_table(output_directory / "mean_norm.tsv").sum()
    ).to_numpy()
    counts = np.where(to_dense(adata.X) > 0, to_dense(adata.X), np.nan)
    ratios = np.nanmedian(counts / np.exp(np.nansum(np.log(counts), 0) / 300), axis=1)
    np.testing.assert_allclose(size_factors, ratios / np.median(ratios), rtol=1e-4)


def test_threads_flag_configures_tensorflow(table_path, output_directory):
    code = """import sys
from dca.__main__ import main
assert main([*sys.argv[1:], "-e", "1", "--threads", "1"]) == 0
print(sys.modules["tensorflow"].config.threading.get_intra_op_parallelism_threads())"""
    assert run_python(code, table_path, output_directory, KERAS_BACKEND="tensorflow").strip() == "1"


def test_fork_uses_every_decoder_layer(adata):
    options = {"ae_type": "zinb-fork", "hidden_size": (16, 12, 8, 12, 16), "return_model": True}
    early_weights, later_weights = (
        dca(adata, copy=True, epochs=epochs, **options)[1].weights for epochs in (1, 3)
    )
    for head in ("mean", "dispersion", "dropout"):
        for name in (f"{head}_decoder_3.kernel", f"{head}_decoder_4.kernel"):
            assert not np.allclose(early_weights[name], later_weights[name])


def test_divergence_is_recovered_from_or_reported(adata, caplog):
    result = dca(adata, learning_rate=300, epochs=40, copy=True)
    assert "diverged" in caplog.text
    truth = adata.layers["mean"]
    assert compute_log_error(result.X, truth) < 0.6 * compute_log_error(adata.X, truth)
    with pytest.raises(DCAError, match="diverged"):
        dca(adata, learning_rate=1e20)


def test_reused_output_directory_holds_one_run(table_path, run_cli, output_directory):
    output_directory.mkdir()
    run_cli(table_path, "--type", "zinb", "--saveweights", "--output", "posterior")
    (output_directory / "notes.txt").write_text("mine")
    run_cli(table_path, "--type", "poisson")
    files = json.loads((output_directory / "run.json").read_text("utf-8"))["files"]
    assert set(files) == {"mean.tsv", "mean_norm.tsv", "latent.tsv", "genes.tsv", "model.dca"}
    assert {path.name for path in output_directory.iterdir()} == {*files, "run.json", "notes.txt"}


def test_saved_model_is_complete_and_has_no_pickle(adata, table_path, run_cli, default_fit):
    path = run_cli(table_path) / "model.dca"
    np.testing.assert_array_equal(load_model(path).predict(adata).X, default_fit[0].X)
    with zipfile.ZipFile(path) as archive:
        for name in set(archive.namelist()) - {"model.json"}:
            assert np.load(archive.open(name), allow_pickle=False).dtype != object


def test_no_side_effects(adata, default_fit):
    def get_process_state():
        return {
            "random": random.getstate(),
            "numpy.random": np.random.get_state()[1].tobytes(),  # noqa: NPY002
            "gc": (gc.isenabled(), gc.get_threshold()),
            "sys.modules": {name for name, module in sys.modules.copy().items() if module is None},
            "os.environ": dict(os.environ),
        }

    before = get_process_state()
    gc.freeze()
    try:
        freeze_count = gc.get_freeze_count()
        dca(adata, copy=True, hidden_size=(5,), hidden_dropout=0.1, random_state=7, **SHORT_FIT)
        dca(adata, copy=True, random_state=7, **SHORT_FIT)
        # Reference counting still releases frozen objects, such as an evicted trainer's.
        assert 0.5 * freeze_count < gc.get_freeze_count() <= freeze_count
    finally:
        gc.unfreeze()
    assert get_process_state() == before
    np.testing.assert_array_equal(default_fit[1].predict(adata).X, default_fit[0].X)
    # Eager mode is still enabled.
    assert np.asarray(keras.ops.add(1, 2)) == 3


def test_no_side_effects_of_the_imports_and_the_first_fit(table_path, output_directory):
    code = """import gc, os, sys
# DCA sets these temporarily. The libraries add variables of their own on import.
names = {"TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS", "TF_FORCE_GPU_ALLOW_GROWTH", "XLA_FLAGS"}
for name in names:
    os.environ.pop(name, None)
environment = dict(os.environ)
gc.freeze()
freeze_count = gc.get_freeze_count()
import dca.api
from dca.__main__ import main
assert main([*sys.argv[1:], "-e", "1"]) == 0
assert gc.isenabled()
assert 0.9 * freeze_count < gc.get_freeze_count() <= freeze_count
assert not [name for name, module in sys.modules.items() if module is None]
assert environment.items() <= os.environ.items()
assert not names & os.environ.keys()"""
    run_python(code, table_path, output_directory)
