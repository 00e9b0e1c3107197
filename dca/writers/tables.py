"""Write a prediction as the tab-separated tables of the original DCA."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from dca.core import get_thread_limit
from dca.inference.fields import FIELDS, OutputRequest
from dca.inference.prediction import Prediction
from dca.options import Options
from dca.writers import tsv


def get_table_fields(options: Options, request: OutputRequest) -> list[str]:
    """Return the fields that are written as genes × cells."""
    optional_fields = request.get_optional_fields(options.model_type, with_parameters=True)
    return list(dict.fromkeys(["mean", "normalized", request.output, *optional_fields]))


def describe_tables(options: Options, request: OutputRequest, has_batches: bool) -> dict[str, str]:
    """Return a description for each file name."""
    files = {}
    for field in map(FIELDS.__getitem__, get_table_fields(options, request)):
        files[field.table_name] = f"genes × cells: {field.description}"
        if has_batches and field.kind == "expression":
            effect = "removed" if request.remove_batch else "kept"
            files[field.table_name] += f"; batch effect {effect}"
    if options.model_type.dispersion == "gene":
        files[FIELDS["dispersion"].table_name] = "the dispersion θ of each gene"
    latent, batch_note = FIELDS["latent"], "; batch effect removed" if has_batches else ""
    return files | {latent.table_name: f"cells × neurons: {latent.description}{batch_note}"}


def write_tables(directory: Path, prediction: Prediction) -> None:
    options = prediction.model.options
    cells, genes = list(prediction.dataset.obs.index), list(prediction.gene_names)
    names = get_table_fields(options, prediction.request)
    writers = {name: tsv.TransposingWriter(directory) for name in names}
    with (directory / FIELDS["latent"].table_name).open("wb") as latent_file:
        for row_slice, fields in prediction.iterate_blocks([*names, "latent"]):
            tsv.write_rows(latent_file, cells[row_slice], fields["latent"])
            for name, writer in writers.items():
                writer.add_block(np.broadcast_to(fields[name], (len(fields[name]), len(genes))))

    def write_field(name: str) -> None:
        # The original writes θ and π without a header.
        header = None if FIELDS[name].kind == "parameter" else cells
        writers[name].write_table(directory / FIELDS[name].table_name, genes, header)

    pool = ThreadPoolExecutor(get_thread_limit() or None)
    try:
        list(pool.map(write_field, names))
    finally:
        # After an interrupt, this stops the writers at their next read.
        for writer in writers.values():
            writer.close()
        pool.shutdown(cancel_futures=True)
    if options.model_type.dispersion == "gene":
        dispersion = prediction.get_gene_table()[["dispersion"]]
        write_frame(directory / FIELDS["dispersion"].table_name, dispersion, None)


def write_frame(path: Path, frame: pd.DataFrame, index_label: str | None) -> None:
    """Write a header unless ``index_label`` is None."""
    with path.open("wb") as file:
        if index_label is not None:
            tsv.write_header(file, [index_label, *frame.columns])
        tsv.write_rows(file, list(frame.index), frame.to_numpy())


def write_records(path: Path, frame: pd.DataFrame) -> None:
    """Write text and number columns. Six significant digits preserve small p-values."""
    texts = frame.select_dtypes(exclude=["number", "bool"]).astype(str).map(tsv.escape_formula)
    frame.assign(**texts).to_csv(
        path, sep="\t", index=False, na_rep="NA", float_format="%.6g", lineterminator="\n"
    )
