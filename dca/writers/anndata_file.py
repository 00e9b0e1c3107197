"""Write a prediction as an AnnData file, one block of cells at a time."""

from pathlib import Path
from typing import Any

import h5py

from dca.analysis.audit import AuditedPrediction
from dca.writers.anndata_layout import AnnDataLayout
from dca.writers.annotations import write_annotations
from dca.writers.hdf5 import create_hdf5


def initialize_group(
    root: Any, prediction: AuditedPrediction, layout: AnnDataLayout
) -> dict[str, Any]:
    """Write the annotations to an HDF5 or zarr group, and return an empty array per field."""
    paths = layout.get_paths(prediction.model.options, prediction.request)
    slots = layout.create_slots(prediction)
    for slot, _, name in (path.partition("/") for path in paths.values() if path != "X"):
        slots[slot].pop(name, None)
    root.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
    write_annotations(root, slots)
    arrays = {}
    for field, path in paths.items():
        shape = (len(prediction.dataset.obs), prediction.get_width(field))
        if isinstance(root, h5py.Group):
            arrays[field] = root.create_dataset(path, shape, "f4")
        else:
            # Denoised values hardly compress.
            storage = {"chunks": (prediction.cells.block_size, shape[1]), "compressors": None}
            arrays[field] = root.create_array(path, shape=shape, dtype="f4", **storage)
        arrays[field].attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    return arrays


def write_h5ad(path: Path, prediction: AuditedPrediction, layout: AnnDataLayout) -> None:
    with create_hdf5(path) as file:
        arrays = initialize_group(file, prediction, layout)
        for row_slice, fields in prediction.iterate_blocks(list(arrays)):
            for name, values in fields.items():
                arrays[name][row_slice] = values
