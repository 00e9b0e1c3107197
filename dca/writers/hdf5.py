"""HDF5 results, marked so that a later run can distinguish them from the user's files."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from dca.core import Weights, write_atomically

SIGNATURE_ATTRIBUTE = "dca-signature"
WEIGHTS_NAME = "weights.hdf5"


@contextmanager
def create_hdf5(path: Path) -> Iterator[h5py.File]:
    with write_atomically(path, is_hdf5_result) as temporary, h5py.File(temporary, "w") as file:
        yield file
        file.attrs[SIGNATURE_ATTRIBUTE] = _compute_signature(file)


def write_weights(directory: Path, weights: Weights) -> None:
    with create_hdf5(directory / WEIGHTS_NAME) as file:
        for name, values in weights.items():
            file[name.replace(".", "/")] = values


def is_hdf5_result(path: Path) -> bool:
    """``write_h5ad`` drops the attribute, and adding an element in place invalidates it."""
    with h5py.File(path, "r") as file:
        return bool(file.attrs[SIGNATURE_ATTRIBUTE] == _compute_signature(file))


def _compute_signature(file: h5py.File) -> str:
    names: list[str] = []
    file.visit(names.append)
    return hashlib.sha256(repr(sorted(names)).encode()).hexdigest()
