"""The functions that assess counts and results."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from dca.analysis.audit import audit_prediction
from dca.analysis.metrics import compute_heldout_gain
from dca.analysis.zero_inflation import NoiseTest, run_noise_test
from dca.api.model import Model
from dca.core import create_generator, limit_threads, resolve_seed
from dca.data.store import BLOCK_ENTRIES, to_csr
from dca.data.thinning import split_counts
from dca.errors import DCAError
from dca.inference.fields import OutputRequest
from dca.pipeline import predict_new_data
from dca.readers.anndata import load_original_counts, load_validated_dataset


def noise_test(
    adata: AnnData,
    groupby: str | None = None,
    group: str | None = None,
    *,
    layer: str | None = None,
    check_counts: bool = True,
    random_state: int = 0,
) -> NoiseTest:
    """Test whether the counts of one group of cells have more zeros than NB explains.

    Parameters
    ----------
    adata
        Raw counts, cells × genes.
    groupby
        The ``obs`` column of the groups, or None to cluster the cells.
    group
        The group to test, or None for the largest.
    layer, check_counts, random_state
        As in :func:`dca`.

    Returns
    -------
    NoiseTest
        ``choice`` is ``"nb"`` or ``"zinb"``, with the ``reason``, the ``statistic``, the
        ``p_value``, and the fits ``nb`` and ``zinb``.
    """
    dataset = load_validated_dataset(adata, layer, check_counts)
    with limit_threads(0):
        return run_noise_test(dataset, groupby, group, resolve_seed(random_state))


def split_molecules(
    adata: AnnData, share: float = 0.1, *, layer: str | None = None, random_state: int = 0
) -> tuple[AnnData, AnnData]:
    """Split the molecules at random, for :func:`heldout_gain`.

    Parameters
    ----------
    adata
        Raw counts, cells × genes.
    share
        The probability that a molecule is held out.
    layer, random_state
        As in :func:`dca`.

    Returns
    -------
    train, test : AnnData
        Their counts sum to the input.
    """
    if not 0 < share < 1:
        raise DCAError(f"share must be between 0 and 1; got {share!r}.")
    counts = load_validated_dataset(adata, layer, True).read_matrix()
    rng = create_generator(resolve_seed(random_state), "molecules")
    train, test = split_counts(counts, share, rng)
    obs, var = adata.obs, adata.var
    return AnnData(train, obs.copy(), var.copy()), AnnData(test, obs.copy(), var.copy())


def heldout_gain(denoised: Any, train: AnnData, test: AnnData) -> float:
    """Score any denoiser's result on held-out molecules.

    Parameters
    ----------
    denoised
        The result for ``train``: an AnnData or a cells × genes matrix on a linear scale. Only each
        cell's proportions are used.
    train, test
        The results of :func:`split_molecules`.

    Returns
    -------
    float
        The log-likelihood per held-out molecule, in nats, over one profile for all cells.

    Examples
    --------
    >>> from dca.simulate import simulate
    >>> adata = simulate(200, 30)
    >>> heldout_gain(adata.layers["mean"], *split_molecules(adata)) > 0
    True
    """
    if not denoised.shape == train.shape == test.shape:
        raise DCAError(f"The shapes differ: {denoised.shape}, {train.shape} and {test.shape}.")
    if isinstance(denoised, AnnData):
        has_same_cells = denoised.obs_names.equals(test.obs_names)
        if not (has_same_cells and denoised.var_names.equals(test.var_names)):
            raise DCAError("The denoised cells and genes must be those of test, in the same order.")
        denoised = denoised.X
    values: Any = denoised.tocsr() if sparse.issparse(denoised) else np.asarray(denoised)
    step = max(1, BLOCK_ENTRIES // test.n_vars)
    slices = (slice(start, start + step) for start in range(0, test.n_obs, step))
    blocks = ((s, values[s].toarray() if sparse.issparse(values) else values[s]) for s in slices)
    return compute_heldout_gain(blocks, to_csr(train.X), to_csr(test.X))


def report(
    model: Model,
    adata: AnnData,
    path: str | os.PathLike[str],
    *,
    label_key: str | None = None,
    layer: str | None = None,
    check_counts: bool = True,
) -> None:
    """Write a self-contained HTML page that assesses the model's result for these counts.

    Parameters
    ----------
    model
        The fitted model.
    adata
        Raw counts, cells × genes, or the result of :func:`dca`, whose stored counts are then used.
    path
        The file to write. An existing file is replaced only if it is such a report.
    label_key
        The ``obs`` column of the cell types, or None to cluster the cells.
    layer, check_counts
        As in :func:`dca`.
    """
    # Importing matplotlib is slow.
    from dca.report import write_report

    dataset = load_original_counts(adata, layer, check_counts)
    with limit_threads(0):
        prediction = predict_new_data(model, dataset, OutputRequest(label_key=label_key))
        write_report(Path(path), audit_prediction(prediction))
