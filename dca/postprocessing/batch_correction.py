"""The stage that fits each batch's effect separately in each cluster of cells.

One factor per batch and gene spreads an effect in one cell type over all types. This stage moves it
back, so that the output agrees with the counts in each combination of batch and cluster.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dca.core import Array, create_generator
from dca.options import Options
from dca.postprocessing.clusters import encode_sample
from dca.postprocessing.ratio_table import RatioTable, sum_by_level
from dca.postprocessing.stage import ArrayReader, Estimates, EstimateSource
from dca.preprocessing.preprocessor import Preprocessor


@dataclass(frozen=True)
class BatchCorrection:
    table: RatioTable

    @classmethod
    def fit(
        cls, source: EstimateSource, rows: Array, options: Options, preprocessor: Preprocessor
    ) -> Self | None:
        cells = source.cells
        if not options.correct_residuals or cells.batch_count == 1:
            return None
        rng = create_generator(options.random_state, "batch correction")
        rows, latent = encode_sample(source, rows, rng)
        table = RatioTable.create_neutral(latent, cells.batch_count, cells.column_count, rng)
        sums = sum_by_level(source, rows, table.get_membership(latent, cells.batch[rows]), rng)
        return cls(replace(table, ratios=sums.fit_ratios(cells.batch_count)))

    @classmethod
    def from_arrays(
        cls, read_array: ArrayReader, options: Options, preprocessor: Preprocessor
    ) -> Self | None:
        shape = (preprocessor.covariates.batch_count, preprocessor.genes.column_count)
        if not options.correct_residuals or shape[0] == 1:
            return None
        return cls(RatioTable.from_arrays(read_array, "by_batch", options.latent_size, shape))

    def to_arrays(self) -> dict[str, Array]:
        return self.table.to_arrays("by_batch")

    def apply(self, estimates: Estimates) -> Estimates:
        if estimates.mean is None:
            return estimates
        mean = self.table.scale_mean(estimates, estimates.mean, estimates.block.batch)
        return replace(estimates, mean=mean)

    def add_batches(self, source: EstimateSource, rows: Array, rng: np.random.Generator) -> Self:
        """Fit the ratios of the source's further batches, whose cells are ``rows``."""
        cells, known = source.cells, self.table.ratios
        shape = (cells.batch_count * len(self.table.clusters.centroids), cells.column_count)
        table = replace(self.table, ratios=np.ones(shape, "f4"))
        if len(rows):
            rows, latent = encode_sample(source, rows, rng)
            sums = sum_by_level(source, rows, table.get_membership(latent, cells.batch[rows]), rng)
            table = replace(table, ratios=sums.fit_ratios(None))
        table.ratios[: len(known)] = known
        return type(self)(table)
