"""Fit the input transforms on the training data, and apply them to any data set."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dca import io
from dca.core import Array, create_generator, sample_rows
from dca.data.blocks import NO_COLUMN, Cells, GeneTables
from dca.data.dataset import Dataset
from dca.data.outliers import find_inlier_rows
from dca.errors import DCAError, format_names
from dca.options import Options
from dca.preprocessing.batch_effects import fit_batch_effects
from dca.preprocessing.covariates import CovariateKeys, Covariates, get_numbers
from dca.preprocessing.genes import Genes, select_variable_genes

logger = logging.getLogger(__name__)

MIN_CELLS = 3
TEST_FRACTION = 0.1
NO_KEYS = CovariateKeys()
# The genes of new data must account for this fraction of the training data's molecules.
MIN_OVERLAP = 0.8


@dataclass(frozen=True)
class Preprocessor:
    """The genes, size factors, covariates and z-scores of a fit."""

    genes: Genes
    depth: io.DepthScale
    covariates: Covariates
    tables: GeneTables

    @classmethod
    def fit(
        cls,
        dataset: Dataset,
        options: Options,
        keys: CovariateKeys = NO_KEYS,
        required_genes: Array | None = None,
    ) -> Self:
        """``required_genes`` are the indices of genes to model besides the most variable."""
        inliers = dataset.select_rows(rows := find_fitted_rows(dataset, options))
        totals = inliers.totals
        cell_count, gene_count = map(np.count_nonzero, totals)
        if cell_count < MIN_CELLS or gene_count < 2:
            raise DCAError(
                f"DCA needs at least {MIN_CELLS} cells and 2 genes with counts, and the data has "
                f"{cell_count} and {gene_count}."
            )
        covariates, depths = Covariates.fit(dataset.obs, keys, rows), totals.cells
        if keys.size_factor_key is None:
            depth, omitted_total = io.DepthScale.fit(inliers, options), 0.0
        elif not options.normalize_per_cell or options.normtype != Options.normtype:
            raise DCAError("size_factor_key replaces normtype and normalize_per_cell; omit those.")
        else:
            depths = _get_size_factors(inliers, keys.size_factor_key)
            depth = io.DepthScale.from_size_factors(depths, totals.cells)
            depths = depths * depth.molecules_per_unit
            omitted_total = max(float(np.maximum(depths - totals.cells, 0).sum()), 0.1)
        size_factors = depth.compute_size_factors(inliers.counts, depths)
        moments = log_moments = io.compute_gene_moments(inliers, size_factors, options.log1p)

        is_input = np.ones(len(dataset.var), bool)
        if 0 < options.genes < len(is_input):
            if not options.log1p:
                log_moments = io.compute_gene_moments(inliers, size_factors, True)
            is_input = select_variable_genes(log_moments, options.genes)
        is_modelled = is_input.copy()
        if required_genes is not None:
            is_modelled[required_genes] = True
        # A gene that occurs only in excluded cells still needs a column.
        gene_totals = np.where(totals.genes > 0, totals.genes, 0.1 * (dataset.totals.genes > 0))
        genes = Genes(dataset.var.index.astype(str), gene_totals, is_modelled, omitted_total)

        center, inverse_scale = io.compute_standardization(moments, options.scale)
        center = np.tile(genes.map_to_columns(center), (covariates.batch_count, 1))
        inverse_scale = genes.map_to_columns(inverse_scale * is_input)
        slopes = np.zeros((len(keys.continuous_keys), genes.column_count), "f4")
        tables = GeneTables(center, inverse_scale, np.zeros_like(center), slopes, slopes)
        fitted = cls(genes, depth, covariates, tables)
        if covariates.batch_count + len(slopes) == 1:
            return fitted
        cells, rows = fitted.transform(dataset), split_cells(dataset, options)[0]
        rng = create_generator(options.random_state, "batches")
        return replace(fitted, tables=fit_batch_effects(cells, rows, options, rng))

    def transform(self, dataset: Dataset) -> Cells:
        """Match the genes by name, and encode the size factors and the covariates."""
        gene_indices = self.genes.match_names(dataset.var.index)
        is_present = np.isin(np.arange(len(self.genes.names)), gene_indices)
        overlap = self._compute_overlap(is_present)
        columns = np.where(gene_indices >= 0, self.genes.columns[gene_indices], NO_COLUMN)
        sums = dataset.sum_genes(columns != NO_COLUMN)
        depth, totals, omitted = self.depth, sums / overlap, None
        depths = totals
        if (key := self.covariates.keys.size_factor_key) is not None:
            depths = _get_size_factors(dataset, key) * depth.molecules_per_unit * (sums > 0)
            omitted = np.maximum(depths - totals, 0).astype("f4")
            totals = totals + omitted
        if depth.gene_level is not None:
            gene_level = np.where(columns != NO_COLUMN, depth.gene_level[gene_indices], np.nan)
            depth = replace(depth, gene_level=gene_level)
        # A missing gene enters the network as its mean, not as zero counts.
        inverse_scale = self.tables.inverse_scale * self.genes.map_to_columns(is_present)
        return Cells(
            dataset.counts,
            columns,
            self.tables._replace(inverse_scale=inverse_scale),
            depth.compute_size_factors(dataset.counts, depths),
            totals.astype("f4"),
            self.covariates.encode_batches(dataset.obs),
            self.covariates.encode_continuous(dataset.obs),
            self.covariates.encode_conditions(dataset.obs),
            omitted,
        )

    def _compute_overlap(self, is_present: Array) -> float:
        """Return the fraction of the training data's molecules whose genes are present."""
        genes = self.genes
        is_missing = ~is_present & (genes.totals > 0)
        if not is_missing.any():
            return 1.0
        overlap = 1 - genes.totals[is_missing].sum() / genes.totals.sum()
        message = (
            f"The data lacks {is_missing.sum()} of the model's {np.count_nonzero(genes.totals)} "
            f"genes, which held {1 - overlap:.0%} of its counts: "
            f"{format_names(genes.names[is_missing])}."
        )
        if overlap < MIN_OVERLAP or is_present[genes.has_own_column].mean() < 0.5:
            remedy_message = "Are the genes named the same way? Otherwise, fit a new model."
            raise DCAError(f"{message} {remedy_message}")
        logger.warning("%s", message)
        return float(overlap)


def _get_size_factors(dataset: Dataset, key: str) -> Array:
    values = get_numbers(dataset.obs, key)
    if (is_invalid := (values <= 0) & (dataset.totals.cells > 0)).any():
        raise DCAError(
            f"size_factor_key={key!r} must be positive, and not a logarithm. It is not positive "
            f"for the cells {format_names(dataset.obs.index[is_invalid])}."
        )
    return values


def find_fitted_rows(dataset: Dataset, options: Options) -> Array:
    """Return the rows that the fit may use. The other rows only get an output."""
    rows = find_inlier_rows(dataset) if options.exclude_outliers else np.zeros(0, int)
    return rows if len(rows) >= MIN_CELLS else np.flatnonzero(dataset.totals.cells)


def split_cells(dataset: Dataset, options: Options) -> tuple[Array, Array]:
    """Return the rows of the training cells and of the test cells."""
    rows = find_fitted_rows(dataset, options)
    test_count = max(1, int(TEST_FRACTION * len(rows))) if options.test_split else 0
    test_rows = sample_rows(rows, test_count, create_generator(options.random_state, "test cells"))
    return np.setdiff1d(rows, test_rows, assume_unique=True), test_rows
