"""10x Genomics HDF5 files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from h5py import Group
from scipy import sparse

from dca.core import Array
from dca.data.dataset import Dataset, create_annotation_frame
from dca.data.store import check_offsets, collect_blocks, partition_rows, to_csr
from dca.errors import DCAError, format_names

GENE_EXPRESSION = "Gene Expression"


def find_matrix_groups(file: Any) -> list[str]:
    return [key for key, item in file.items() if isinstance(item, Group) and "barcodes" in item]


def read_hdf5(file: Any, genome: str | None, scratch_directory: Path | None) -> Dataset:
    """Read version 2, which has a group per genome, or version 3, which has a genome per gene."""
    group_names = find_matrix_groups(file)
    if "matrix" in group_names:
        group, features = file["matrix"], file["matrix/features"]
        names, ids = _read_strings(features["name"]), _read_strings(features["id"])
        mask = select_genes(_read_strings(features["feature_type"]))
        if genome is not None:
            genomes = _read_strings(features["genome"])
            mask &= genomes == _select_genome(genome, sorted(set(genomes[mask])))
    else:
        group = file[_select_genome(genome, group_names)]
        names, ids = _read_strings(group["gene_names"]), _read_strings(group["genes"])
        mask = np.ones(len(names), bool)

    def read_blocks() -> Iterator[sparse.csr_matrix]:
        indptr = group["indptr"][:].astype("i8")
        check_offsets(indptr, len(group["data"]))
        for rows in partition_rows(indptr):
            offsets = indptr[rows[0] : rows[-1] + 2]
            entries = slice(offsets[0], offsets[-1])
            components = (group["data"][entries], group["indices"][entries], offsets - offsets[0])
            block = to_csr(sparse.csr_matrix(components, shape=(len(rows), len(names))))
            yield block if mask.all() else block[:, mask]

    obs = create_annotation_frame(_read_strings(group["barcodes"]))
    var = pd.DataFrame({"gene_ids": ids}, create_annotation_frame(names).index)[mask]
    return Dataset(collect_blocks(read_blocks(), scratch_directory), obs, var)


def _select_genome(genome: str | None, genomes: list[str]) -> str:
    if genome is None and len(genomes) == 1:
        return genomes[0]
    if genome not in genomes:
        raise DCAError(f"The genomes are {format_names(genomes)}. Select one with --genome.")
    return genome


def select_genes(feature_types: Array) -> Array:
    """Return the mask of the gene expression features."""
    mask = np.asarray(feature_types == GENE_EXPRESSION)
    if not mask.any():
        type_names = format_names(sorted(set(feature_types)))
        raise DCAError(f"There are no {GENE_EXPRESSION} features, only {type_names}.")
    return mask


def _read_strings(dataset: Any) -> Array:
    return np.asarray(dataset.asstr("utf-8")[:])
