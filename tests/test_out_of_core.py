"""Data that does not fit in memory, tested with reduced limits."""

import tracemalloc

import anndata
import numpy as np
import psutil
import pytest
from helpers import SHORT_FIT, compute_log_error, read_table, to_dense
from scipy import sparse

from dca import io
from dca.api import DCAError, dca
from dca.data import store
from dca.simulate import simulate


@pytest.fixture
def low_memory_limit(monkeypatch):
    monkeypatch.setattr(store, "MEMORY_LIMIT", 3000)
    monkeypatch.setattr(store, "BLOCK_ENTRIES", 1000)


@pytest.mark.parametrize("seed", range(5))
def test_disk_store_reads_arbitrary_rows(seed, low_memory_limit, tmp_path):
    rng = np.random.default_rng(seed)
    matrix = rng.poisson(0.3, (400, 90)) * (rng.random((400, 1)) < 0.8)
    counts = store.collect_blocks(np.array_split(matrix, 7), tmp_path)
    assert isinstance(counts, store.DiskStore)
    rows = np.concatenate([rng.integers(400, size=50), np.arange(20, 60)])
    np.testing.assert_array_equal(counts.read_rows(rows).toarray(), matrix[rows])
    transposed = store.transpose_store(counts, tmp_path)
    np.testing.assert_array_equal(transposed.read_rows(np.arange(90)).toarray(), matrix.T)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_streamed_run_equals_the_run_in_memory(
    file_format, adata, default_fit, low_memory_limit, tmp_path, run_cli
):
    getattr(adata, f"write_{file_format}")(path := tmp_path / f"in.{file_format}")
    result = anndata.read_h5ad(run_cli(path, "--format", "h5ad") / "denoised.h5ad")
    np.testing.assert_allclose(result.X, default_fit[0].X, rtol=1e-5)


def test_reading_has_bounded_peak_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MEMORY_LIMIT", 50_000)
    monkeypatch.setattr(store, "BLOCK_ENTRIES", 20_000)
    counts = sparse.csr_matrix(np.random.default_rng(0).poisson(2, (4000, 1000)).astype("f4"))
    anndata.AnnData(counts).write_h5ad(tmp_path / "in.h5ad")
    tracemalloc.start()
    totals = io.load_dataset(io.Source(tmp_path / "in.h5ad"), True, tmp_path).totals
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert totals.cells.sum() == counts.sum(dtype="f8")
    assert peak_bytes < counts.data.nbytes / 3


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_backed(container, adata, default_fit, low_memory_limit, tmp_path):
    adata.X = container(to_dense(adata.X))
    adata.write_h5ad(path := tmp_path / "in.h5ad")
    before, backed = path.read_bytes(), anndata.read_h5ad(path, backed="r")
    with pytest.raises(DCAError, match="out="):
        dca(backed)
    with pytest.raises(DCAError, match="other than the input"):
        dca(backed, out=path)
    dca(backed, out=tmp_path / "out.h5ad", **SHORT_FIT)
    np.testing.assert_allclose(
        anndata.read_h5ad(tmp_path / "out.h5ad").X, default_fit[0].X, rtol=1e-5
    )
    np.testing.assert_allclose(dca(backed, copy=True, **SHORT_FIT).X, default_fit[0].X, rtol=1e-5)
    dca(backed, "latent", **SHORT_FIT)
    np.testing.assert_allclose(backed.obsm["X_dca"], default_fit[0].obsm["X_dca"], atol=1e-4)
    backed.file.close()
    assert path.read_bytes() == before


def test_oversized_result_is_refused_with_a_remedy(adata, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr("dca.pipeline.fit_model", None)
    with pytest.raises(DCAError, match=r"Training would need .* of memory.*--genes"):
        dca(adata)
    monkeypatch.setattr("dca.pipeline.check_training_memory", lambda *_: None)
    with pytest.raises(DCAError, match=r"of memory.*out="):
        dca(adata)


def test_variable_gene_selection_and_unselected_genes(tmp_path, run_cli):
    adata = simulate(1000, 200, groups=3, marker_share=0.05, marker_log_fold=1.5, depth=3000)
    adata.write_h5ad(tmp_path / "in.h5ad")
    selected_genes = read_table(run_cli(tmp_path / "in.h5ad", "--genes", 20) / "mean.tsv").index
    assert len(selected_genes) == 20
    assert adata.var.loc[selected_genes, "marker"].mean() > 0.8

    in_place = adata.copy()
    dca(in_place, "latent", genes=20, epochs=1)
    assert list(in_place.var["dca_evidence"].dropna().index) == list(selected_genes)

    other_genes = adata.var_names.difference(selected_genes)[::4]
    result = dca(adata, genes=20, denoise_subset=other_genes, copy=True)
    assert list(result.var_names) == list(other_genes)
    truth, counts = result.layers["mean"], to_dense(result.raw.X)
    assert compute_log_error(result.X, truth) < 0.3 * compute_log_error(counts, truth)
    # The size factors and the scale are those of all genes.
    assert result.X.sum() == pytest.approx(counts.sum(), rel=0.02)
    totals = to_dense(adata.X).sum(1)
    np.testing.assert_allclose(result.obs["size_factors"], totals / np.median(totals), rtol=1e-5)
