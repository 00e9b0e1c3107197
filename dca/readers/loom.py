"""Loom files: an HDF5 matrix of genes × cells, with attributes for its rows and columns."""

import html
from pathlib import Path
from typing import Any

import pandas as pd

from dca.data.dataset import Dataset, create_annotation_frame, create_store, get_layer, number_names
from dca.data.store import transpose_store

CELL_NAME_KEYS = ("CellID", "obs_names", "cell_id", "Barcode", "colnames")
GENE_NAME_KEYS = ("Gene", "var_names", "gene_name", "rownames", "Accession")


def is_loom_file(file: Any) -> bool:
    return "row_attrs" in file and "matrix" in file


def read_loom(file: Any, layer: str | None, scratch_directory: Path | None) -> Dataset:
    layers = dict(file.get("layers", {}))
    matrix = file["matrix"] if layer is None else get_layer(layers, layer)
    gene_count, cell_count = matrix.shape
    return Dataset(
        transpose_store(create_store(matrix, scratch_directory), scratch_directory),
        _read_attributes(file["col_attrs"], CELL_NAME_KEYS, "cell", cell_count),
        _read_attributes(file["row_attrs"], GENE_NAME_KEYS, "gene", gene_count),
        alternatives={f"the layer {name!r} (--layer)": value for name, value in layers.items()},
    )


def _read_attributes(group: Any, name_keys: tuple[str, ...], kind: str, size: int) -> pd.DataFrame:
    columns = {}
    for key, values in group.items():
        if getattr(values, "shape", None) not in ((size,), (size, 1)):
            continue
        if values.dtype.kind in "SO":
            # Before version 3, non-ASCII text was written as XML character references.
            strings = values.asstr("utf-8")[:].ravel()
            columns[key] = [html.unescape(item) if "&#" in item else item for item in strings]
        else:
            columns[key] = values[:].ravel()
    key = next((key for key in name_keys if key in columns), None)
    if key is None:
        return number_names(kind, size).assign(**columns)
    return create_annotation_frame(list(map(str, columns.pop(key)))).assign(**columns)
