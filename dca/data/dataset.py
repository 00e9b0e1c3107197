"""Counts with their names and annotations, independent of the source format."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from dca.core import Array
from dca.data import store
from dca.errors import DCAError, format_names

logger = logging.getLogger(__name__)

MAX_CELLS, MAX_GENES = 10**8, 5 * 10**6
# In ``DataFrame.attrs``, so that it also reaches an AnnData from ``read_counts``.
NUMBERED_KEY = "dca_has_numbered_names"


class Totals(NamedTuple):
    cells: Array
    genes: Array


@dataclass(frozen=True)
class Dataset:
    """Cells × genes counts.

    ``read_annotations`` returns an AnnData's ``obsm``, ``uns`` and similar slots. ``alternatives``
    holds the source's other matrices, keyed by a description of how to select them. ``name_files``
    are the further input files that supplied the names.
    """

    counts: store.Store
    obs: pd.DataFrame
    var: pd.DataFrame
    read_annotations: Callable[[], dict[str, Any]] = dict
    alternatives: Mapping[str, Any] = field(default_factory=dict)
    is_denoised: bool = False
    name_files: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        name_counts = (len(self.obs), len(self.var))
        if self.counts.shape != name_counts:
            raise DCAError(
                "The matrix has {} cells and {} genes, but there are names for {} cells and {} "
                "genes.".format(*self.counts.shape, *name_counts)
            )

    @cached_property
    def totals(self) -> Totals:
        totals = Totals(np.zeros(len(self.obs)), np.zeros(len(self.var)))
        for rows, block in store.scan_store(self.counts):
            block = block.astype("f8", copy=False)
            totals.cells[rows] = block @ np.ones(block.shape[1])
            totals.genes[:] += np.ones(block.shape[0]) @ block
        return totals

    def sum_genes(self, gene_mask: Array) -> Array:
        """Return each cell's total over the genes in ``gene_mask``."""
        if not self.totals.genes[~gene_mask].any():
            return self.totals.cells
        weights = gene_mask.astype("f8")
        return np.concatenate([block @ weights for _, block in store.scan_store(self.counts)])

    def select_rows(self, rows: Array) -> "Dataset":
        """Return the counts and ``obs`` of these sorted rows, without copying the counts."""
        if len(rows) == len(self.obs):
            return self
        return Dataset(store.RowSubset(self.counts, rows), self.obs.iloc[rows], self.var)

    def read_matrix(self) -> sparse.csr_matrix:
        return self.counts.read_rows(np.arange(len(self.obs)))


def create_annotation_frame(names: Any) -> pd.DataFrame:
    """Return an ``obs`` or ``var`` table with these names and no columns."""
    return pd.DataFrame(index=pd.Index(names, dtype=object))


def number_names(kind: str, count: int) -> pd.DataFrame:
    """Return an ``obs`` or ``var`` table for a file without such names."""
    logger.warning("The input has no %s names, so they are numbered.", kind)
    frame = create_annotation_frame([f"{kind}{index + 1}" for index in range(count)])
    frame.attrs[NUMBERED_KEY] = True
    return frame


def check_shape(cell_count: int, gene_count: int) -> None:
    if cell_count > MAX_CELLS or gene_count > MAX_GENES:
        raise DCAError(
            f"The matrix is {cell_count:,} × {gene_count:,}, and the limits are {MAX_CELLS:,} "
            f"cells and {MAX_GENES:,} genes."
        )


def get_layer(layers: Mapping[str, Any], name: str) -> Any:
    if name not in layers:
        layer_names = format_names(layers, 20) or "none"
        raise DCAError(f"There is no layer {name!r}. The layers are: {layer_names}.")
    return layers[name]


def create_store(matrix: Any, scratch_directory: Path | None) -> store.Store:
    """Copy the rows of a dense or sparse matrix, in memory or in a file, into a store."""
    if matrix is None or len(matrix.shape) != 2 or 0 in matrix.shape:
        raise DCAError("The count matrix is empty.")
    if np.dtype(matrix.dtype).kind not in "biuf":
        raise DCAError(f"The count matrix holds {matrix.dtype} values, not numbers.")
    check_shape(max(matrix.shape), min(matrix.shape))
    if sparse.issparse(matrix):
        return store.MemoryStore(store.to_csr(matrix))
    if getattr(matrix, "format", None) == "csc":
        gene_blocks = (matrix[:, part].T for part in _partition_axis(matrix, axis=1))
        by_gene = store.collect_blocks(gene_blocks, scratch_directory)
        return store.transpose_store(by_gene, scratch_directory)
    blocks = (matrix[part] for part in _partition_axis(matrix, axis=0))
    # A matrix that the caller holds dense in memory also fits there in sparse form.
    memory_limit = matrix.size if isinstance(matrix, np.ndarray) else None
    return store.collect_blocks(blocks, scratch_directory, memory_limit)


def _partition_axis(matrix: Any, axis: int) -> Iterator[slice]:
    if hasattr(matrix, "group"):
        store.check_offsets(indptr := matrix.group["indptr"][:], matrix.group["data"].shape[0])
        ranges = store.partition_rows(indptr)
        return (slice(int(rows[0]), int(rows[-1]) + 1) for rows in ranges)
    step = max(1, store.BLOCK_ENTRIES // matrix.shape[1 - axis])
    # Reading whole chunks avoids decompressing each chunk repeatedly.
    chunk_size = (getattr(matrix, "chunks", None) or (1, 1))[axis]
    if isinstance(chunk_size, int) and chunk_size <= 16 * step:
        step = max(1, step // chunk_size) * chunk_size
    return (slice(start, start + step) for start in range(0, matrix.shape[axis], step))
