"""10x, Matrix Market, loom, h5ad, zarr and metadata input, and value checks."""

import gzip
import io
import json
import subprocess
import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy import sparse

from dca.data import store
from dca.errors import DCAError
from dca.io import read_counts
from dca.readers.metadata import join_metadata

COUNTS = np.array([[1, 0, 3, 9], [0, 2, 0, 8], [4, 5, 0, 7]])
CELLS, GENES, IDS = ["AAAC-1", "AAAG-1", "AAAT-1"], ["NA", "x", "x", "CD3"], ["E1", "E2", "E3", "P"]
FEATURE_TYPES = ["Gene Expression"] * 3 + ["Antibody Capture"]


def assert_counts(path, gene_count, **options):
    adata = read_counts(path, **options)
    assert (list(adata.obs_names), list(adata.var_names)) == (CELLS, GENES[:gene_count])
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS[:, :gene_count])
    return adata


def write_10x_directory(directory, version=3, prefix="", suffix=""):
    matrix = io.BytesIO()
    scipy.io.mmwrite(matrix, sparse.coo_matrix(COUNTS.T))
    rows = zip(*[IDS, GENES, FEATURE_TYPES][:version], strict=True)
    files = {
        "matrix.mtx": matrix.getvalue(),
        "barcodes.tsv": "\n".join(CELLS).encode(),
        "features.tsv" if version == 3 else "genes.tsv": "\n".join(map("\t".join, rows)).encode(),
    }
    for name, content in files.items():
        (directory / f"{prefix}{name}{suffix}").write_bytes(
            gzip.compress(content) if suffix else content
        )
    return directory


def write_10x_group(file, name, **strings):
    matrix = sparse.csr_matrix(COUNTS)
    for component in ("data", "indices", "indptr"):
        file[f"{name}/{component}"] = getattr(matrix, component)
    for key, values in {"barcodes": CELLS, **strings}.items():
        file[f"{name}/{key}"] = np.array(values, "S")


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("prefix", ["", "GSM123_day1_"])
@pytest.mark.parametrize("version", [2, 3])
def test_10x_directory(version, prefix, suffix, tmp_path):
    write_10x_directory(tmp_path, version, prefix, suffix)
    for path in (tmp_path, tmp_path / f"{prefix}matrix.mtx{suffix}"):
        assert assert_counts(path, 6 - version, transpose=True).var["gene_ids"].iloc[1] == "E2"


def test_invalid_10x_directory(tmp_path):
    with pytest.raises(DCAError, match="holds no matrix"):
        read_counts(tmp_path)
    write_10x_directory(write_10x_directory(tmp_path, prefix="a_"), prefix="b_")
    with pytest.raises(DCAError, match=r"several matrices: 'a_matrix.mtx', 'b_matrix.mtx'"):
        read_counts(tmp_path)
    (tmp_path / "a_barcodes.tsv").write_text("AAAC-1\n")
    with pytest.raises(DCAError, match="1 barcodes"):
        read_counts(tmp_path / "a_matrix.mtx")
    (tmp_path / "a_barcodes.tsv").unlink()
    with pytest.raises(DCAError, match="no barcodes"):
        read_counts(tmp_path / "a_matrix.mtx")
    truncated_path = tmp_path / "b_matrix.mtx"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-12])
    with pytest.raises(DCAError, match="truncated"):
        read_counts(truncated_path)


def test_bare_matrix(tmp_path):
    scipy.io.mmwrite(tmp_path / "counts.mtx", sparse.coo_matrix(COUNTS))
    assert read_counts(tmp_path / "counts.mtx").shape == (4, 3)
    assert (read_counts(tmp_path / "counts.mtx", transpose=True).X.toarray() == COUNTS).all()


def test_10x_hdf5(tmp_path):
    path = tmp_path / "counts.h5"
    features = {
        "name": GENES,
        "id": IDS,
        "feature_type": FEATURE_TYPES,
        "genome": ["hg", "hg", "mm", ""],
    }
    with h5py.File(path, "w") as file:
        write_10x_group(
            file, "matrix", **{f"features/{key}": value for key, value in features.items()}
        )
    assert_counts(path, 3)
    assert_counts(path, 2, genome="hg")
    with h5py.File(path, "w") as file:
        write_10x_group(file, "hg19", gene_names=GENES, genes=IDS)
    assert_counts(path, 4)
    with h5py.File(path, "a") as file:
        write_10x_group(file, "mm10", gene_names=GENES, genes=IDS)
    assert_counts(path, 4, genome="mm10")
    with pytest.raises(DCAError, match=r"'hg19', 'mm10'.*--genome"):
        read_counts(path)


def test_loom(tmp_path):
    path = tmp_path / "counts.loom"
    with h5py.File(path, "w") as file:
        file["matrix"], file["layers/spliced"] = np.log1p(COUNTS.T), COUNTS.T
        file["row_attrs/Gene"], file["col_attrs/CellID"] = np.array(GENES, "S"), CELLS
        file["col_attrs/donor"] = np.array(["J&#246;rg", "b", "b"], "S")
    assert assert_counts(path, 4, layer="spliced").obs["donor"].iloc[0] == "Jörg"
    with pytest.raises(DCAError, match="counts in the layer 'spliced'"):
        read_counts(path)


@pytest.mark.parametrize("memory_limit", [100, 10**6])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_anndata_files(file_format, container, memory_limit, adata, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MEMORY_LIMIT", memory_limit)
    counts, path = adata.X.toarray(), tmp_path / f"counts.{file_format}"
    saved = anndata.AnnData(container(counts), adata.obs, adata.var)
    saved.raw = saved
    saved = saved[:, :50].copy()
    saved.layers["counts"], saved.X = saved.X.copy(), container(np.log1p(counts[:, :50]))
    getattr(saved, f"write_{file_format}")(path)

    np.testing.assert_array_equal(read_counts(path, use_raw=True).X.toarray(), counts)
    from_layer = read_counts(path, layer="counts")
    np.testing.assert_array_equal(from_layer.X.toarray(), counts[:, :50])
    assert list(from_layer.obs["group"]) == list(adata.obs["group"])
    with pytest.raises(DCAError, match=r"log-normalised.*layer 'counts' \(--layer"):
        read_counts(path)
    with pytest.raises(DCAError, match="no layer 'raw'. The layers are: 'counts'"):
        read_counts(path, layer="raw")


def test_truncated_h5ad(adata, tmp_path):
    adata.write_h5ad(path := tmp_path / "counts.h5ad")
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(DCAError, match="truncated"):
        read_counts(path)


def test_pickled_zarr_array_is_not_opened(tmp_path):
    array = {"zarr_format": 2, "shape": [1], "chunks": [1], "dtype": "|O", "order": "C"}
    array |= {"fill_value": None, "filters": [{"id": "vlen-utf8"}], "compressor": {"id": "pickle"}}
    (tmp_path / "X").mkdir()
    (tmp_path / ".zgroup").write_text('{"zarr_format": 2}')
    (tmp_path / "X/.zarray").write_text(json.dumps(array))
    with pytest.raises(DCAError, match="could run code"):
        read_counts(tmp_path)


def test_table_and_10x_readers_import_no_anndata(tmp_path):
    (write_10x_directory(tmp_path) / "counts.csv").write_text("gene,a,b\nx,1,2\ny,3,4\n")
    code = """
import pathlib, sys
from dca.io import Source, load_dataset
for name in ("", "counts.csv"):
    load_dataset(Source(pathlib.Path(sys.argv[1], name)), True)
assert not {"anndata", "zarr", "keras"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def join_metadata_text(text, directory):
    (path := directory / "cells.txt").write_text(text)
    return join_metadata(pd.DataFrame(index=["01", "02"]), path)


@pytest.mark.parametrize(
    "text",
    [
        'cell,donor,note\n02,"NA",\n01,007,a b\n',
        '"donor" "note"\n"01" 007 "a b"\n"02" "NA" NA\n',
        '# comment\n;donor;note;donor;\n\n02 ;"NA"; NA\n01;007;a b;x;y\n',
    ],
)
def test_metadata_values_remain_text(text, tmp_path):
    obs = join_metadata_text(text, tmp_path)
    assert list(obs) == ["donor", "note"]
    assert list(obs["donor"]) == ["007", "NA"]
    assert list(obs["note"].isna()) == [False, True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cell,donor\n", "needs a header"),
        ("cell,donor\n01,a\n", "lacks the cells '02'"),
        ("cell,donor\n01,a\n02,a\n01,b\n", "repeats the cells '01'"),
        ("cell,donor,age\n01,a\n02,b\n", "different numbers of fields"),
        ("cell,donor\n01,a\n02,b,c\n", "more fields than the header"),
    ],
)
def test_invalid_metadata(text, cause, tmp_path):
    with pytest.raises(DCAError, match=cause):
        join_metadata_text(text, tmp_path)


def normalize_total(counts, total):
    return counts / counts.sum(1, keepdims=True) * total


@pytest.mark.parametrize(
    ("transform", "description"),
    [
        (lambda x: normalize_total(x, 1e6), "per million"),
        (lambda x: np.round(normalize_total(x, 1e6)), "per million"),
        (lambda x: normalize_total(x, 1e4), "normalised to a total of 10000"),
        (lambda x: normalize_total(x, 1e4)[:, :30], "normalised by each cell's depth"),
        (lambda x: np.log1p(normalize_total(x, 1e4)), "log-normalised"),
        (lambda x: np.log2(normalize_total(x, 1e6) + 1), "log-normalised"),
        (lambda x: (x - x.mean(0)) / x.std(0), "scaled"),
    ],
)
def test_normalised_values_are_rejected(transform, description, adata, tmp_path):
    transformed = anndata.AnnData(transform(adata.X.toarray()))
    transformed.raw = adata
    transformed.write_h5ad(path := tmp_path / "transformed.h5ad")
    with pytest.raises(DCAError, match=rf"{description}.*counts in \.raw \(--use-raw"):
        read_counts(path)
    if description != "scaled":
        assert read_counts(path, check_counts=False).shape == transformed.shape


@pytest.mark.parametrize("fraction", [0.1, 1])
def test_estimated_counts_are_accepted(fraction, adata, tmp_path):
    rng, counts = np.random.default_rng(0), adata.X.toarray()
    counts *= np.where(rng.random(counts.shape) < fraction, rng.uniform(0.5, 1.5, counts.shape), 1)
    anndata.AnnData(counts).write_h5ad(tmp_path / "salmon.h5ad")
    np.testing.assert_array_equal(read_counts(tmp_path / "salmon.h5ad").X.toarray(), counts)
