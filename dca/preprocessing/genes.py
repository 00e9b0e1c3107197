"""The mapping from genes to the network's columns, and gene selection."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dca.core import Array
from dca.data.blocks import NO_COLUMN
from dca.errors import DCAError, format_names
from dca.io import GeneMoments


@dataclass(frozen=True)
class Genes:
    """The genes of the training data.

    Each modelled gene with counts has its own column. The other genes with counts share one last
    column, so that the columns sum to a cell's total. That column also holds the ``omitted_total``,
    the molecules of the genes that were cut from the data beforehand.
    """

    names: pd.Index
    totals: Array
    is_modelled: Array
    omitted_total: float = 0.0

    @property
    def has_own_column(self) -> Array:
        return np.asarray(self.is_modelled & (self.totals > 0))

    @property
    def columns(self) -> Array:
        has_own = self.has_own_column
        columns = np.where(has_own, np.cumsum(has_own) - 1, has_own.sum())
        return np.where(self.totals > 0, columns, NO_COLUMN).astype("i4")

    @property
    def column_count(self) -> int:
        return int(self.has_own_column.sum() if self.omitted_total else self.columns.max()) + 1

    @property
    def column_totals(self) -> Array:
        has_counts = self.totals > 0
        totals = np.bincount(self.columns[has_counts], self.totals[has_counts], self.column_count)
        totals[-1] += self.omitted_total
        return totals

    def map_to_columns(self, gene_values: Array) -> Array:
        """Convert one value per gene to one per column, with 0 for the shared column."""
        values = gene_values[self.has_own_column].astype("f4")
        return np.pad(values, (0, self.column_count - len(values)))

    def match_names(self, names: pd.Index) -> Array:
        """Return each name's index among these genes, or -1. Duplicates are paired in order."""
        return np.asarray(_number_duplicates(self.names).get_indexer(_number_duplicates(names)))


def select_columns(values: Array, columns: Array, fill_value: float = 0.0) -> Array:
    """Index the last axis, with ``fill_value`` for ``NO_COLUMN``."""
    if np.array_equal(columns, np.arange(values.shape[-1])):
        return values
    selected = values.take(columns, axis=-1)
    selected[..., columns == NO_COLUMN] = fill_value
    return selected


def get_gene_indices(requested_genes: Sequence[str], names: pd.Index) -> Array:
    """Return the indices in ``names`` of the requested genes, in the requested order."""
    requested = [requested_genes] if isinstance(requested_genes, str) else requested_genes
    unique_genes = list(dict.fromkeys(map(str, requested)))
    if not unique_genes:
        raise DCAError("The list of genes is empty.")
    indices, missing = names.astype(str).get_indexer_non_unique(unique_genes)
    if len(missing):
        raise DCAError(
            f"{len(missing)} of the {len(unique_genes)} listed genes are not in the data: "
            f"{format_names(unique_genes[index] for index in missing)}."
        )
    return np.asarray(indices)


def select_variable_genes(log_moments: GeneMoments, gene_count: int) -> Array:
    """Return a mask of the genes whose variance most exceeds that of genes with a similar mean."""
    order = np.flatnonzero(log_moments.mean > 0)
    order = order[np.argsort(log_moments.mean[order], kind="stable")]
    variance = pd.Series(log_moments.variance[order])
    trend = variance.rolling(max(25, len(order) // 50), center=True, min_periods=1).median()
    is_selected = np.zeros(len(log_moments.mean), bool)
    is_selected[order[np.argsort((trend - variance).to_numpy(), kind="stable")[:gene_count]]] = True
    return is_selected


def _number_duplicates(names: pd.Index) -> pd.MultiIndex:
    strings = pd.Series(names.astype(str))
    return pd.MultiIndex.from_arrays([strings, strings.groupby(strings).cumcount()])
