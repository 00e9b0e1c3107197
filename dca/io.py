"""Load count matrices, and normalise them for the network."""

import codecs
import logging
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import h5py
import numpy as np
from scipy import sparse

from dca.core import Array, Ops, Tensor
from dca.data.dataset import Dataset, create_store
from dca.data.store import Store, scan_store
from dca.data.validation import check_values
from dca.errors import DCAError, translate_read_errors
from dca.options import Options
from dca.readers import archive, loom, matrix_market, table, tenx
from dca.readers.compression import open_bytes

if TYPE_CHECKING:
    from anndata import AnnData

logger = logging.getLogger(__name__)

# What h5py and zarr raise for missing members, invalid metadata and corrupt chunks.
_CONTAINER_ERRORS = (LookupError, RuntimeError, TypeError, ValueError)
_UNSUPPORTED_FORMATS = {
    rb"X\n\0\0|RD[XA]\d\n|A\n[23]\n": "The file holds R data. Export the counts in 10x format.",
    rb"\xd0\xcf\x11\xe0": "The file is a workbook, such as .xls. Save the table as CSV.",
    rb"(?i)\s*<(!doctype|html|\?xml)": "The file is an HTML or XML page. Download the data again.",
    rb"version https://git-lfs": "The file is a Git LFS pointer. Run git lfs pull.",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "The file is zstd, 7z or RAR data. Unpack it first.",
    rb"PAR1\x15|ARROW1|\x93NUMPY|\x80[\x02-\x05]|%PDF|MATLAB \d|BAM\x01": (
        "The file is Parquet, Arrow, NumPy, pickle, PDF, MATLAB or BAM data. Save it as h5ad."
    ),
}
# A function that reads the source, and the errors by which its library reports a damaged file.
type _Reader = tuple[Callable[[], Dataset], tuple[type[Exception], ...]]


@dataclass(frozen=True)
class Source:
    """A file or directory, and which of its matrices to read. Workers read a shared one too."""

    path: Path
    transpose: bool = False
    layer: str | None = None
    use_raw: bool = False
    genome: str | None = None
    is_shared: bool = False


def read_counts(
    path: str | os.PathLike[str],
    *,
    transpose: bool = False,
    layer: str | None = None,
    use_raw: bool = False,
    genome: str | None = None,
    check_counts: bool = True,
) -> "AnnData":
    """Read and validate a count matrix in any supported format.

    Parameters
    ----------
    path
        A text table, a Matrix Market file or its directory, a 10x HDF5, h5ad, h5mu or loom file,
        a zarr store, or an archive. The format is detected from the content; see ``docs/files.md``.
    transpose
        Whether the rows of a table or a bare Matrix Market file are cells instead of genes.
        The other formats define their orientation, and ignore this.
    layer
        The layer to read from h5ad, zarr or loom input, instead of the main matrix.
    use_raw
        Whether to read ``.raw`` from h5ad or zarr input.
    genome
        The genome to read from a 10x HDF5 file. Required for a version 2 file with several.
    check_counts
        Whether to reject values that look normalised, log-transformed or denoised. Negative,
        missing and infinite values are always rejected.

    Returns
    -------
    anndata.AnnData
        Cells × genes, with float32 CSR counts in ``X`` and the input's annotations.

    Raises
    ------
    dca.errors.DCAError
        If the input is unreadable or invalid, or an option does not apply to its format.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     path = Path(directory, "counts.csv")
    ...     _ = path.write_text("gene,a,b,c\\nActb,5,0,2\\nCd3e,0,1,3\\n")
    ...     adata = read_counts(path)
    >>> adata.shape, list(adata.var_names)
    ((3, 2), ['Actb', 'Cd3e'])
    """
    from anndata import AnnData

    dataset = load_dataset(Source(Path(path), transpose, layer, use_raw, genome), check_counts)
    return AnnData(dataset.read_matrix(), dataset.obs, dataset.var, **dataset.read_annotations())


def load_dataset(
    source: Source, check_counts: bool, scratch_directory: Path | None = None
) -> Dataset:
    """Read and validate the counts. Large ones are stored in a file in ``scratch_directory``."""
    with ExitStack() as stack:
        with translate_read_errors(source.path, *archive.PARSE_ERRORS):
            unpacked, signature = source, _read_signature(source.path)
            if archive.is_archive(signature) and not h5py.is_hdf5(source.path):
                directory = TemporaryDirectory(dir=scratch_directory, ignore_cleanup_errors=True)
                path = archive.unpack_archive(
                    source.path, signature, Path(stack.enter_context(directory))
                )
                unpacked = replace(source, path=path, is_shared=False)
            read_dataset, parse_errors = _select_reader(unpacked, check_counts, scratch_directory)
        with translate_read_errors(source.path, *parse_errors):
            dataset = read_dataset()
            # The temporary files will be deleted.
            annotations = dataset.read_annotations() if unpacked is not source else None
        read_annotations = translate_read_errors(source.path, *parse_errors)(
            dataset.read_annotations
        )
        dataset = replace(
            dataset, read_annotations=read_annotations if annotations is None else annotations.copy
        )
        logger.info("Read %d cells and %d genes.", *dataset.counts.shape)
        check_values(dataset, check_counts)
    return dataset


def _read_signature(path: Path) -> bytes:
    """A pipe can be read only once, so it has none, and is assumed to be a table."""
    if not path.is_file():
        return b""
    with open_bytes(path) as file:
        return file.read(512)


def _select_reader(source: Source, check_counts: bool, scratch_directory: Path | None) -> _Reader:
    path = source.path
    if any((path / name).exists() for name in ("zarr.json", ".zgroup")):
        return partial(_read_zarr, source, check_counts, scratch_directory), _CONTAINER_ERRORS
    if path.is_dir():
        _check_selectors(source, "A matrix directory")
        return partial(matrix_market.read_directory, path), matrix_market.PARSE_ERRORS
    if path.is_file() and h5py.is_hdf5(path):
        return partial(_read_hdf5, source, scratch_directory), _CONTAINER_ERRORS
    signature = _read_signature(path).removeprefix(codecs.BOM_UTF8)
    if signature.lower().startswith(matrix_market.BANNER):
        _check_selectors(source, "A Matrix Market file")
        read_matrix = partial(matrix_market.read_matrix_market, path, source.transpose)
        return read_matrix, matrix_market.PARSE_ERRORS
    for pattern, message in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, signature):
            raise DCAError(message)
    if archive.is_archive(signature):
        raise DCAError("The archive holds another archive. Unpack it first.")
    _check_selectors(source, "A table")
    return partial(table.read_table, path, source.transpose, scratch_directory), table.PARSE_ERRORS


def _read_zarr(source: Source, check_counts: bool, scratch_directory: Path | None) -> Dataset:
    from dca.readers import anndata, zarr

    def open_store(matrix: Any) -> Store:
        zarr.check_chunks(matrix, check_counts)
        if source.is_shared:
            return zarr.ZarrStore(source.path, matrix)
        return create_store(matrix, scratch_directory)

    _check_selectors(source, "A zarr store", "layer", "use_raw")
    return anndata.read_group(
        zarr.open_group(source.path), source.layer, source.use_raw, open_store
    )


def _check_filters(name: str, item: Any) -> None:
    if isinstance(item, h5py.Dataset):
        properties = item.id.get_create_plist()
        for number, *_ in map(properties.get_filter, range(properties.get_nfilters())):
            if not h5py.h5z.filter_avail(number):
                raise DCAError(
                    f"{name} needs the HDF5 filter {number}. Set HDF5_PLUGIN_PATH, "
                    "import hdf5plugin first, or save the file with gzip compression."
                )


def _read_hdf5(source: Source, scratch_directory: Path | None) -> Dataset:
    # The file stays open while it is referenced, because annotations are read on demand.
    file = h5py.File(source.path, "r")
    file.visititems(_check_filters)
    if loom.is_loom_file(file):
        _check_selectors(source, "A loom file", "layer")
        return loom.read_loom(file, source.layer, scratch_directory)
    if "obs" not in file and tenx.find_matrix_groups(file):
        _check_selectors(source, "A 10x file", "genome")
        return tenx.read_hdf5(file, source.genome, scratch_directory)
    from dca.readers.anndata import read_group

    _check_selectors(source, "An h5ad file", "layer", "use_raw")
    store_factory = partial(create_store, scratch_directory=scratch_directory)
    return read_group(file, source.layer, source.use_raw, store_factory)


def _check_selectors(source: Source, format_name: str, *supported: str) -> None:
    for option in ("layer", "use_raw", "genome"):
        if getattr(source, option) and option not in supported:
            raise DCAError(f"{format_name} has nothing for --{option.replace('_', '-')} to select.")


@dataclass(frozen=True)
class DepthScale:
    """Converts a cell's counts to its size factor, for the training cells and for new cells.

    A cell's depth is its total or, given ``gene_level``, the median ratio of its positive counts to
    their genes' levels (DESeq). The size factor is depth / ``reference``, or 1 if that is 0.
    With the user's size factors, ``molecules_per_unit`` converts those to totals over all genes.
    """

    reference: float
    gene_level: Array | None = None
    molecules_per_unit: float = 1.0

    @classmethod
    def from_size_factors(cls, values: Array, totals: Array) -> "DepthScale":
        """Values that are at least the cells' totals are taken as totals over all genes."""
        ratios = totals / values
        scale = 1.0 if ratios.max() <= 1 + 1e-6 else 2 * float(np.quantile(ratios, 0.999))
        median = float(np.median(values))
        # Size factors around 1 are used as they are.
        return cls(scale if 0.5 <= median <= 2 else scale * median, None, scale)

    @classmethod
    def fit(cls, dataset: Dataset, options: Options) -> "DepthScale":
        if not options.normalize_per_cell:
            return cls(0.0)
        has_counts = dataset.totals.cells > 0
        if options.normtype == "zheng":
            return cls(float(np.median(dataset.totals.cells[has_counts])))
        log_sums = sum(
            np.bincount(block.indices, np.log(block.data), block.shape[1])
            for _, block in scan_store(dataset.counts)
        )
        gene_level = np.exp(log_sums / has_counts.sum())
        depths = _compute_median_ratios(dataset.counts, gene_level)
        return cls(float(np.median(depths[has_counts])), gene_level)

    def compute_size_factors(self, counts: Store, totals: Array) -> Array:
        if not self.reference:
            return np.ones(len(totals), "f4")
        level = self.gene_level
        depths = totals if level is None else _compute_median_ratios(counts, level)
        return np.asarray(depths / self.reference, "f4")


def _compute_median_ratios(counts: Store, gene_level: Array) -> Array:
    """Return each cell's median of count / level, ignoring genes whose level is NaN."""
    medians = np.zeros(counts.shape[0])
    for rows, block in scan_store(counts):
        ratios_by_cell = np.split(block.data / gene_level[block.indices], block.indptr[1:-1])
        for row, ratios in zip(rows, ratios_by_cell, strict=True):
            valid_ratios = ratios[~np.isnan(ratios)]
            medians[row] = np.median(valid_ratios) if len(valid_ratios) else 0
    return medians


def normalize_values(ops: Ops, counts: Tensor, size_factors: Tensor, log1p: bool) -> Tensor:
    values = counts / size_factors
    # NumPy vectorises log1p only with AVX-512, and is otherwise ten times slower.
    return ops.log(1 + values) if log1p else values


def standardize_values(
    ops: Ops, values: Tensor, center: Tensor, inverse_scale: Tensor, limit: float
) -> Tensor:
    """Return z-scores, clipped at ``limit`` unless that is 0."""
    values = (values - center) * inverse_scale
    return ops.minimum(values, limit) if limit else values


def normalize_counts(
    counts: sparse.csr_matrix, size_factors: Array, log1p: bool
) -> sparse.csr_matrix:
    """Apply :func:`normalize_values` to a sparse matrix."""
    entry_factors = np.repeat(size_factors, np.diff(counts.indptr))
    values = normalize_values(np, counts.data, entry_factors, log1p)
    return sparse.csr_matrix((values, counts.indices, counts.indptr), shape=counts.shape)


class GeneMoments(NamedTuple):
    mean: Array
    variance: Array


def compute_gene_moments(dataset: Dataset, size_factors: Array, log1p: bool) -> GeneMoments:
    """Return the moments of the normalised counts over the non-empty cells."""
    sums = np.zeros((2, len(dataset.var)))
    for rows, block in scan_store(dataset.counts):
        values, ones = normalize_counts(block, size_factors[rows], log1p), np.ones(len(rows))
        values.data = values.data.astype("f8")
        sums[0] += ones @ values
        values.data *= values.data
        sums[1] += ones @ values
    mean, mean_square = sums / np.count_nonzero(dataset.totals.cells)
    return GeneMoments(mean, np.maximum(mean_square - mean**2, 0))


def compute_standardization(moments: GeneMoments, scale: bool) -> tuple[Array, Array]:
    """Return each gene's center and inverse scale. A constant gene has an inverse scale of 0."""
    if not scale:
        return np.zeros_like(moments.mean), np.ones_like(moments.mean)
    deviation = np.sqrt(moments.variance)
    is_variable = deviation > 1e-5 * moments.mean
    return moments.mean, np.divide(1, deviation, out=np.zeros_like(deviation), where=is_variable)
