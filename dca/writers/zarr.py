"""Write a prediction as an AnnData zarr store, which several machines can fill concurrently."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dca.analysis.audit import AuditedPrediction
from dca.core import get_thread_limit, limit_threads, run_jobs, write_atomically
from dca.data.dataset import Dataset
from dca.data.store import MemoryStore
from dca.errors import DCAError
from dca.inference.prediction import Prediction
from dca.writers.anndata_file import initialize_group
from dca.writers.anndata_layout import AnnDataLayout

BLOCKS_PER_JOB = 16


def write_zarr(
    path: Path, prediction: AuditedPrediction, layout: AnnDataLayout, client: Any
) -> None:
    """Each job writes whole chunks, so a job can run again if its worker is lost."""
    dataset, block_size = prediction.dataset, prediction.cells.block_size
    with write_atomically(path, lambda _: False) as target:
        # Every anndata release reads format 2.
        root = zarr.open_group(target, mode="w", zarr_format=2)
        arrays = initialize_group(root, prediction, layout)
        paths = {name: target.resolve() / array.path for name, array in arrays.items()}
        obs = dataset.obs.iloc[:, :0].reset_index(drop=True)
        shared = (
            replace(prediction, dataset=Dataset(dataset.counts, obs, dataset.var), fit=None),
            paths,
        )
        rows, step = range(len(dataset.obs)), block_size * BLOCKS_PER_JOB
        jobs = (rows[start : start + step] for start in rows[::step])
        for _, outcome in run_jobs(_write_rows, shared, jobs, client):
            if isinstance(outcome, OSError | MemoryError | DCAError):
                raise outcome
            if outcome is not None:
                raise DCAError(f"A block of cells failed: {outcome!r}") from outcome


def _write_rows(shared: tuple[Prediction, dict[str, Path]], row_range: range) -> None:
    (prediction, paths), rows = shared, np.array(row_range)
    store = MemoryStore(prediction.cells.store.read_rows(rows), first_row=row_range.start)
    estimator = replace(prediction.estimator, cells=replace(prediction.cells, store=store))
    prediction = replace(prediction, estimator=estimator)
    with limit_threads(get_thread_limit()):
        fields = prediction.collect_fields(list(paths), rows)
    for name, path in paths.items():
        zarr.open_array(path, mode="r+")[row_range.start : row_range.stop] = fields[name]
