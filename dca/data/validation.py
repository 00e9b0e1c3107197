"""Reject matrices that are not raw counts, and name the likely transformation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dca.core import Array
from dca.data.dataset import Dataset
from dca.data.store import scan_store, to_csr
from dca.errors import DCAError

MAX_COUNT = 1e12
# log2 of 30 million, an upper bound for any log-transformed expression level.
MAX_LOG_VALUE = 25.0
SAMPLE_CELLS, SAMPLE_VALUES = 200, 10_000
MIN_DENSE_VALUES, MIN_DENSE_CELLS = 500, 20
EDGE_RATIO = 20
INVERSES: dict[str, Callable[[Array], Array]] = {
    "like logarithms, log2(1 + x)": lambda values: np.exp2(values) - 1,
    "like logarithms, log10(1 + x)": lambda values: 10**values - 1,
    "log-normalised, as log(1 + x)": np.expm1,
    "like square roots": np.square,
}
BARCODE_PATTERN = r"[ACGT]{8}"
GENE_ID_PATTERN = r"^(?:ENS[A-Z]*G|WBGene|FBgn)\d{7}"


def check_values(dataset: Dataset, check_counts: bool) -> None:
    """Reject negative, missing and infinite values, and with ``check_counts`` normalised ones."""
    fractional, integer_count, value_count, maximum = None, 0, 0, 0.0
    for rows, block in scan_store(dataset.counts):
        values = block.data
        is_valid = (values >= 0) & (values <= MAX_COUNT)
        if not is_valid.all():
            raise DCAError(_describe_invalid_entry(dataset, rows, block, int(is_valid.argmin())))
        is_integer = values == np.rint(values)
        if fractional is None and not is_integer.all():
            fractional = rows, block, int(is_integer.argmin())
        integer_count += int(np.count_nonzero(is_integer))
        value_count, maximum = value_count + len(values), max(maximum, values.max(initial=0))
    if not value_count:
        raise DCAError("Every count is zero.")
    if not check_counts:
        return
    kind, totals = None, dataset.totals.cells[dataset.totals.cells > 0]
    if fractional and dataset.is_denoised:
        kind = "denoised by DCA already"
    elif np.allclose(totals, 1e6, rtol=0.01):
        # These values may have been rounded to integers.
        kind = "normalised per million (CPM or TPM)"
    elif fractional:
        kind = _detect_transformation(totals, fractional[1], integer_count / value_count, maximum)
        if not kind and _is_dense(dataset, integer_count, value_count):
            kind = "denoised or imputed, with hardly any zeros or whole numbers"
    if not kind:
        _check_edge_cells(dataset)
    if kind:
        example = f": {_describe_entry(dataset, *fractional)}" if fractional else ""
        raise DCAError(
            f"The values look {kind}, not like raw counts{example}. "
            f"{_suggest_alternative(dataset.alternatives)}If they are counts, use "
            "--nocheckcounts (check_counts=False in Python)."
        )


def check_orientation(
    cells: pd.Index, genes: pd.Index, is_transposed: bool, cell_heading: str | None
) -> None:
    """Reject a table whose axes are swapped. ``cell_heading`` says that its rows are cells."""

    def matches_pattern(names: pd.Index, pattern: str) -> bool:
        return bool(np.mean(names[:1000].str.contains(pattern)) > 0.8)

    if matches_pattern(genes, BARCODE_PATTERN) and not matches_pattern(cells, BARCODE_PATTERN):
        problem = f"The gene names are cell barcodes, such as {genes[0]!r}."
    elif matches_pattern(cells, GENE_ID_PATTERN) and not matches_pattern(genes, GENE_ID_PATTERN):
        problem = f"The cell names are gene IDs, such as {cells[0]!r}."
    elif (
        cell_heading
        and not is_transposed
        and not (matches_pattern(cells, BARCODE_PATTERN) or matches_pattern(genes, GENE_ID_PATTERN))
    ):
        problem = f"The first column is named {cell_heading!r}. If it lists genes, rename it."
    else:
        return
    remedy = "Leave out -t (transpose)" if is_transposed else "Add -t (transpose=True)"
    raise DCAError(f"{problem} {remedy}: the rows are {'genes' if is_transposed else 'cells'}.")


def _check_edge_cells(dataset: Dataset) -> None:
    """Reject a column of gene lengths or totals, by any name, before or after a table's cells."""
    totals, sizes = dataset.totals.cells, np.diff(dataset.counts.indptr)
    gene_count = np.count_nonzero(dataset.totals.genes)
    if len(totals) < 10 or gene_count < 20 or np.median(sizes) > 0.9 * gene_count:
        return
    for row in (0, len(totals) - 1):
        if sizes[row] == gene_count and totals[row] > EDGE_RATIO * np.quantile(totals, 0.9):
            raise DCAError(
                f"{dataset.obs.index[row]!r} looks like an annotation of the genes, not a cell: it "
                f"has no zeros, and a total of {totals[row]:g}. Remove it or, if it is a cell, use "
                "--nocheckcounts (check_counts=False in Python)."
            )


def _describe_entry(dataset: Dataset, rows: Array, block: sparse.csr_matrix, index: int) -> str:
    cell = dataset.obs.index[rows[np.searchsorted(block.indptr, index, side="right") - 1]]
    gene = dataset.var.index[block.indices[index]]
    return f"cell {cell!r}, gene {gene!r} is {block.data[index]:g}"


def _describe_invalid_entry(dataset: Dataset, rows: Array, block: Any, index: int) -> str:
    value, entry = block.data[index], _describe_entry(dataset, rows, block, index)
    if not np.isfinite(value):
        return f"A value is {'missing' if np.isnan(value) else 'infinite'}: {entry}."
    if value > 0:
        return f"A value is above the limit of {MAX_COUNT:g}: {entry}."
    hint = "The values look scaled or centred. " if np.mean(block.data < 0) > 0.1 else ""
    hint += _suggest_alternative(dataset.alternatives)
    return f"Counts cannot be negative: {entry}. {hint}".strip()


def _is_dense(dataset: Dataset, integer_count: int, value_count: int) -> bool:
    """Estimated counts have zeros wherever a gene has no reads."""
    cell_count, gene_count = map(np.count_nonzero, dataset.totals)
    is_dense = value_count > max(0.95 * cell_count * gene_count, MIN_DENSE_VALUES)
    return bool(is_dense and integer_count < 0.05 * value_count and cell_count >= MIN_DENSE_CELLS)


def _detect_transformation(
    totals: Array, block: sparse.csr_matrix, integer_fraction: float, maximum: float
) -> str | None:
    """Describe the transformation that gave fractional values. None means estimated counts."""
    if len(totals) > 1 and totals.std() < 0.01 * totals.mean():
        return f"normalised to a total of {totals.mean():.6g} for each cell"
    values = block.data[block.data != np.rint(block.data)][:SAMPLE_VALUES].astype("f8")
    for description, invert in INVERSES.items():
        # Beyond this count, the rounding of a stored value hides whether it was an integer.
        counts = invert(values[values < MAX_LOG_VALUE])
        counts = counts[counts < 50]
        if len(np.unique(counts)) > 3 and np.mean(abs(counts - np.rint(counts)) < 0.02) > 0.95:
            return description
    if integer_fraction > 0.5:
        return None
    # Counts scaled per cell remain multiples of the cell's minimum, even after gene filtering.
    block = block[np.flatnonzero(np.diff(block.indptr))[:SAMPLE_CELLS]]
    minima = np.minimum.reduceat(block.data, block.indptr[:-1])
    ratios = block.data / np.repeat(minima, np.diff(block.indptr))
    ratios = ratios[(ratios > 1) & (ratios < 100)]
    # 12 is a multiple of every minimum count up to 4.
    rounding_errors = np.abs(12 * ratios - np.rint(12 * ratios))
    are_multiples = len(ratios) > 20 and np.mean(rounding_errors < 0.01) > 0.8
    if are_multiples and len(np.unique(minima)) > len(minima) / 2:
        return "normalised by each cell's depth"
    return "log-normalised" if maximum < MAX_LOG_VALUE else None


def _suggest_alternative(alternatives: Mapping[str, Any]) -> str:
    """Return a sentence that names the first alternative matrix with counts, or ``""``."""
    for description, matrix in alternatives.items():
        if np.dtype(matrix.dtype).kind not in "iuf":
            continue
        is_backed_csc = getattr(matrix, "format", None) == "csc" and not sparse.issparse(matrix)
        values = to_csr(matrix[:, :SAMPLE_CELLS] if is_backed_csc else matrix[:SAMPLE_CELLS]).data
        if len(values) and ((values > 0) & (values == np.rint(values))).all():
            return f"There are counts in {description}. "
    return ""
