"""A fitted model applied to a data set. All fields are computed in one pass over the counts."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dca.core import Array
from dca.data.blocks import NO_COLUMN, Cells
from dca.data.dataset import Dataset
from dca.errors import DCAError, format_names
from dca.inference.estimation import Estimator
from dca.inference.fields import FIELDS, FieldInputs, OutputRequest
from dca.model.state import ModelState
from dca.options import Options
from dca.postprocessing.posterior import Posterior
from dca.postprocessing.stage import Estimates, Outputs
from dca.preprocessing.genes import Genes, get_gene_indices, select_columns

logger = logging.getLogger(__name__)


class OutputPlan(NamedTuple):
    """What is known about a prediction before training. ``genes`` is as in :class:`Prediction`."""

    dataset: Dataset
    options: Options
    request: OutputRequest
    genes: Array


class FitSummary(NamedTuple):
    """How a saved model fits new data: a table by cell, and plain values for the whole data."""

    table: pd.DataFrame
    values: dict[str, Any]


@dataclass(frozen=True)
class Prediction:
    """``genes`` are the indices in the data set of the output genes.

    ``estimator`` may extend ``model``, which stays as it was saved. ``fit`` is None after a fit.
    """

    model: ModelState
    dataset: Dataset
    request: OutputRequest
    estimator: Estimator
    genes: Array
    fit: FitSummary | None

    @classmethod
    def from_model(cls, model: ModelState, dataset: Dataset, request: OutputRequest) -> Self:
        """Apply a model to the data that it was fitted to."""
        cells = model.preprocessor.transform(dataset)
        genes = select_output_genes(model.preprocessor.genes, dataset, request)
        estimator = Estimator(model.architecture, model.networks, cells, model.stages)
        return cls(model, dataset, request, estimator, genes, None)

    @property
    def cells(self) -> Cells:
        return self.estimator.cells

    @property
    def gene_names(self) -> pd.Index:
        return self.dataset.var.index[self.genes]

    def get_gene_table(self) -> pd.DataFrame:
        """Return the model's gene table for the output genes."""
        indices = self.model.preprocessor.genes.match_names(self.dataset.var.index)[self.genes]
        return self.model.gene_table().iloc[indices].set_axis(self.gene_names)

    def get_width(self, name: str) -> int:
        """Return a field's column count. The shared types have one θ and one π per cell."""
        architecture = self.model.architecture
        if FIELDS[name].kind == "latent":
            return self.model.options.latent_size
        return 1 if architecture.heads.get(name) == "cell" else len(self.genes)

    def iterate_blocks(
        self, names: Collection[str], rows: Array | None = None
    ) -> Iterator[tuple[slice, dict[str, Array]]]:
        """Yield each block's slice of ``rows`` (all cells by default), and its fields."""
        rows = np.arange(len(self.dataset.obs)) if rows is None else rows
        outputs = Outputs.NONE
        for field in map(FIELDS.__getitem__, names):
            outputs |= field.needs
            if self.request.remove_batch and field.kind == "expression":
                outputs |= Outputs.BATCH_FREE_MEAN
        blocks = self.estimator.map_estimates(partial(self._compute_fields, names), rows, outputs)
        for index, values in enumerate(blocks):
            start = index * self.cells.block_size
            yield slice(start, min(start + self.cells.block_size, len(rows))), values

    def collect_fields(self, names: Collection[str], rows: Array | None = None) -> dict[str, Array]:
        """Return the fields as whole arrays."""
        cell_count = len(self.dataset.obs if rows is None else rows)
        arrays = {name: np.empty((cell_count, self.get_width(name)), "f4") for name in names}
        for row_slice, fields in self.iterate_blocks(names, rows):
            for name, values in fields.items():
                arrays[name][row_slice] = values
        return arrays

    def _compute_fields(self, names: Collection[str], estimates: Estimates) -> dict[str, Array]:
        block, fields = estimates.block, {}
        posterior = Posterior(block.counts, estimates.mean, estimates.theta, estimates.dropout)
        inputs = FieldInputs(estimates, posterior, self.model.options.random_state)
        for name in names:
            field = FIELDS[name]
            values = field.compute(inputs)
            if field.kind == "expression" and self.request.remove_batch:
                values = values * (estimates.batch_free_mean / np.maximum(estimates.mean, 1e-30))
            if field.kind != "latent" and values.shape[1] > 1:
                values = select_columns(values, self.cells.columns[self.genes], field.empty_value)
            if not block.total.all():
                values = np.where(block.total[:, None] > 0, values, np.float32(field.empty_value))
            if not np.isfinite(values.max()):
                row = estimates.rows[np.isfinite(values).all(axis=1).argmin()]
                raise DCAError(
                    f"Output {name!r} is NaN or infinite for cell {self.dataset.obs.index[row]!r} "
                    f"(ae_type={self.model.options.ae_type!r})."
                )
            fields[name] = values
        return fields


def select_output_genes(genes: Genes, dataset: Dataset, request: OutputRequest) -> Array:
    """Return the indices in the data set of the requested genes, or of all that are modelled."""
    indices = genes.match_names(dataset.var.index)
    is_known, is_empty = indices >= 0, dataset.totals.genes == 0
    # A gene that was empty in training can be predicted only if it is empty again.
    is_covered = is_known & ((genes.columns[indices] != NO_COLUMN) | is_empty)
    is_available = is_covered & genes.is_modelled[indices]
    if new_count := np.count_nonzero(~is_covered):
        logger.warning(
            "%d genes are new to the model, and are omitted from the results: %s.",
            new_count,
            format_names(dataset.var.index[~is_covered]),
        )
    if request.genes is None:
        return np.flatnonzero(is_available)
    selected = get_gene_indices(request.genes, dataset.var.index)
    if len(unavailable := dataset.var.index[selected[~is_available[selected]]]):
        raise DCAError(f"The model was not fitted to the genes {format_names(unavailable)}.")
    return selected
