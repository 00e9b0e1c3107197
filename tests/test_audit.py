"""Every run compares its output with the counts, and says where they disagree."""

import json

import anndata
import numpy as np
import pytest
from helpers import SHORT_FIT, to_dense
from scipy.spatial import KDTree

from dca.analysis.embedding import compute_umap
from dca.api import DCAError, dca, report
from dca.simulate import simulate


@pytest.fixture(scope="module")
def model_and_query():
    """A model, and cells that include a type that it was not fitted to."""
    adata = simulate(900, 60, groups=3, marker_share=0.3, depth=250, truth=False)
    counts, is_new = to_dense(adata.X), (adata.obs["group"] == "group3").to_numpy()
    counts[:, :4] = np.random.default_rng(0).poisson(np.where(is_new, 8, 0.05)[:, None], (900, 4))
    adata.X = counts
    return dca(adata[~is_new].copy(), "latent", return_model=True), adata


@pytest.fixture
def _without_adaptation(monkeypatch):
    monkeypatch.setattr("dca.pipeline.adapt_prediction", lambda prediction: prediction)


def test_audit_passes_and_is_recorded_by_every_interface(adata, tmp_path, run_cli):
    adata.write_h5ad(tmp_path / "in.h5ad")
    keys = ["--label-key", "group", "--batch-key", "batch", "-e", 30]
    output_directory = run_cli(tmp_path / "in.h5ad", "--format", "h5ad", *keys)
    dca(adata, label_key="group", batch_key="batch", epochs=30)
    audit = adata.uns["dca"]["audit"]
    assert audit["passed"]
    assert [audit[name]["groups"] for name in ("cluster", "label", "batch")] == [6, 3, 1]
    assert audit["label"]["tested_pairs"] > 100
    assert json.loads((output_directory / "run.json").read_text("utf-8"))["audit"] == audit
    written = anndata.read_h5ad(output_directory / "denoised.h5ad").uns["dca"]["audit"]
    assert written["label"]["tested_pairs"] == audit["label"]["tested_pairs"]


def test_bursts_in_single_cells_are_no_disagreement(model_and_query):
    model, query = model_and_query
    known = query[query.obs["group"] != "group3"].copy()
    known.X[np.arange(4), np.arange(4)] = 100
    audit = model.predict(known, label_key="group").uns["dca"]["audit"]
    assert audit["label"]["disagreeing_pairs"] == 0


@pytest.mark.usefixtures("_without_adaptation")
@pytest.mark.parametrize("label_key", [None, "group"])
def test_audit_names_the_groups_and_genes_that_disagree(label_key, model_and_query, caplog):
    model, query = model_and_query
    result = model.predict(query, label_key=label_key)
    audit = result.uns["dca"]["audit"]
    assert not audit["passed"]
    assert audit["cluster"]["disagreeing_groups"]
    assert "The output disagrees with the counts" in caplog.text
    assert set(query.var_names[:4]) <= set(audit["disagreements"]["gene"])
    if label_key:
        assert audit["label"]["disagreeing_groups"] == ["group3"]
        table, is_new = audit["disagreements"], (query.obs["group"] == "group3").to_numpy()
        index = list(zip(table["group"], table["gene"], strict=True)).index(("group3", "gene1"))
        assert table["counts"][index] == query.X[is_new, 0].sum()
        assert table["output"][index] == pytest.approx(result.X[is_new, 0].sum(), abs=0.06)


@pytest.mark.usefixtures("_without_adaptation")
def test_verdict_of_the_report_is_for_the_data_at_hand(model_and_query, tmp_path):
    (model, query), path = model_and_query, tmp_path / "report.html"
    report(model, query[query.obs["group"] != "group3"].copy(), path)
    assert "Yes." in path.read_text("utf-8")
    report(model, query, path, label_key="group")
    page = path.read_text("utf-8")
    assert "Yes." not in page
    assert "1 of 3 groups disagree (group3)" in page
    assert "<td>group3</td><td>gene1</td>" in page
    permuted = query.copy()
    permuted.var_names = query.var_names[::-1]
    report(model, permuted, path)
    assert "Their gain is -" in path.read_text("utf-8")


def test_missing_label_column_is_refused_before_training(adata, capsys):
    with pytest.raises(DCAError, match="no column 'type'"):
        dca(adata, label_key="type", verbose=True, **SHORT_FIT)
    assert "Epoch" not in capsys.readouterr().err


def test_umap_separates_groups_that_two_components_do_not():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(12), 50)
    embedding = compute_umap(6 * np.eye(12)[labels] + rng.normal(size=(600, 12)), rng)
    neighbors = KDTree(embedding).query(embedding, 11)[1][:, 1:]
    assert np.mean(labels[neighbors] == labels[:, None]) > 0.95


def test_clusters_of_noise_are_no_disagreement():
    adata = simulate(20_000, 400, groups=6, depth=400, truth=False)
    dca(adata, "latent", genes=200, training_kwds={"network_count": 1})
    assert adata.uns["dca"]["audit"]["passed"]
