"""Sparse count matrices with random access to rows, in memory or in a scratch file."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from dca.core import Array
from dca.errors import DCAError

# Both count non-zero entries, of 8 bytes each.
MEMORY_LIMIT = 2**25
BLOCK_ENTRIES = 2**22

_ENTRY = np.dtype([("column", "i4"), ("value", "f4")])


class Store(Protocol):
    """Float32 counts, without stored zeros or duplicate entries."""

    shape: tuple[int, int]
    indptr: Array

    def read_rows(self, rows: Array) -> sparse.csr_matrix: ...


class MemoryStore:
    """A matrix, or the part of a larger matrix that starts at ``first_row``."""

    def __init__(self, matrix: sparse.csr_matrix, first_row: int = 0) -> None:
        self.matrix, self.shape, self.indptr = matrix, matrix.shape, matrix.indptr
        self.first_row = first_row

    def read_rows(self, rows: Array) -> sparse.csr_matrix:
        return self.matrix[rows - self.first_row]


class RowSubset:
    """Some rows of another store."""

    def __init__(self, store: Store, rows: Array) -> None:
        self.store, self.rows, self.shape = store, rows, (len(rows), store.shape[1])
        self.indptr = np.cumsum(np.append(0, np.diff(store.indptr)[rows]))

    def read_rows(self, rows: Array) -> sparse.csr_matrix:
        return self.store.read_rows(self.rows[rows])


class ScratchFile:
    """An anonymous file, which the operating system removes even if the process is killed."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory or Path(tempfile.gettempdir())
        self.file = tempfile.TemporaryFile(dir=self.directory, buffering=0)  # noqa: SIM115
        self.size = 0
        self._lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def close(self) -> None:
        with self._lock:
            self.file.close()

    def append_array(self, values: Array) -> int:
        """Write the array's bytes, and return their offset."""
        if shutil.disk_usage(self.directory).free < values.nbytes:
            raise DCAError(f"There is no space left in {self.directory} for a scratch file.")
        with self._lock:
            offset = self.file.seek(self.size)
            values.tofile(self.file)
            self.size += values.nbytes
        return offset

    def read_ranges(self, offsets: Iterable[int], lengths: Iterable[int], target: Array) -> None:
        """Fill ``target`` with the concatenation of these byte ranges."""
        buffer, byte_count = target.reshape(-1).view("u1").data, 0
        with self._lock:
            for offset, length in zip(offsets, lengths, strict=True):
                self.file.seek(offset)
                byte_count += self.file.readinto(buffer[byte_count : byte_count + length])
        if byte_count != target.nbytes:
            raise OSError(f"A scratch file in {self.directory} was truncated.")


class DiskStore:
    """Rows in a scratch file. Each row takes one read, whatever the format of the source."""

    def __init__(self, blocks: Iterable[sparse.csr_matrix], scratch: ScratchFile) -> None:
        self.scratch, self.offset = scratch, scratch.size
        row_lengths = [np.zeros(1, "i8")]
        for block in blocks:
            entries = np.empty(block.nnz, _ENTRY)
            entries["column"], entries["value"] = block.indices, block.data
            scratch.append_array(entries)
            row_lengths.append(np.diff(block.indptr))
        self.indptr = np.cumsum(np.concatenate(row_lengths))
        self.shape = (len(self.indptr) - 1, block.shape[1])

    def read_rows(self, rows: Array) -> sparse.csr_matrix:
        starts = self.indptr[rows]
        indptr = np.concatenate([[0], np.cumsum(self.indptr[rows + 1] - starts)])
        run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        offsets = self.offset + starts[run_starts] * _ENTRY.itemsize
        lengths = np.diff(indptr[np.append(run_starts, len(rows))]) * _ENTRY.itemsize
        entries = np.empty(indptr[-1], _ENTRY)
        self.scratch.read_ranges(offsets.tolist(), lengths.tolist(), entries)
        components = (entries["value"].copy(), entries["column"].copy(), indptr)
        return sparse.csr_matrix(components, shape=(len(rows), self.shape[1]))


def to_csr(block: Any) -> sparse.csr_matrix:
    """Convert a dense or sparse block to a store's canonical form, without modifying it."""
    block = block.compute() if hasattr(block, "dask") else block
    if sparse.issparse(block):
        if block.format in ("csr", "csc"):
            # SciPy checks neither, and would access memory out of bounds.
            check_offsets(block.indptr, len(block.indices))
            limit = block.shape[block.format == "csr"]
            if block.nnz and not 0 <= block.indices.min() <= block.indices.max() < limit:
                raise DCAError("The sparse matrix is damaged: an index is out of range.")
        block = block.tocsr()
        components = (block.data.astype("f4", copy=False), block.indices, block.indptr)
        matrix = sparse.csr_matrix(components, shape=block.shape)
        if not (matrix.has_canonical_format and matrix.data.all()):
            matrix = matrix.copy()
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
        return matrix
    block = np.asarray(block)
    indices = np.flatnonzero(block != 0)
    row_starts = np.arange(len(block) + 1) * block.shape[1]
    indptr = np.searchsorted(indices, row_starts)
    columns = indices - np.repeat(row_starts[:-1], np.diff(indptr))
    return sparse.csr_matrix((block.ravel()[indices].astype("f4"), columns, indptr), block.shape)


def check_offsets(indptr: Array, entry_count: int) -> None:
    if indptr[0] != 0 or indptr[-1] > entry_count or (indptr[1:] < indptr[:-1]).any():
        raise DCAError("The sparse matrix is damaged: its indptr is out of order or out of range.")


def collect_blocks(
    blocks: Iterable[Any], scratch_directory: Path | None, memory_limit: int | None = None
) -> Store:
    """Store blocks of rows, in a scratch file if they exceed ``memory_limit`` entries."""
    sparse_blocks = map(to_csr, blocks)
    buffered, capacity = [], MEMORY_LIMIT if memory_limit is None else memory_limit
    for block in sparse_blocks:
        buffered.append(block)
        capacity -= block.nnz
        if capacity < 0:
            return DiskStore(_drain_buffer(buffered, sparse_blocks), ScratchFile(scratch_directory))
    return MemoryStore(sparse.vstack(buffered, format="csr"))


def transpose_store(store: Store, scratch_directory: Path | None) -> Store:
    """Transpose in bounded memory."""
    if isinstance(store, MemoryStore):
        return MemoryStore(store.matrix.T.tocsr())
    scratch = ScratchFile(scratch_directory)
    stripes = [
        DiskStore([store.read_rows(rows).T.tocsr()], scratch)
        for rows in partition_rows(store.indptr, MEMORY_LIMIT)
    ]
    blocks = (
        sparse.hstack([stripe.read_rows(rows) for stripe in stripes], format="csr")
        for rows in partition_rows(sum(stripe.indptr for stripe in stripes))
    )
    return DiskStore(blocks, ScratchFile(scratch_directory))


def partition_rows(indptr: Any, entry_count: int | None = None) -> Iterator[Array]:
    """Yield ranges of consecutive rows that hold about ``entry_count`` entries each."""
    entry_count = entry_count or BLOCK_ENTRIES
    cuts = np.searchsorted(indptr, np.arange(entry_count, indptr[-1], entry_count))
    edges = np.unique([0, *cuts, len(indptr) - 1])
    return map(np.arange, edges[:-1], edges[1:])


def scan_store(store: Store) -> Iterator[tuple[Array, sparse.csr_matrix]]:
    """Yield the row indices and the counts of each block, in order."""
    return ((rows, store.read_rows(rows)) for rows in partition_rows(store.indptr))


def _drain_buffer(buffered: list[Any], remaining: Iterator[Any]) -> Iterator[Any]:
    while buffered:
        yield buffered.pop(0)
    yield from remaining
