"""No run deletes, overwrites or corrupts data that belongs to the user."""

import json

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from helpers import SHORT_FIT, read_table, write_table

from dca.api import DCAError, dca, load_model, report, search

USER_FILES = ["mean.tsv", "latent.tsv", "dropout.tsv", "genes.tsv", "run.json", "model.pickle"]
USER_FILES += ["weights.hdf5", "tb/events", "hyperopt_results/best.json"]


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"user's {name}")


@pytest.mark.parametrize(
    ("flags", "moved_names"),
    [
        (["--format", "h5ad"], ["genes.tsv", "run.json"]),
        ([], ["genes.tsv", "run.json", "mean.tsv", "latent.tsv"]),
    ],
)
def test_user_files_in_the_output_directory_are_preserved(
    flags, moved_names, table_path, run_cli, output_directory, capsys
):
    create_files(output_directory, USER_FILES)
    for _ in range(2):
        run_cli(table_path, *flags)
    log = capsys.readouterr().err
    for name in USER_FILES:
        current_name = name.replace(".", ".backup-1.") if name in moved_names else name
        assert (output_directory / current_name).read_text() == f"user's {name}"
        assert (f"to {output_directory / current_name}," in log) == (name in moved_names)
    assert not list(output_directory.glob("*backup-2*"))


def test_modified_results_are_not_deleted(table_path, run_cli, output_directory):
    run_cli(table_path, "--type", "zinb", "--tensorboard")
    create_files(output_directory, ["dropout.tsv", "tb/notes.txt", "mean.backup-1.tsv"])
    edited = (output_directory / "mean.tsv").read_text().replace("gene1\t", "GENE1\t")
    (output_directory / "mean.tsv").write_text(edited)
    record = json.loads((output_directory / "run.json").read_text()) | {"note": "mine"}
    (output_directory / "run.json").write_text(json.dumps(record))
    run_cli(table_path, "--type", "poisson")
    for name in ("dropout.tsv", "tb/notes.txt", "mean.backup-1.tsv"):
        assert (output_directory / name).read_text() == f"user's {name}"
    assert (output_directory / "mean.backup-2.tsv").read_text() == edited
    assert json.loads((output_directory / "run.backup-1.json").read_text())["note"] == "mine"
    assert not (output_directory / "dispersion.tsv").exists()


def test_gene_file_of_a_10x_input_is_not_moved(adata, output_directory, run_cli_expecting_error):
    output_directory.mkdir()
    scipy.io.mmwrite(output_directory / "matrix.mtx", adata.X.T)
    (output_directory / "genes.tsv").write_text("\n".join(adata.var_names))
    (output_directory / "barcodes.tsv").write_text("\n".join(adata.obs_names))
    assert "genes.tsv would be replaced" in run_cli_expecting_error(output_directory)


@pytest.mark.parametrize("content", ["counts", "in-place result", "extended result", "text"])
def test_writers_refuse_other_files(content, adata, default_fit, tmp_path):
    path, model = tmp_path / "existing.h5ad", default_fit[1]
    if content == "text":
        path.write_text("notes")
    elif content == "extended result":
        model.predict(adata, out=path)
        with h5py.File(path, "r+") as file:
            anndata.io.write_elem(file["layers"], "counts", adata.X)
    else:
        (adata if content == "counts" else default_fit[0]).copy().write_h5ad(path)
    expected = path.read_bytes()
    for write_file in (
        lambda: dca(adata, out=path),
        lambda: model.predict(adata, out=path),
        lambda: model.save(path),
        lambda: report(model, adata, path),
    ):
        with pytest.raises(DCAError, match="is not overwritten"):
            write_file()
    assert path.read_bytes() == expected


def test_writers_replace_their_own_results(adata, default_fit, output_directory):
    output_directory.mkdir()
    (output_directory / "model.dca").touch()
    for cell_count in (100, 200):
        side_outputs = {"output_dir": output_directory, "save_weights": True}
        dca(
            adata[:cell_count],
            out=output_directory / "result.h5ad",
            training_kwds=side_outputs,
            epochs=1,
        )
        default_fit[1].save(output_directory / "model.dca")
        report(default_fit[1], adata[:cell_count], output_directory / "report.html")
        search(adata[:cell_count], 1, 1, folder=output_directory)
    assert anndata.read_h5ad(output_directory / "result.h5ad").n_obs == 200
    assert "200 cells" in (output_directory / "report.html").read_text("utf-8")
    assert load_model(output_directory / "model.dca").options == default_fit[1].options
    assert not list(output_directory.glob("*backup*"))


def test_side_outputs_back_up_other_files(adata, output_directory):
    names = ["weights.hdf5", "best.json", "trials.tsv", "search.json"]
    create_files(output_directory, names)
    search(adata, 1, 1, folder=output_directory)
    dca(adata, training_kwds={"output_dir": output_directory, "save_weights": True}, epochs=1)
    for name in names:
        assert (output_directory / name.replace(".", ".backup-1.")).read_text() == f"user's {name}"
        assert (output_directory / name).exists()


def test_denoised_values_stay_marked_after_later_calls(adata, tmp_path, run_cli_expecting_error):
    adata.layers["counts"] = adata.X.copy()
    dca(adata, ae_type="zinb", **SHORT_FIT)
    dca(adata, layer="counts", key_added="first", **SHORT_FIT)
    dca(adata, mode="latent", layer="counts", **SHORT_FIT)
    for layer in (None, "first"):
        with pytest.raises(DCAError, match="denoised by DCA already"):
            dca(adata, layer=layer)
    assert "dca_counts" not in adata.layers
    adata.write_h5ad(tmp_path / "in.h5ad")
    assert "denoised by DCA already" in run_cli_expecting_error(tmp_path / "in.h5ad")


@pytest.mark.parametrize("ae_type", ["zinb", "zinb-conddisp"])
def test_second_call_removes_the_fields_of_the_first(ae_type, adata, tmp_path):
    dca(adata, "full", ae_type, key_added="first", return_info=True, uncertainty=True, **SHORT_FIT)
    dca(adata, out=tmp_path / "out.h5ad", **SHORT_FIT)
    dca(adata, **SHORT_FIT)
    for result in (adata, anndata.read_h5ad(tmp_path / "out.h5ad")):
        keys = [*result.obsm, *result.layers, *result.var, *result.uns]
        assert {key for key in keys if key and "dca" in key} == {"X_dca", "dca_evidence", "dca"}
    assert "first" in adata.layers


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_unusual_annotations_are_written(suffix, adata, default_fit, tmp_path):
    adata.obs["Sex/Age"] = adata.var["_index"] = 1
    adata.obs["note"] = pd.Series(["a", None, np.nan] * 100, adata.obs_names, object)
    adata.obs["empty"] = pd.Series(None, adata.obs_names, object)
    default_fit[1].predict(adata, out=tmp_path / f"out.{suffix}")
    result = getattr(anndata, f"read_{suffix}")(tmp_path / f"out.{suffix}")
    assert result.obs["Sex/Age"].sum() + result.var["_index"].sum() == 360
    assert list(result.obs["note"].isna()) == [False, True, True] * 100
    assert result.obs["empty"].isna().all()
    assert adata.obs["note"].dtype == object


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("value", [pd.Timestamp("2020-01-01"), ["a", 1, None] * 100])
def test_unwritable_annotations_are_refused_before_training(value, suffix, adata, tmp_path, capsys):
    adata.obs["sampled"] = value
    with pytest.raises(DCAError, match="cannot be stored.*'sampled'"):
        dca(adata, out=tmp_path / f"out.{suffix}", verbose=True)
    assert "Epoch" not in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_formula_names_are_escaped_in_tables_only(adata, tmp_path, run_cli, capsys):
    names = ["=1+1", "+cmd", "-x", "@SUM(A1)", "-5", "+1e3", "a=b"]
    expected = [f"'{name}" for name in names[:4]] + names[4:]
    adata.var_names = [*names, *adata.var_names[7:]]
    adata.obs_names = [*names, *adata.obs_names[7:]]
    (tmp_path / "genes.txt").write_text("\n".join(names))
    source = write_table(adata, tmp_path / "in.csv")
    output_directory = run_cli(source, "--correlations", tmp_path / "genes.txt")
    assert "4 names have an apostrophe" in capsys.readouterr().err
    for name in ("mean.tsv", "correlations.tsv"):
        frame = read_table(output_directory / name)
        assert list(frame.index[:7]) == list(frame.columns[:7]) == expected
    assert list(read_table(output_directory / "latent.tsv", header=False).index[:7]) == expected
    assert list(read_table(output_directory / "genes.tsv").index[:7]) == expected
    result = anndata.read_h5ad(run_cli(source, "--format", "h5ad") / "denoised.h5ad")
    assert list(result.var_names[:7]) == list(result.obs_names[:7]) == names
