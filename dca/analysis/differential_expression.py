"""Differential expression between two conditions, by PyDESeq2 on raw counts summed by sample.

The replicates of a study are its samples. Cells are not, and denoised cells are not independent.
"""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import pandas as pd

from dca.analysis.groups import MAX_GROUPS, name_clusters, to_natural_categories
from dca.core import Array, sample_rows
from dca.core.threads import get_pool_size
from dca.data.dataset import Dataset
from dca.data.outliers import find_inlier_rows
from dca.data.store import scan_store
from dca.errors import DCAError, format_names
from dca.postprocessing.clusters import MAX_CLUSTERED_CELLS
from dca.preprocessing.covariates import get_labels
from dca.preprocessing.decomposition import (
    cluster_points,
    compute_centroids,
    create_indicator,
    find_nearest,
)

logger = logging.getLogger(__name__)

MIN_CELLS_PER_SAMPLE = 10
MIN_REPLICATES = 2
# PyDESeq2 fits each gene separately, and genes with fewer molecules have little power.
MIN_MOLECULES = 10
# Small inputs avoid the start-up time of worker processes.
MIN_PARALLEL_TESTS = 3000
CELLS_PER_CLUSTER_AND_SAMPLE = 50
_REQUIREMENT = f"replicates of both conditions with {MIN_CELLS_PER_SAMPLE} cells or more"


@dataclass(frozen=True)
class DesignKeys:
    """``obs`` columns. ``contrast`` is the tested condition, then the reference condition."""

    condition_key: str
    sample_key: str
    paired_key: str | None = None
    contrast: Sequence[str] | None = None


@dataclass(frozen=True)
class StudyDesign:
    """``samples`` has the columns ``is_tested`` and, in a paired design, ``pair``.

    ``sample_indices`` holds each cell's row in ``samples``, or -1 if the cell is not used.
    """

    contrast: tuple[str, str]
    samples: pd.DataFrame
    sample_indices: Array

    @classmethod
    def from_dataset(cls, dataset: Dataset, keys: DesignKeys) -> Self:
        """Raise DCAError if the design cannot be tested, even with all cells as one group."""
        if find_spec("pydeseq2") is None:
            raise DCAError('This needs PyDESeq2. In a clone of DCA, run: pip install ".[deseq2]"')
        obs = dataset.obs
        contrast = _choose_contrast(obs, keys)
        conditions = get_labels(obs, keys.condition_key).to_numpy()
        cells = pd.DataFrame({"sample": get_labels(obs, keys.sample_key).to_numpy()})
        cells["is_tested"] = conditions == contrast[0]
        if keys.paired_key is not None:
            cells["pair"] = get_labels(obs, keys.paired_key).to_numpy()
        cells = cells.iloc[find_inlier_rows(dataset)]
        cells = cells[np.isin(conditions[cells.index], contrast)]
        if keys.paired_key is None and _has_split_sample(cells):
            logger.info("Samples of %r have both conditions; the test is paired.", keys.sample_key)
            cells["pair"] = cells["sample"]
        if "pair" in cells:
            condition_counts = cells.groupby("pair")["is_tested"].nunique()
            if condition_counts.max() == 2 and condition_counts.min() == 1:
                names = format_names(condition_counts.index[condition_counts == 1])
                logger.warning("The paired test omits %s, with one condition each.", names)
        grouped = cells.groupby(list(cells.columns))
        sample_indices = np.full(len(obs), -1)
        sample_indices[cells.index] = grouped.ngroup()
        design = cls(contrast, grouped.size().index.to_frame(index=False), sample_indices)
        if not len(design.select_samples(cells.index.to_numpy())):
            raise DCAError(design._describe_requirement(keys))
        return design

    def select_samples(self, rows: Array) -> Array:
        """Return the samples that can be tested on these cells; none without replicates."""
        sizes = np.bincount(self.sample_indices[rows], minlength=len(self.samples))
        samples = self.samples[sizes >= MIN_CELLS_PER_SAMPLE]
        if "pair" in samples:
            samples = samples[samples.groupby("pair")["is_tested"].transform("nunique") == 2]
        replicate_counts = samples.groupby("is_tested")["pair" if "pair" in samples else "sample"]
        has_replicates = (replicate_counts.nunique() >= MIN_REPLICATES).sum() == 2
        return np.asarray(samples.index if has_replicates else [], int)

    def _describe_requirement(self, keys: DesignKeys) -> str:
        tested, reference = self.contrast
        requirement = (
            f"{MIN_REPLICATES} values of {keys.paired_key or keys.sample_key!r} that have a sample "
            f"of both {tested!r} and {reference!r}"
            if "pair" in self.samples
            else f"{MIN_REPLICATES} values of {keys.sample_key!r} for each of {tested!r} and "
            f"{reference!r}"
        )
        return (
            f"Differential expression needs replicates: at least {requirement}, with "
            f"{MIN_CELLS_PER_SAMPLE} cells or more in each sample."
        )


def select_testable_groups(design: StudyDesign, groups: pd.Series) -> dict[str, Array]:
    """Return the rows to sum for each group that has replicates. ``groups`` is by cell."""
    categories, rows_by_group = to_natural_categories(groups), {}
    used_rows = pd.Series(np.flatnonzero(design.sample_indices >= 0))
    for group, members in used_rows.groupby(categories[used_rows], observed=True):
        rows = members.to_numpy()
        if len(samples := design.select_samples(rows)):
            rows_by_group[str(group)] = rows[np.isin(design.sample_indices[rows], samples)]
    if not rows_by_group:
        raise DCAError(f"No group has {_REQUIREMENT}. Use larger groups.")
    return rows_by_group


def compare_conditions(dataset: Dataset, design: StudyDesign, groups: pd.Series) -> pd.DataFrame:
    """Return a row for each gene of each group that has replicates."""
    rows_by_group, tables = select_testable_groups(design, groups), []
    if skipped := [group for group in groups.unique() if group not in rows_by_group]:
        logger.warning("Not tested, for lack of %s: %s.", _REQUIREMENT, format_names(skipped, 20))
    is_large = len(rows_by_group) * len(dataset.var) > MIN_PARALLEL_TESTS
    process_count = get_pool_size() if is_large else 1
    try:
        for group, rows in rows_by_group.items():
            samples, labels = np.unique(design.sample_indices[rows], return_inverse=True)
            logger.info("Testing %r against %r in %r.", *design.contrast, group)
            sums = _sum_counts(dataset.select_rows(rows), labels)
            table = _run_deseq2(sums, design.samples.iloc[samples], process_count)
            table.insert(0, "gene", dataset.var.index.astype(str))
            table.insert(0, "group", group)
            tables.append(table)
    finally:
        if process_count > 1:
            _stop_workers()
    result = pd.concat(tables, ignore_index=True)
    result.attrs["contrast"] = design.contrast
    return result


def cluster_latent(latent: Array, design: StudyDesign, rng: np.random.Generator) -> pd.Series:
    """Cluster by k-means, into groups that are large enough for a typical sample."""
    rows = np.flatnonzero(design.sample_indices >= 0)
    cluster_count = len(rows) // (CELLS_PER_CLUSTER_AND_SAMPLE * len(design.samples))
    points = latent[sample_rows(rows, MAX_CLUSTERED_CELLS, rng)]
    labels = cluster_points(points, int(np.clip(cluster_count, 1, MAX_GROUPS)), rng)
    return pd.Series(name_clusters(find_nearest(latent, compute_centroids(points, labels))))


def _has_split_sample(cells: pd.DataFrame) -> bool:
    """The two parts of such a sample are not independent replicates."""
    sizes = cells.value_counts(["sample", "is_tested"])
    return bool(sizes.index[sizes >= MIN_CELLS_PER_SAMPLE].get_level_values(0).has_duplicates)


def _choose_contrast(obs: pd.DataFrame, keys: DesignKeys) -> tuple[str, str]:
    labels, column = get_labels(obs, keys.condition_key), obs[keys.condition_key]
    levels = list(to_natural_categories(labels).categories)
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = [name for name in map(str, column.cat.categories) if name in levels]
    contrast = levels[::-1] if keys.contrast is None else list(map(str, keys.contrast))
    if len(contrast) != 2 or len(set(contrast) & set(levels)) != 2:
        raise DCAError(
            f"Differential expression compares two conditions, and {keys.condition_key!r} has "
            f"{format_names(levels, 10)}. contrast (--contrast) selects the tested one and the "
            f"reference; got {keys.contrast!r}."
        )
    return contrast[0], contrast[1]


def _sum_counts(dataset: Dataset, labels: Array) -> Array:
    """Return labels × genes sums, rounded because estimated counts may be fractional."""
    sums = np.zeros((labels.max() + 1, len(dataset.var)))
    for rows, block in scan_store(dataset.counts):
        sums += (create_indicator(labels[rows], len(sums)) @ block.astype("f8")).toarray()
    return np.rint(sums).astype("i8")


def _stop_workers() -> None:
    """PyDESeq2 starts joblib's worker processes, which would otherwise outlive the call."""
    from joblib.externals.loky import get_reusable_executor

    get_reusable_executor().shutdown(wait=True)


def _run_deseq2(sums: Array, samples: pd.DataFrame, process_count: int) -> Any:
    """Return a row for each gene, which is NaN for the genes with too few molecules."""
    genes = np.flatnonzero(sums.sum(axis=0) >= MIN_MOLECULES)
    if len(genes) < 2 or not sums[:, genes].any(axis=1).all():
        raise DCAError(f"A group has samples without genes of {MIN_MOLECULES} molecules or more.")
    # A design matrix, because a formula would evaluate the user's column names as code.
    design = pd.DataFrame({"Intercept": 1.0}, samples.index)
    if "pair" in samples:
        design = design.join(pd.get_dummies(samples["pair"], prefix="pair", drop_first=True))
    design = design.assign(tested=samples["is_tested"]).astype("f8").rename(index=str)
    counts = pd.DataFrame(sums[:, genes], design.index, genes.astype(str))
    # Importing PyDESeq2 changes the process's warning filters.
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
        from pydeseq2.dds import DeseqDataSet
        from pydeseq2.ds import DeseqStats

        settings: dict[str, Any] = {"n_cpus": process_count, "quiet": True}
        fit = DeseqDataSet(
            counts=counts,
            metadata=design,
            design=design,
            size_factors_fit_type="ratio" if counts.all(axis=0).any() else "poscounts",
            **settings,
        )
        fit.deseq2()
        statistics = DeseqStats(fit, (design.columns == "tested").astype("f8"), **settings)
        statistics.summary()
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        logger.warning("PyDESeq2: %s", message)
    return statistics.results_df.set_axis(genes).reindex(range(sums.shape[1]))
