"""The command's destination: which files it writes, and the checks that precede them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from dca.analysis import correlation
from dca.analysis.audit import AuditedPrediction
from dca.analysis.differential_expression import (
    StudyDesign,
    compare_conditions,
    select_testable_groups,
)
from dca.cli.output_directory import OutputDirectory
from dca.core import resources
from dca.errors import format_names
from dca.inference.fields import FIELDS, OutputRequest
from dca.inference.prediction import OutputPlan
from dca.model.serialization import write_model
from dca.options import Options
from dca.pipeline import Destination, cluster_study
from dca.preprocessing.covariates import get_labels
from dca.preprocessing.genes import get_gene_indices
from dca.writers import hdf5, tables, tsv
from dca.writers.anndata_layout import AnnDataLayout

logger = logging.getLogger(__name__)

GENES_NAME, CORRELATIONS_NAME = "genes.tsv", "correlations.tsv"
DE_NAME, CLUSTERS_NAME = "differential_expression.tsv", "clusters.tsv"
MODEL_NAME, REPORT_NAME = "model.dca", "report.html"
FIT_NAME = "cells.tsv"
SEARCH_NAME, TENSORBOARD_NAME = "hyperopt_results", "tb"
OPTIONAL_FILES = {
    FIT_NAME: "how well the model fits each cell, and whether the cell is novel",
    CORRELATIONS_NAME: "genes × genes: correlations that account for uncertainty",
    REPORT_NAME: "an assessment of the result",
    SEARCH_NAME: "the best options, and a table of the trials",
    hdf5.WEIGHTS_NAME: "the first network's best weights, by layer",
    TENSORBOARD_NAME: "the losses and the rate at each evaluation, for TensorBoard",
}


@dataclass(frozen=True)
class DirectoryDestination:
    """Writes to the staging directory. ``optional_files`` are keys of ``OPTIONAL_FILES``."""

    directory: OutputDirectory
    file_format: str
    layout: AnnDataLayout
    optional_files: Sequence[str]
    correlated_genes: Sequence[str] | None
    input_paths: Sequence[Path]
    client: Any
    study: StudyDesign | None = None

    def get_main_name(self, request: OutputRequest) -> str:
        """Return the name of the file with the denoised values."""
        is_table = self.file_format == "tsv"
        return FIELDS[request.output].table_name if is_table else f"denoised.{self.file_format}"

    def describe_files(
        self, options: Options, request: OutputRequest, has_batches: bool
    ) -> dict[str, str]:
        if self.file_format == "tsv":
            files = tables.describe_tables(options, request, has_batches)
        else:
            paths = self.layout.get_paths(options, request)
            locations = (f"{name} in {path}" for name, path in paths.items())
            description = f"AnnData: {', '.join(locations)}"
            if has_batches:
                scope = "and from X" if request.remove_batch else "alone"
                description += f"; batch effect removed from the latent space {scope}"
            files = {self.get_main_name(request): description}
        if self.study:
            files[DE_NAME] = "PyDESeq2's test of {!r} against {!r}".format(*self.study.contrast)
            if request.label_key is None:
                files[CLUSTERS_NAME] = f"each cell's group in {DE_NAME}"
        return files | {
            GENES_NAME: "each gene's evidence of structure, from 0 to 1, and its F ratio",
            MODEL_NAME: "the fitted model, for --model and dca.api.load_model",
            **{name: OPTIONAL_FILES[name] for name in self.optional_files},
        }

    def check_output(self, plan: OutputPlan) -> None:
        dataset, options, request, genes = plan
        if self.correlated_genes is not None:
            OutputRequest("posterior").check_model(options.ae_type, False)
            indices = get_gene_indices(self.correlated_genes, dataset.var.index)
            correlation.check_gene_count(len(indices))
        if self.study and request.label_key is not None:
            select_testable_groups(self.study, get_labels(dataset.obs, request.label_key))
        names = self.describe_files(options, request, False)
        self.directory.check_inputs(names, [*self.input_paths, *dataset.name_files])
        if self.file_format != "tsv":
            self._create_file_destination(request).check_output(plan)
            return
        table_count = len(tables.get_table_fields(options, request))
        value_count = len(dataset.obs) * (table_count * len(genes) + max(options.hidden_size))
        remedy_message = "--format h5ad, --genes or --denoisesubset needs less."
        resources.check_disk(self.directory.path, value_count * tsv.BYTES_PER_VALUE, remedy_message)

    def write_prediction(self, prediction: AuditedPrediction) -> dict[str, Any]:
        """Return the summaries of the audit and the fit, for ``run.json``."""
        staging, model, dataset = self.directory.staging, prediction.model, prediction.dataset
        table_names = [*prediction.gene_names, *(self.correlated_genes or ())]
        if self.file_format == "tsv":
            tables.write_tables(staging, prediction)
            table_names += list(dataset.obs.index)
        else:
            self._create_file_destination(prediction.request).write_prediction(prediction)
        gene_table = prediction.get_gene_table()[["evidence", "f_ratio"]]
        tables.write_frame(staging / GENES_NAME, gene_table, "gene")
        if prediction.fit:
            tables.write_records(staging / FIT_NAME, prediction.fit.table.reset_index(names="cell"))
            table_names += list(dataset.obs.index)
        write_model(staging / MODEL_NAME, model)
        if self.correlated_genes is not None:
            frame = correlation.compute_correlations(prediction, self.correlated_genes)
            tables.write_frame(staging / CORRELATIONS_NAME, frame, "")
        if self.study:
            table_names += self._write_differential_expression(prediction, self.study)
        if REPORT_NAME in self.optional_files:
            from dca.report import write_report

            write_report(staging / REPORT_NAME, prediction)
        if hdf5.WEIGHTS_NAME in self.optional_files:
            hdf5.write_weights(staging, model.weights)
        unique_names = dict.fromkeys(map(str, table_names))
        if escaped := [name for name in unique_names if tsv.escape_formula(name) != name]:
            logger.warning(
                "In the tables, %d names have an apostrophe as a prefix, so that a spreadsheet "
                "does not evaluate them as formulas: %s.",
                len(escaped),
                format_names(escaped),
            )
        record = {"audit": prediction.audit.summarize()}
        return record | ({"fit": prediction.fit.values} if prediction.fit else {})

    def _write_differential_expression(
        self, prediction: AuditedPrediction, study: StudyDesign
    ) -> list[str]:
        """Return the names in the tables."""
        model, dataset, frames = prediction.model, prediction.dataset, {}
        if (label_key := prediction.request.label_key) is not None:
            groups = get_labels(dataset.obs, label_key)
        else:
            latent = prediction.collect_fields(["latent"])["latent"] if model.batch_key else None
            groups = cluster_study(dataset, study, latent, model.options.random_state)
            frames[CLUSTERS_NAME] = pd.DataFrame({"cell": dataset.obs.index, "group": groups})
        frames[DE_NAME] = compare_conditions(dataset, study, groups)
        for name, frame in frames.items():
            tables.write_records(self.directory.staging / name, frame)
        texts = (frame.select_dtypes(exclude="number") for frame in frames.values())
        return [name for frame in texts for column in frame for name in frame[column].unique()]

    def _create_file_destination(self, request: OutputRequest) -> Destination[None]:
        # A run from a table to tables does not need anndata, which is slow to import.
        from dca.writers.destinations import FileDestination

        path = self.directory.staging / self.get_main_name(request)
        return FileDestination(path, self.layout, self.client)
