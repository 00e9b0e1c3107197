"""The functions that train: :func:`dca` and :func:`search`."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from dca import pipeline
from dca.analysis.zero_inflation import resolve_model_type
from dca.api.model import Model
from dca.core import StageTimer, check_disk, limit_threads, log_to_stderr, resolve_seed
from dca.errors import DCAError
from dca.inference.fields import OutputRequest
from dca.options import (
    DECLARATIONS,
    DEFAULT_TRIAL_COUNT,
    DEFAULT_TRIAL_EPOCHS,
    Options,
    validate_integer,
)
from dca.preprocessing.covariates import CovariateKeys
from dca.readers.anndata import load_validated_dataset
from dca.tuning.search import SearchPlan, SearchResult, run_search
from dca.writers.anndata_layout import AnnDataLayout
from dca.writers.destinations import create_destination


class _RecipeDefault(int):
    """A default that a recipe may replace. The signature must show the original's number."""


def dca(
    adata: AnnData,
    mode: str = "denoise",
    ae_type: str = Options.ae_type,
    normalize_per_cell: bool = Options.normalize_per_cell,
    scale: bool = Options.scale,
    log1p: bool = Options.log1p,
    hidden_size: Sequence[int] = Options.hidden_size,
    hidden_dropout: float | Sequence[float] = Options.hidden_dropout[0],
    batchnorm: bool = Options.batchnorm,
    activation: str = Options.activation,
    init: str = Options.init,
    network_kwds: Mapping[str, Any] | None = None,
    epochs: int = Options.epochs,
    reduce_lr: int = _RecipeDefault(Options.reduce_lr),
    early_stop: int = _RecipeDefault(Options.early_stop),
    batch_size: int = Options.batch_size,
    optimizer: str = Options.optimizer,
    learning_rate: float | None = None,
    random_state: int | np.random.RandomState | None = Options.random_state,
    threads: int | None = None,
    verbose: bool = False,
    training_kwds: Mapping[str, Any] | None = None,
    return_model: bool = False,
    return_info: bool = False,
    copy: bool = False,
    check_counts: bool = True,
    *,
    recipe: str = "default",
    output: str = "mean",
    layer: str | None = None,
    key_added: str | None = None,
    batch_key: str | Sequence[str] | None = None,
    continuous_keys: str | Sequence[str] | None = None,
    size_factor_key: str | None = None,
    condition_key: str | None = None,
    remove_batch: bool = False,
    label_key: str | None = None,
    uncertainty: bool = False,
    genes: int | None = None,
    denoise_subset: Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Any:
    """Fit a deep count autoencoder to raw counts, and denoise them.

    Parameters
    ----------
    adata
        Raw counts, cells × genes: dense or sparse, of any numeric type, a view, or backed.
    mode
        ``"denoise"`` replaces ``X``, ``"latent"`` sets ``obsm["X_dca"]``, ``"full"`` does both.
    ae_type
        The noise model. ``"nb-conddisp"`` suits UMI counts, ``"zinb-conddisp"`` suits read counts,
        and ``"auto"`` selects one of them by :func:`noise_test`. ``docs/model.md`` lists all types.
    normalize_per_cell
        Whether to use size factors.
    scale
        Whether to z-score the network's input by gene.
    log1p
        Whether to take log(1 + x) of the network's input.
    hidden_size
        The sizes of the hidden layers. The middle one is the latent space.
    hidden_dropout
        The dropout rate of all hidden layers, or one rate for each.
    batchnorm
        Whether the hidden layers use batch normalisation.
    activation
        The name of a Keras activation function, ``"PReLU"`` or ``"LeakyReLU"``.
    init
        The name of a Keras initialiser.
    network_kwds
        ``l1_coef``, ``l2_coef``, ``l1_enc_coef``, ``l2_enc_coef``, ``ridge``, ``input_dropout``,
        ``sharedpi`` and ``debug``.
    epochs
        The maximum number of passes over the cells.
    reduce_lr
        Divide the learning rate by 10 after this many evaluations without improvement; 0 for never.
    early_stop
        Stop after this many evaluations without improvement; 0 for never.
    batch_size
        The number of cells in a step.
    optimizer
        The name of a Keras optimiser, in any letter case.
    learning_rate
        The initial learning rate, or None for the recipe's.
    random_state
        A seed, a generator from which to draw one, or None for a new seed.
    threads
        The maximum number of cores. For training, the first call in a process fixes it.
    verbose
        Whether to print the progress on standard error.
    training_kwds
        ``clip_grad``, ``validation_split``, ``output_dir``, ``save_weights``, ``tensorboard``,
        ``normtype``, ``test_split``, ``recipe``, and the recipe's options in ``docs/model.md``.
    return_model
        Whether to return the fitted :class:`Model`.
    return_info
        Whether to add θ, π and the loss history.
    copy
        Whether to return a new AnnData instead of modifying ``adata``.
    check_counts
        Whether to refuse values that appear to be normalised.
    recipe
        ``"default"``, or ``"paper"`` for the published training method.
    output
        ``"mean"`` (count scale), ``"normalized"``, ``"posterior"`` or ``"sample"``.
    layer
        The layer that holds the counts, instead of ``X``.
    key_added
        The layer for the result. ``X`` and ``.raw`` are then not modified.
    batch_key
        The categorical ``obs`` column, or columns, whose effect is removed from the latent space.
    continuous_keys
        The numeric ``obs`` columns whose effects are removed likewise.
    size_factor_key
        The ``obs`` column of the size factors, or of the totals before genes were filtered.
    condition_key
        The ``obs`` column whose effect ``remove_batch`` keeps.
    remove_batch
        Whether to remove the effects of the batches and covariates from the expression too.
    label_key
        The ``obs`` column of the cell types, by which the audit also compares output and counts.
    uncertainty
        Whether to add the posterior's standard deviation and dropout probability as layers.
    genes
        The number of most variable genes to fit, or None for all.
    denoise_subset
        The names of the genes to output, in order.
    out
        An h5ad file or a new zarr store to write block by block, instead of modifying ``adata``.

    Returns
    -------
    None, AnnData, Model or tuple
        The new AnnData with ``copy``, the model with ``return_model``, or ``(adata, model)`` with
        both. Besides the output, the call sets ``obs["size_factors"]``, ``var["dca_evidence"]`` and
        ``uns["dca"]``. The counts are stored in ``.raw`` or, if that exists, in
        ``layers["dca_counts"]``.

    Raises
    ------
    DCAError
        If the input or an option is invalid. A call that fails changes nothing.

    Examples
    --------
    >>> from dca.simulate import simulate
    >>> adata = simulate(200, 30)
    >>> dca(adata, mode="full", key_added="denoised", epochs=2)
    >>> adata.layers["denoised"].shape, adata.obsm["X_dca"].shape
    ((200, 30), (200, 32))
    """
    overrides = {
        name: value
        for name, value in list(locals().items())
        if name in DECLARATIONS and not isinstance(value, _RecipeDefault)
        if value is not None or name in ("reduce_lr", "early_stop", "random_state")
    }
    options, side_outputs = _create_options(recipe, overrides, network_kwds, training_kwds)
    subset = [denoise_subset] if isinstance(denoise_subset, str) else denoise_subset
    request = OutputRequest(output, remove_batch, uncertainty, subset, label_key)
    layout, timer = AnnDataLayout(mode, key_added, return_info), StageTimer()
    destination = create_destination(adata, layer, layout, copy, out)
    directory = side_outputs.create_directory()
    fit_request = pipeline.FitRequest(
        options,
        CovariateKeys.from_arguments(batch_key, continuous_keys, size_factor_key, condition_key),
        required_genes=() if subset is None else subset,
        tensorboard_directory=directory / "tb" if side_outputs.tensorboard else None,
        weights_directory=directory if side_outputs.save_weights else None,
    )
    level = logging.DEBUG if side_outputs.debug else logging.INFO if verbose else None
    with log_to_stderr(level), limit_threads(validate_integer("threads", threads or 0)):
        with timer.measure_stage("read"):
            dataset = load_validated_dataset(adata, layer, check_counts)
        state, result = pipeline.fit_and_apply(dataset, fit_request, request, destination, timer)
    if not return_model:
        return result
    return (result, Model(**vars(state))) if copy else Model(**vars(state))


def search(
    adata: AnnData,
    n_trials: int = DEFAULT_TRIAL_COUNT,
    trial_epochs: int = DEFAULT_TRIAL_EPOCHS,
    *,
    space: Mapping[str, Any] | None = None,
    folder: str | os.PathLike[str] | None = None,
    client: Any = None,
    layer: str | None = None,
    batch_key: str | Sequence[str] | None = None,
    continuous_keys: str | Sequence[str] | None = None,
    size_factor_key: str | None = None,
    check_counts: bool = True,
    verbose: bool = False,
    threads: int | None = None,
    recipe: str = "default",
    network_kwds: Mapping[str, Any] | None = None,
    training_kwds: Mapping[str, Any] | None = None,
    **options: Any,
) -> SearchResult:
    """Search for the options that best predict held-out molecules.

    Parameters
    ----------
    adata
        Raw counts, cells × genes. It is not modified.
    n_trials
        The number of trials. The first has the defaults, or the given ``options``.
    trial_epochs
        The maximum number of epochs of a trial.
    space
        A mapping from option names to lists of choices, ranges or hyperopt expressions.
    folder
        A directory for the results. The same call resumes from the trials recorded there.
    client
        A Dask client on whose workers the trials run.
    layer, batch_key, continuous_keys, size_factor_key, check_counts, verbose, threads
        As in :func:`dca`.
    recipe, network_kwds, training_kwds, **options
        As in :func:`dca`.

    Returns
    -------
    SearchResult
        ``trials`` is a table of the trials. Fit the best with ``dca(adata, **result.best)``.
    """
    baseline = _create_options(recipe, options, network_kwds, training_kwds)[0]
    keys = CovariateKeys.from_arguments(batch_key, continuous_keys, size_factor_key)
    directory = None if folder is None else Path(folder)
    plan = SearchPlan(n_trials, trial_epochs, space, directory, client)
    level = logging.INFO if verbose else None
    with log_to_stderr(level), limit_threads(validate_integer("threads", threads or 0)):
        dataset = load_validated_dataset(adata, layer, check_counts)
        result = run_search(dataset, resolve_model_type(dataset, baseline)[0], keys, plan)
    if directory is not None:
        result.write_files(directory)
    return result


class _SideOutputs(NamedTuple):
    """The keys of ``network_kwds`` and ``training_kwds`` that do not affect the fit."""

    debug: bool = False
    output_dir: str | os.PathLike[str] | None = None
    save_weights: bool = False
    tensorboard: bool = False

    def create_directory(self) -> Path:
        if not (self.save_weights or self.tensorboard):
            return Path()
        if self.output_dir is None:
            raise DCAError("save_weights and tensorboard need an output_dir in training_kwds.")
        Path(self.output_dir).mkdir(parents=True, exist_ok=True)
        check_disk(Path(self.output_dir), 0)
        return Path(self.output_dir)


def _create_options(
    recipe: str, *mappings: Mapping[str, Any] | None
) -> tuple[Options, _SideOutputs]:
    values = {name: value for mapping in mappings for name, value in (mapping or {}).items()}
    side_outputs = _SideOutputs(**{n: values.pop(n) for n in _SideOutputs._fields if n in values})
    if "random_state" in values:
        values["random_state"] = resolve_seed(values["random_state"])
    return Options.from_recipe(values.pop("recipe", recipe), values), side_outputs
