"""Simulated counts for the benchmarks, in each format that DCA reads."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import scipy.io
from anndata import AnnData

from dca.simulate import simulate


def simulate_cells(cell_count: int, gene_count: int, batch_count: int = 1) -> AnnData:
    """Simulate cells of 20 types, in random order."""
    depth = 600 if gene_count <= 1000 else 3000
    return simulate(
        cell_count, gene_count, groups=20, depth=depth, theta=5, n_batches=batch_count, truth=False
    )


def simulate_sorted_cells(cell_count: int, gene_count: int, batch_count: int = 1) -> AnnData:
    """Simulate cells sorted by type, which is the worst case for streaming."""
    adata = simulate_cells(cell_count, gene_count, batch_count)
    return adata[np.argsort(adata.obs["group"], kind="stable")].copy()


def write_table(adata: AnnData, path: Path) -> Path:
    file: IO[str]
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        print("", *adata.obs_names, sep=",", file=file)
        for gene, row in zip(adata.var_names, adata.X.T.tocsr().astype(int), strict=True):
            print(gene, ",".join(map(str, row.toarray()[0].tolist())), sep=",", file=file)
    return path


def _write_10x_directory(adata: AnnData, path: Path) -> None:
    path.mkdir()
    scipy.io.mmwrite(path / "matrix.mtx", adata.X.T.astype("i4"))
    (path / "barcodes.tsv").write_text("\n".join(adata.obs_names))
    (path / "genes.tsv").write_text("\n".join(f"{name}\t{name}" for name in adata.var_names))


def _write_10x_hdf5(adata: AnnData, path: Path) -> None:
    with h5py.File(path, "w") as file:
        for name in ("data", "indices", "indptr"):
            values = getattr(adata.X, name).astype("i4")
            file.create_dataset(f"genome/{name}", data=values, compression="gzip")
        file["genome/barcodes"] = list(adata.obs_names)
        file["genome/genes"] = file["genome/gene_names"] = list(adata.var_names)


def _write_loom(adata: AnnData, path: Path) -> None:
    with h5py.File(path, "w") as file:
        matrix = file.create_dataset(
            "matrix", adata.shape[::-1], "f4", chunks=(64, 64), compression=2
        )
        for start in range(0, adata.n_obs, 1024):
            matrix[:, start : start + 1024] = adata.X[start : start + 1024].toarray().T
        file["row_attrs/Gene"] = list(adata.var_names)
        file["col_attrs/CellID"] = list(adata.obs_names)


WRITERS: dict[str, Callable[[AnnData, Path], Any]] = {
    "h5ad": AnnData.write_h5ad,
    "zarr": AnnData.write_zarr,
    "csv": write_table,
    "csv.gz": write_table,
    "10x": _write_10x_directory,
    "h5": _write_10x_hdf5,
    "loom": _write_loom,
}
