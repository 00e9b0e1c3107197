"""Simulated counts with ground truth, based on Splatter's model (Zappia, Phipson and Oshlack 2017).

``python -m dca.simulate example.csv`` writes a small example.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import expit

from dca.core import Array, create_generator
from dca.data.store import to_csr
from dca.options import validate_integer

BLOCK_ENTRIES = 2**22


def simulate(
    n_cells: int = 2000,
    n_genes: int = 200,
    *,
    groups: int | Sequence[float] = 2,
    marker_share: float = 0.1,
    marker_log_fold: float = 1.0,
    depth: float = 5000.0,
    theta: float = 10.0,
    dropout_midpoint: float | None = None,
    dropout_shape: float = -1.0,
    n_batches: int = 1,
    batch_log_fold: float = 0.5,
    truth: bool = True,
    seed: int = 0,
) -> AnnData:
    """Simulate counts with groups, batches and dropout.

    Gene means are gamma distributed, and each cell's means are scaled to its total. A count is
    Poisson with a gamma rate, and therefore negative binomial. Dropout then sets it to 0 with
    probability sigmoid(``dropout_shape`` · (log mean - ``dropout_midpoint``)).

    Parameters
    ----------
    n_cells
        The number of cells.
    n_genes
        The number of genes.
    groups
        The number of equally likely groups, or their proportions.
    marker_share
        The expected fraction of genes that are markers of each group. One group has no markers.
    marker_log_fold
        The mean absolute natural log fold change of a marker.
    depth
        The median of the cells' expected totals before dropout, which are log-normal.
    theta
        The inverse dispersion: a count's variance is mean + mean² / ``theta``.
    dropout_midpoint
        The log mean at which the dropout probability is 0.5. None disables dropout.
    dropout_shape
        The slope of the dropout logit with respect to the log mean.
    n_batches
        The number of equally likely batches.
    batch_log_fold
        The standard deviation of each gene's log fold change in a batch, if there are several.
    truth
        Whether to add the ground truth as dense layers.
    seed
        The random seed.

    Returns
    -------
    anndata.AnnData
        Float32 CSR counts in ``X``, with ``obs["group"]``, ``obs["batch"]`` and ``var["marker"]``.
        With ``truth``, the layers are ``mean``, ``rate``, ``true`` (the counts before dropout) and
        ``dropout`` (the dropout probability).

    Raises
    ------
    dca.errors.DCAError
        If ``n_cells`` or ``n_genes`` is not a positive integer.

    Examples
    --------
    >>> adata = simulate(100, 20, groups=3, dropout_midpoint=1)
    >>> adata.shape, list(adata.obs["group"].cat.categories)
    ((100, 20), ['group1', 'group2', 'group3'])
    """
    validate_integer("n_cells", n_cells, minimum=1)
    validate_integer("n_genes", n_genes, minimum=1)
    proportions = np.ones(groups) if isinstance(groups, int) else np.asarray(groups, float)
    rng = create_generator(seed, "simulated genes")
    base_mean = rng.gamma(0.6, size=n_genes) + 1e-3
    shape = (len(proportions), n_genes)
    is_marker = (rng.random(shape) < marker_share) & (len(proportions) > 1)
    log_fold = is_marker * rng.choice([-1, 1], shape) * rng.normal(1, 0.3, shape) * marker_log_fold
    batch_effect = rng.normal(0, batch_log_fold * (n_batches > 1), (n_batches, n_genes))

    rng = create_generator(seed, "simulated cells")
    group = rng.choice(len(proportions), n_cells, p=proportions / proportions.sum())
    batch = rng.integers(n_batches, size=n_cells)
    totals = depth * rng.lognormal(0, 0.3, n_cells)
    counts: list[sparse.csr_matrix] = []
    layers: dict[str, list[Array]] = {}
    block_size = max(1, BLOCK_ENTRIES // n_genes)
    for rows in (slice(start, start + block_size) for start in range(0, n_cells, block_size)):
        mean = base_mean * np.exp(log_fold)[group[rows]] * np.exp(batch_effect)[batch[rows]]
        mean *= (totals[rows] / mean.sum(axis=1))[:, None]
        rate = rng.standard_gamma(theta, mean.shape) * mean / theta
        observed = true = rng.poisson(rate)
        dropout = np.zeros_like(mean)
        if dropout_midpoint is not None:
            dropout = expit(dropout_shape * (np.log(mean) - dropout_midpoint))
            observed = true * (rng.random(mean.shape) >= dropout)
        counts.append(to_csr(observed))
        if truth:
            ground_truth = {"mean": mean, "rate": rate, "true": true, "dropout": dropout}
            for name, values in ground_truth.items():
                layers.setdefault(name, []).append(values.astype("f4"))

    def create_names(kind: str, count: int) -> pd.Index:
        return pd.Index([f"{kind}{index + 1}" for index in range(count)], dtype=object)

    labels = {
        "group": pd.Categorical.from_codes(group, create_names("group", len(proportions))),
        "batch": pd.Categorical.from_codes(batch, create_names("batch", n_batches)),
    }
    return AnnData(
        sparse.vstack(counts, format="csr"),
        pd.DataFrame(labels, create_names("cell", n_cells)),
        pd.DataFrame({"marker": is_marker.any(axis=0)}, create_names("gene", n_genes)),
        layers={name: np.vstack(blocks) for name, blocks in layers.items()},
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Write an example file, as specified by the command-line arguments."""
    parser = argparse.ArgumentParser(
        "python -m dca.simulate", description="Write simulated counts with groups and dropout."
    )
    parser.add_argument("path", type=Path, help="an .h5ad file, or else a genes x cells CSV")
    parser.add_argument("--cells", type=int, default=2000)
    parser.add_argument("--genes", type=int, default=200)
    parser.add_argument("--groups", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.path.exists():
        parser.error(f"{args.path} already exists")
    try:
        adata = simulate(
            args.cells, args.genes, groups=args.groups, dropout_midpoint=2, seed=args.seed
        )
        if args.path.suffix == ".h5ad":
            adata.write_h5ad(args.path)
        else:
            adata.to_df().T.astype(int).to_csv(args.path)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
