"""Plots of a DCA run, with scanpy's ``ax`` and ``show`` conventions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from scipy import sparse

from dca.analysis.groups import to_natural_categories
from dca.analysis.markers import find_markers
from dca.analysis.zero_inflation import NoiseTest
from dca.core import Array
from dca.data.store import to_csr
from dca.errors import DCAError
from dca.model.state import ModelState
from dca.options import OUTPUTS
from dca.preprocessing.genes import get_gene_indices
from dca.writers.anndata_layout import COUNTS_LAYER

__all__ = ["evidence", "latent", "losses", "markers", "noise"]

MAX_LEGEND_ENTRIES = 20
MAX_HEATMAP_CELLS = 1500


def losses(
    run: AnnData | ModelState, *, ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot the training and validation losses by epoch.

    Parameters
    ----------
    run
        A model, or an AnnData that was denoised with ``return_info=True``.
    ax
        The axes to draw on, or None for a new figure.
    show
        Whether to show the figure. By default it is shown only if ``ax`` is None.

    Returns
    -------
    matplotlib.axes.Axes or None
        The axes, unless the figure is shown.
    """
    if isinstance(run, AnnData):
        history = _get_entry(run.uns, "dca_loss_history", "return_info=True")
    else:
        history = run.history
    with _open_axes(ax) as (axes,):
        epochs, twin_axes = np.arange(len(history["loss"])) + 1, axes.twinx()
        for y_axes, key, label, color in (
            (axes, "loss", "training loss", "C0"),
            (twin_axes, "val_loss", "validation loss", "C1"),
        ):
            y_axes.plot(epochs, history[key], ".-", color=color)
            y_axes.set_ylabel(label, color=color)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _show_or_return(axes, ax, show)


def noise(test: NoiseTest, *, ax: Axes | None = None, show: bool | None = None) -> Axes | None:
    """Plot each gene's zero fraction against its mean, with the NB and ZINB fits.

    Parameters
    ----------
    test
        The result of :func:`dca.api.noise_test`.
    ax
        The axes to draw on, or None for a new figure.
    show
        Whether to show the figure. By default it is shown only if ``ax`` is None.

    Returns
    -------
    matplotlib.axes.Axes or None
        The axes, unless the figure is shown.
    """
    with _open_axes(ax) as (axes,):
        axes.scatter(test.mean, test.zero_fraction, s=5, color="0.6", linewidths=0, rasterized=True)
        means = np.geomspace(test.mean.min(), test.mean.max(), 200)
        axes.plot(means, test.nb.predict_zero_fraction(means), label="NB")
        axes.plot(means, test.zinb.predict_zero_fraction(means), "--", label="ZINB")
        axes.set(xscale="log", xlabel="mean count", ylabel="fraction of zeros", title=test.group)
        axes.legend(frameon=False)
        # The labels of a logarithmic axis would be mathtext, which is disabled here.
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    return _show_or_return(axes, ax, show)


def latent(
    adata: AnnData,
    color: str | None = None,
    *,
    basis: str = "X_dca",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Plot the cells in an embedding, on its first two principal components if it has more.

    Parameters
    ----------
    adata
        An AnnData with the embedding.
    color
        The ``obs`` column to colour by.
    basis
        The embedding's key in ``obsm``.
    ax
        The axes to draw on, or None for a new figure.
    show
        Whether to show the figure. By default it is shown only if ``ax`` is None.

    Returns
    -------
    matplotlib.axes.Axes or None
        The axes, unless the figure is shown.
    """
    points = np.asarray(_get_entry(adata.obsm, basis, 'mode="full"'), "f8")
    name = "PC" if points.shape[1] > 2 else "dimension"
    if points.shape[1] > 2:
        points = points - points.mean(axis=0)
        points = points @ np.linalg.eigh(points.T @ points)[1][:, :-3:-1]
    x, y = points[:, 0], points[:, -1]
    style = {"s": np.clip(20_000 / len(points), 1, 25), "linewidths": 0, "rasterized": True}
    values = pd.Series("", adata.obs_names) if color is None else _get_entry(adata.obs, color)
    with _open_axes(ax) as (axes,):
        if values.dtype.kind == "f":
            axes.figure.colorbar(axes.scatter(x, y, c=values, **style), ax=axes)
        else:
            codes, names = _encode_groups(values)
            colors = matplotlib.color_sequences["tab10" if len(names) <= 10 else "tab20"]
            palette = np.resize(np.array(colors), (len(names), 3))
            axes.scatter(x, y, c=palette[codes], **style)
            if 1 < len(names) <= MAX_LEGEND_ENTRIES:
                handles = [axes.scatter([], [], color=rgb) for rgb in palette]
                axes.legend(
                    handles, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False
                )
        axes.set(xlabel=f"{name} 1", ylabel=f"{name} 2", xticks=[], yticks=[], title=color or "")
    return _show_or_return(axes, ax, show)


def markers(
    adata: AnnData,
    groupby: str,
    genes: Sequence[str] | None = None,
    *,
    per_group: int = 3,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
) -> Sequence[Axes] | None:
    """Plot heat maps of the counts and of the denoised values, on two axes.

    Parameters
    ----------
    adata
        A denoised AnnData.
    groupby
        The ``obs`` column of the groups.
    genes
        The genes to show, or None for each group's markers.
    per_group
        The number of markers of each group.
    ax
        The axes to draw on, or None for a new figure.
    show
        Whether to show the figure. By default it is shown only if ``ax`` is None.

    Returns
    -------
    matplotlib.axes.Axes or None
        The axes, unless the figure is shown.
    """
    codes, names = _encode_groups(_get_entry(adata.obs, groupby))
    counts, denoised = _get_counts_and_output(adata)
    if genes is None:
        gene_indices = find_markers(counts, codes, per_group)
    else:
        gene_indices = get_gene_indices(genes, adata.var_names)
    # Every group has the same width, so that rare groups are visible.
    group_width = max(1, MAX_HEATMAP_CELLS // len(names))
    members = (np.flatnonzero(codes == code) for code in range(len(names)))
    cells = np.concatenate([np.sort(np.resize(rows, group_width)) for rows in members])
    size = np.maximum(adata.obs["size_factors"].to_numpy()[cells, None], 1e-6)
    before = np.log1p(counts[cells][:, gene_indices].toarray() / size)
    is_normalized = "normalized" in adata.uns["dca"]["results"]
    after = np.log1p(denoised[np.ix_(cells, gene_indices)] / (1 if is_normalized else size))
    color_limit = np.maximum(np.quantile(np.vstack([before, after]), 0.99, axis=0), 1e-6)
    images = {"counts": (before / color_limit).T, "denoised": (after / color_limit).T}
    group_centers = group_width * (np.arange(len(names)) + 0.5)
    gene_names = adata.var_names[gene_indices]
    with _open_axes(ax, 2, (11, 2 + 0.17 * len(gene_indices))) as axes_pair:
        for axes, (title, image) in zip(axes_pair, images.items(), strict=True):
            heat_map = axes.imshow(image, aspect="auto", vmin=0, vmax=1, interpolation="nearest")
            axes.set_xticks(group_centers, names, rotation=45, ha="right")
            axes.set(title=title, yticks=[])
        axes_pair[0].set_yticks(range(len(gene_names)), gene_names, fontsize="small")
        label = "log expression / the gene's 99th percentile"
        axes.figure.colorbar(heat_map, ax=axes_pair, label=label, aspect=40)
    return _show_or_return(axes_pair, ax, show)


def evidence(
    run: AnnData | ModelState, *, ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot a histogram of the genes' evidence of structure.

    Parameters
    ----------
    run
        A model, or an AnnData that was denoised.
    ax
        The axes to draw on, or None for a new figure.
    show
        Whether to show the figure. By default it is shown only if ``ax`` is None.

    Returns
    -------
    matplotlib.axes.Axes or None
        The axes, unless the figure is shown.
    """
    if isinstance(run, AnnData):
        scores = _get_entry(run.var, "dca_evidence")
    else:
        scores = run.gene_table()["evidence"]
    with _open_axes(ax) as (axes,):
        axes.hist(scores.dropna(), bins=20, range=(0, 1))
        axes.set(xlabel="evidence of structure", ylabel="genes")
    return _show_or_return(axes, ax, show)


def _get_counts_and_output(adata: AnnData) -> tuple[sparse.csr_matrix, Array]:
    paths = _get_entry(adata.uns, "dca", 'mode="full"')["results"]
    path = next((paths[k] for k in OUTPUTS if k in paths), None)
    if path is None:
        raise DCAError('There are no denoised values. Run dca with mode="full".')
    source = adata.uns["dca"].get("counts", "")
    if source == "raw" and adata.raw is not None:
        has_same_genes = adata.raw.var_names.equals(adata.var_names)
        counts = adata.raw.X if has_same_genes else adata.raw[:, adata.var_names].X
    elif source == "X":
        counts = adata.X
    else:
        counts = _get_entry(adata.layers, source.removeprefix("layers/") or COUNTS_LAYER)
    denoised = adata.X if path == "X" else adata.layers[path.removeprefix("layers/")]
    return to_csr(counts), denoised


def _encode_groups(values: pd.Series) -> tuple[Array, list[str]]:
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    groups = (
        values.array if is_categorical else to_natural_categories(values)
    ).remove_unused_categories()
    names = [*map(str, groups.categories), *["missing"] * bool((groups.codes < 0).any())]
    return groups.codes % len(names), names


def _get_entry(slot: Mapping[str, Any], key: str, remedy: str = "") -> Any:
    if key not in slot:
        hint = f" Run dca with {remedy}." if remedy else ""
        raise DCAError(f"The AnnData has no {key!r}.{hint}")
    return slot[key]


@contextmanager
def _open_axes(
    ax: Any, count: int = 1, size: tuple[float, float] = (5, 3.5)
) -> Iterator[list[Axes]]:
    """Yield the given axes or new ones. Afterwards, mathtext is disabled for names with ``$``."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(1, count, figsize=size, layout="constrained")[1]
    yield list(np.ravel(ax))
    for axes in np.ravel(ax):
        for text in axes.findobj(Text):
            text.set(parse_math=False, usetex=False)


def _show_or_return[Result](result: Result, ax: Any, show: bool | None) -> Result | None:
    if show is False or (show is None and ax is not None):
        return result
    from matplotlib import pyplot

    pyplot.show()
    return None
