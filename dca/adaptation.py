"""Adapt a saved model's prediction to new data. ``docs/new_data.md`` describes the steps."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dca.analysis.audit import AuditedPrediction, find_audited_rows
from dca.analysis.fit_score import CellFit, check_explained, measure_fit
from dca.analysis.metrics import measure_gain
from dca.core import Array, create_generator, sample_groups, sample_rows
from dca.data.dataset import Dataset
from dca.data.store import collect_blocks, scan_store
from dca.errors import DCAError
from dca.fitting import fit_estimator
from dca.inference.batch_mapping import map_batches, map_conditions
from dca.inference.estimation import Adaptation, Estimator
from dca.inference.prediction import FitSummary, Prediction
from dca.model.state import ModelState
from dca.options import Options
from dca.preprocessing.decomposition import SparseInputs
from dca.training.checkpoint import compute_digest

logger = logging.getLogger(__name__)

# While novel cells are searched for, a new batch changes a gene by at most this factor.
MAX_BATCH_FACTOR = 4.0
# A group fits poorly if the audit's measure exceeds this multiple of the training data's
# 90th percentile, so that a model that is poor on all data is left as it is.
SEVERITY_RATIO = 2.0
# A network cannot learn a smaller group. Below this score, its cells keep most of their counts.
MIN_GROUP_SIZE, MAX_ISOLATED_SCORE = 10, 0.2
# The local fit uses at most this many of the cells that fit poorly, and as many of the others.
MAX_FITTED_CELLS = 20_000
GAIN_ENTRIES, MIN_GAIN_CELLS = 2**21, 500
# The options that define the input and the output. The local fit has defaults for the others.
SHARED_OPTIONS = ("ae_type", "normalize_per_cell", "normtype", "log1p", "scale", "random_state")


def describe_training_fit(prediction: AuditedPrediction) -> dict[str, Any]:
    """Return the baseline against which the fit of new data is judged."""
    severities = prediction.audit.comparisons["cluster"].compute_severities()
    by_cell = severities.reindex(prediction.audit.clusters, fill_value=0)
    return {
        "audit_severity": float(by_cell.quantile(0.9)),
        "data_digest": compute_digest(*prediction.dataset.totals),
    }


def is_training_data(model: ModelState, dataset: Dataset) -> bool:
    return bool(model.summary.get("data_digest") == compute_digest(*dataset.totals))


def adapt_prediction(prediction: Prediction) -> Prediction:
    """Map new batches, score the cells, and replace the output of those that fit poorly."""
    model, dataset, cells = prediction.model, prediction.dataset, prediction.cells
    rng = create_generator(model.options.random_state, "adaptation")
    rows = find_audited_rows(prediction)
    estimator = map_batches(model, prediction.estimator, rows, MAX_BATCH_FACTOR)
    fit = measure_fit(model, estimator, rows)
    check_explained(model, estimator, dataset.totals.genes, fit)
    if new_batch_count := cells.batch_count - model.preprocessor.covariates.batch_count:
        logger.info("Mapping %d new batches into the latent space.", new_batch_count)
        estimator = map_batches(model, prediction.estimator, rows[~fit.is_novel[rows]])
        # A disagreement that the batch effects explain needs no further fit.
        fit = measure_fit(model, estimator, rows, fit.score)
    mapped_model = model
    if prediction.request.remove_batch and model.preprocessor.covariates.keeps_condition:
        mapped_model, estimator = map_conditions(model, dataset, estimator, rows)

    prediction = replace(prediction, estimator=estimator)
    is_refitted, is_isolated = _select_poor_cells(prediction, fit)
    values: dict[str, Any] = {
        "novel_cells": int(fit.is_novel.sum()),
        "adapted_cells": int((is_refitted | is_isolated).sum()),
        "new_batches": new_batch_count,
    }
    with suppress(DCAError):
        size = max(GAIN_ENTRIES // cells.column_count, MIN_GAIN_CELLS)
        values["held_out_gain"] = measure_gain(prediction, sample_rows(rows, size, rng), rng)
    if (fit.is_novel & (fit.group_size >= MIN_GROUP_SIZE)).any() or is_isolated.any():
        message = "%d cells are unlike any that the model was fitted to. See dca_is_novel."
        logger.warning(message, values["novel_cells"])
    if values["adapted_cells"]:
        message = "The model fits %d cells poorly, so their output is adapted to the new data."
        logger.warning(message, values["adapted_cells"])
        rows = np.sort(rows[sample_groups(is_refitted[rows], MAX_FITTED_CELLS, rng)])
        local = _fit_locally(mapped_model, prediction, rows) if is_refitted.any() else None
        estimator = replace(estimator, adaptation=Adaptation(local, is_refitted, is_isolated))
    table = pd.DataFrame(
        {"dca_fit_score": fit.score, "dca_is_novel": fit.is_novel}, dataset.obs.index
    )
    return replace(prediction, estimator=estimator, fit=FitSummary(table, values))


def _select_poor_cells(prediction: Prediction, fit: CellFit) -> tuple[Array, Array]:
    """Return the masks of :class:`Adaptation`."""
    summary = prediction.model.summary
    is_new = not is_training_data(prediction.model, prediction.dataset)
    is_large = fit.group_size >= MIN_GROUP_SIZE
    # Formats 1 and 2 store no baseline, so only a novel group shows that the data has changed.
    baseline = summary.get("audit_severity", 0 if (is_large & fit.is_novel).any() else np.inf)
    limit = max(SEVERITY_RATIO * baseline, 1)
    is_refitted = is_large & (fit.severity > np.where(fit.is_novel, 1, limit))
    is_new &= not prediction.request.is_latent_only
    return is_refitted & is_new, ~is_large & (fit.score < MAX_ISOLATED_SCORE) & is_new


def _fit_locally(model: ModelState, prediction: Prediction, rows: Array) -> Estimator:
    """Fit a network with the model's columns and batch effects, and the new data's z-scores."""
    shared = {name: getattr(model.options, name) for name in SHARED_OPTIONS}
    options = Options(**shared, network_count=1, thinning="off", integrate=False)
    # Training reads rows at random, which the source may do slowly.
    dataset, preprocessor = prediction.dataset.select_rows(rows), model.preprocessor
    store = collect_blocks((block for _, block in scan_store(dataset.counts)), None)
    cells, rows = replace(prediction.cells.select_rows(rows), store=store), np.arange(len(rows))
    if options.scale:
        mean, deviation = SparseInputs.from_cells(cells, rows, options).compute_moments()
        inverse_scale = cells.tables.inverse_scale
        tables = cells.tables._replace(
            center=cells.tables.center + mean / np.where(inverse_scale > 0, inverse_scale, 1),
            inverse_scale=inverse_scale / np.maximum(deviation, 0.3),
        )
        cells = replace(cells, tables=tables)
    genes = preprocessor.genes
    indices, totals = genes.match_names(dataset.var.index), np.zeros(len(genes.names))
    totals[indices[indices >= 0]] = dataset.totals.genes[indices >= 0]
    omitted_total = 0.0 if cells.omitted is None else float(cells.omitted.sum()) + 0.1
    genes = replace(genes, totals=(totals + 0.1) * (genes.totals > 0), omitted_total=omitted_total)
    covariates = preprocessor.covariates
    covariates = (
        covariates if prediction.request.remove_batch else replace(covariates, conditions=())
    )
    preprocessor = replace(preprocessor, genes=genes, covariates=covariates)
    local = fit_estimator(cells, rows, rows[:0], options, preprocessor)[0]
    return replace(local, cells=replace(prediction.cells, tables=cells.tables))
