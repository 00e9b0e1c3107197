"""Extend a model to the batches of new data, without changing the network or the known batches."""

import math
from dataclasses import replace

import numpy as np

from dca import io
from dca.core import Array, create_generator, sample_groups
from dca.data.blocks import Cells
from dca.data.dataset import Dataset
from dca.errors import DCAError, format_names
from dca.inference.estimation import Estimator
from dca.model.state import ModelState
from dca.postprocessing.alignment import Alignment
from dca.postprocessing.batch_correction import BatchCorrection
from dca.postprocessing.clusters import compute_exposure
from dca.postprocessing.condition_effect import ConditionEffect
from dca.postprocessing.integration import Integration
from dca.postprocessing.stage import Estimates
from dca.preprocessing.batch_effects import PRIOR_MOLECULES, sample_each_batch
from dca.preprocessing.covariates import get_labels
from dca.preprocessing.decomposition import create_indicator

ITERATION_COUNT = 3
SAMPLE_ENTRIES, MIN_CELLS_PER_BATCH = 2**22, 300


def register_batches(model: ModelState, dataset: Dataset) -> ModelState:
    """Add the data's unknown batches to the preprocessor, with no effect so far."""
    preprocessor = model.preprocessor
    covariates, tables = preprocessor.covariates.add_batches(dataset.obs), preprocessor.tables
    if not (added_count := covariates.batch_count - preprocessor.covariates.batch_count):
        return model
    tables = tables._replace(
        center=np.pad(tables.center, {0: (0, added_count)}, "mean"),
        log_batch_effect=np.pad(tables.log_batch_effect, {0: (0, added_count)}),
    )
    return replace(model, preprocessor=replace(preprocessor, covariates=covariates, tables=tables))


def map_batches(
    model: ModelState, estimator: Estimator, rows: Array, max_factor: float | None = None
) -> Estimator:
    """Fit the effects of the batches that ``model`` lacks, on those of ``rows`` that have one.

    With a ``max_factor``, the effects are limited, so that they cannot hide a new cell type.
    """
    cells, known_count = estimator.cells, model.preprocessor.covariates.batch_count
    if cells.batch_count == known_count:
        return estimator
    rows = rows[cells.batch[rows] >= known_count]
    rng = create_generator(model.options.random_state, "new batches")
    sample = sample_each_batch(cells, rows, rng)
    size = max(SAMPLE_ENTRIES // (cells.column_count * cells.batch_count), MIN_CELLS_PER_BATCH)
    cells = _fit_tables(
        model, cells, sample[sample_groups(cells.batch[sample], size, rng)], max_factor
    )
    estimator = replace(estimator, cells=cells, stages=())
    for stage in model.stages:
        if isinstance(stage, Alignment | Integration):
            stage = stage.add_batches(estimator, sample)
        elif isinstance(stage, BatchCorrection):
            stage = stage.add_batches(estimator, rows[:0] if max_factor else rows, rng)
        estimator = replace(estimator, stages=(*estimator.stages, stage))
    return estimator


def map_conditions(
    model: ModelState, dataset: Dataset, estimator: Estimator, rows: Array
) -> tuple[ModelState, Estimator]:
    """Measure the condition's effect on new batches, whose effect may differ from the stored one.

    Returns a model whose covariates describe the returned estimator.
    """
    covariates, cells = model.preprocessor.covariates, estimator.cells
    labels = get_labels(dataset.obs, str(covariates.keys.condition_key))
    is_known = cells.condition >= 0
    if is_known.all() and (labels.nunique() == 1 or cells.batch_count == covariates.batch_count):
        return model, estimator
    if labels.nunique() == 1:
        raise DCAError(
            f"The model was not fitted to the condition {format_names(labels.unique())}, and "
            "without a second condition the data cannot separate its effect from the batch's."
        )
    covariates = covariates.fit_conditions(dataset.obs)
    model = replace(model, preprocessor=replace(model.preprocessor, covariates=covariates))
    cells = replace(cells, condition=covariates.encode_conditions(dataset.obs))
    stages = tuple(stage for stage in estimator.stages if not isinstance(stage, ConditionEffect))
    estimator = replace(estimator, cells=cells, stages=stages)
    effect = ConditionEffect.fit(estimator, rows, model.options, model.preprocessor)
    return model, replace(estimator, stages=(*stages, *filter(None, [effect])))


def _fit_tables(model: ModelState, cells: Cells, rows: Array, max_factor: float | None) -> Cells:
    """Compare the counts with the network's own output, which allows for each cell's type."""
    initial, limit = cells.tables, math.log(max_factor or math.inf)
    sizes = np.bincount(cells.batch[rows], minlength=cells.batch_count)[:, None].clip(1)
    is_present = np.isin(np.arange(cells.column_count), cells.columns)

    def sum_block(estimates: Estimates) -> Array:
        block, exposure = estimates.block, compute_exposure(estimates)
        exposure = exposure * (block.total / (estimates.mean.sum(axis=1) + 1e-30))[:, None]
        with_effect, without_effect = (
            io.normalize_values(np, values, block.size_factor[:, None], model.options.log1p)
            for values in (exposure, exposure / np.exp(cells.tables.log_batch_effect[block.batch]))
        )
        by_batch = create_indicator(block.batch, cells.batch_count)
        return np.array(
            [by_batch @ v for v in (block.counts, exposure, with_effect - without_effect)]
        )

    def sum_batches() -> Array:
        source = Estimator(model.architecture, model.networks[:1], cells)
        return np.asarray(sum(source.map_estimates(sum_block, rows, source.exposure_outputs)))

    for _ in range(ITERATION_COUNT if len(rows) else 0):
        observed, expected, _ = sum_batches()
        log_factor = cells.tables.log_batch_effect
        expected /= np.exp(log_factor)
        fitted = np.log((observed + PRIOR_MOLECULES) / (expected + PRIOR_MOLECULES))
        is_fitted = observed.any(axis=1, keepdims=True) & is_present
        log_factor = np.where(is_fitted, fitted.clip(-limit, limit), log_factor).astype("f4")
        cells = replace(cells, tables=cells.tables._replace(log_batch_effect=log_factor))
        # The shift follows from the factors, so it needs a pass with the updated ones.
        center = (initial.center + sum_batches()[2] / sizes).astype("f4")
        cells = replace(cells, tables=cells.tables._replace(center=center))
    return cells
