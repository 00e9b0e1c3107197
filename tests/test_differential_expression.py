"""Differential expression on raw counts that are summed by sample and group."""

import json
import multiprocessing

import numpy as np
import pandas as pd
import pytest
from helpers import SHORT_FIT, assert_unchanged, to_dense
from pydeseq2.dds import DeseqDataSet
from pydeseq2.ds import DeseqStats

from dca.api import DCAError, dca, report, run_differential_expression
from dca.simulate import simulate

KEYS = {"condition_key": "condition", "sample_key": "sample"}
FLAGS = ["--differential-expression", "--condition-key", "condition", "--sample-key", "sample"]
PLANTED_GENES = ["gene1", "gene2", "gene3"]


@pytest.fixture(scope="module")
def _study():
    """Six donors with both conditions. Treatment lowers three genes 4-fold in group1."""
    adata = simulate(1500, 90, marker_share=0.3, n_batches=6, batch_log_fold=0.3, truth=False)
    adata = adata[:, to_dense(adata.X).mean(0) > 5][:, :60].copy()
    adata.var_names = [f"gene{index + 1}" for index in range(adata.n_vars)]
    counts, is_treated = to_dense(adata.X), np.arange(1500) % 2 == 0
    rows = is_treated & (adata.obs["group"] == "group1").to_numpy()
    counts[rows, :3] = np.random.default_rng(0).binomial(counts[rows, :3].astype(int), 0.25)
    adata.X, adata.obs["condition"] = counts, np.where(is_treated, "treated", "control")
    adata.obs["sample"] = adata.obs["batch"].astype(str) + adata.obs["condition"]
    return adata


@pytest.fixture
def study(_study):
    return _study.copy()


def get_discoveries(table):
    return list(table.loc[table["padj"] < 0.01, ["group", "gene"]].itertuples(index=False))


@pytest.mark.parametrize("paired_key", [None, "batch"])
def test_result_equals_pydeseq2_on_the_sums(paired_key, study):
    before = study.copy()
    table = run_differential_expression(study, **KEYS, paired_key=paired_key, groupby="group")
    assert_unchanged(study, before)
    assert get_discoveries(table) == [("group1", gene) for gene in PLANTED_GENES]
    assert table.attrs["contrast"] == ("treated", "control")

    cells = study[study.obs["group"] == "group1"]
    fit = DeseqDataSet(
        counts=cells.to_df().groupby(cells.obs["sample"]).sum().astype(int),
        metadata=cells.obs.groupby("sample").first(),
        design="~batch + condition" if paired_key else "~condition",
        n_cpus=1,
    )
    fit.deseq2()
    expected = DeseqStats(fit, ["condition", "treated", "control"], n_cpus=1, quiet=True)
    expected.summary()
    assert list(table.columns) == ["group", "gene", *expected.results_df.columns]
    actual = table[table["group"] == "group1"].iloc[:, 2:]
    # In the paired design, a design matrix and a formula give padj values about 0.2% apart.
    np.testing.assert_allclose(actual, expected.results_df, rtol=0.01, atol=1e-4)


def test_samples_with_both_conditions_are_paired(study):
    keys = {"condition_key": "condition", "groupby": "group"}
    actual = run_differential_expression(study, sample_key="batch", **keys)
    expected = run_differential_expression(study, sample_key="sample", paired_key="batch", **keys)
    pd.testing.assert_frame_equal(actual, expected)


def test_partly_paired_samples_are_not_taken_as_independent(study, caplog):
    keys = {"condition_key": "condition", "sample_key": "batch", "groupby": "group"}
    is_unpaired = study.obs["batch"] == "batch1"
    expected = run_differential_expression(study[~is_unpaired], **keys)
    study.obs.loc[is_unpaired, "condition"] = "control"
    pd.testing.assert_frame_equal(run_differential_expression(study, **keys), expected)
    assert "paired test omits 'batch1'" in caplog.text


def test_contrast_selects_and_orders_the_conditions(study):
    study.obs.loc[study.obs["batch"] == "batch1", "condition"] = "other"
    with pytest.raises(DCAError, match="has 'control', 'other', 'treated'"):
        run_differential_expression(study, **KEYS, groupby="group")
    table = run_differential_expression(
        study, **KEYS, groupby="group", contrast=("control", "treated")
    )
    np.testing.assert_allclose(table["log2FoldChange"][:3], 2, atol=0.2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sample_key": "condition"}, "needs replicates"),
        ({"sample_key": "cell"}, "10 cells or more in each sample"),
        ({"paired_key": "sample"}, "values of 'sample' that have a sample of both"),
        ({"groupby": "sample"}, "No group has replicates"),
        ({"condition_key": "missing"}, "no column 'missing'"),
    ],
)
def test_untestable_design_is_refused(keys, message, study):
    study.obs["cell"] = study.obs_names
    with pytest.raises(DCAError, match=message):
        run_differential_expression(study, **(KEYS | {"groupby": "group"} | keys))


def test_worker_processes_give_the_same_result_and_exit(study, monkeypatch):
    study.X[:, -1] = np.arange(1500) < 5
    expected = run_differential_expression(study, **KEYS, groupby="group")
    assert list(expected.loc[expected["pvalue"].isna(), "gene"]) == [study.var_names[-1]] * 2
    monkeypatch.setattr("dca.analysis.differential_expression.MIN_PARALLEL_TESTS", 0)
    children = set(multiprocessing.active_children())
    actual = run_differential_expression(study, **KEYS, groupby="group")
    pd.testing.assert_frame_equal(actual, expected, rtol=0.01, atol=1e-4)
    assert set(multiprocessing.active_children()) <= children


def test_small_group_is_omitted_with_a_warning(study, caplog):
    study.obs["type"] = np.where(np.arange(1500) < 30, "rare", "common")
    assert set(run_differential_expression(study, **KEYS, groupby="type")["group"]) == {"common"}
    assert "Not tested" in caplog.text
    assert "'rare'" in caplog.text


@pytest.mark.parametrize("has_raw", [False, True])
def test_counts_are_found_after_denoising_in_place(has_raw, study, tmp_path):
    counts = study.copy()
    if has_raw:
        study.raw = study[:, :5]
    model = dca(study, return_model=True, **SHORT_FIT)
    pd.testing.assert_frame_equal(
        *(run_differential_expression(data, **KEYS, groupby="group") for data in (study, counts))
    )
    pd.testing.assert_frame_equal(model.correlations(study), model.correlations(counts))
    for name, data in (("actual", study), ("expected", counts)):
        report(model, data, tmp_path / name)
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()


def test_latent_clusters_follow_the_types_and_not_the_conditions(study):
    table = run_differential_expression(study, **KEYS)
    overlap = pd.crosstab(study.obs["dca_cluster"], study.obs["group"], normalize="index")
    assert overlap.max(axis=1).min() > 0.95
    assert get_discoveries(table) == [(overlap["group1"].idxmax(), g) for g in PLANTED_GENES]


@pytest.mark.parametrize("flags", [["--label-key", "=type"], ["--batch-key", "sample"]])
def test_command(flags, study, tmp_path, run_cli):
    study.obs["=type"] = "=" + study.obs["group"].astype(str)
    study.write_h5ad(tmp_path / "in.h5ad")
    directory = run_cli(tmp_path / "in.h5ad", *FLAGS, "--paired-key", "batch", *flags)
    actual = pd.read_csv(directory / "differential_expression.tsv", sep="\t")
    if flags[0] == "--label-key":
        study.obs["expected"] = "'" + study.obs["=type"].astype(str)
    else:
        study.obs["expected"] = pd.read_csv(directory / "clusters.tsv", sep="\t", index_col=0)
    expected = run_differential_expression(study, **KEYS, paired_key="batch", groupby="expected")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-5, atol=0)
    files = json.loads((directory / "run.json").read_text("utf-8"))["files"]
    assert "'treated' against 'control'" in files["differential_expression.tsv"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (FLAGS[:3], "needs --condition-key and --sample-key"),
        (FLAGS[1:], "need --differential-expression"),
        ([*FLAGS[:4], "condition"], "needs replicates"),
        ([*FLAGS, "--label-key", "sample"], "No group has replicates"),
    ],
)
def test_command_refuses_before_training(flags, message, study, tmp_path, run_cli_expecting_error):
    study.write_h5ad(tmp_path / "in.h5ad")
    assert message in run_cli_expecting_error(tmp_path / "in.h5ad", *flags)
