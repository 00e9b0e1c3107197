"""An HTML page that assesses whether denoising helped, and which results are unreliable."""

import base64
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.figure import Figure

from dca import __version__, pl
from dca.analysis.audit import Audit, AuditedPrediction
from dca.analysis.embedding import compute_umap
from dca.analysis.groups import to_natural_categories
from dca.analysis.markers import find_markers
from dca.analysis.metrics import measure_gain
from dca.analysis.zero_inflation import run_noise_test
from dca.core.files import check_replaceable, match_prefix, write_atomically
from dca.core.random import create_generator, sample_rows
from dca.errors import DCAError
from dca.preprocessing.covariates import get_labels
from dca.writers.anndata_layout import COUNTS_LAYER

MAX_CELLS = 4000
MAX_GROUPS = 20
MARKERS_PER_GROUP = 3
# In nats per molecule. Below this, the model is hardly better than one profile for all cells.
MIN_USEFUL_GAIN = 0.002

_is_report = match_prefix(
    '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>DCA report<'
)


def write_report(path: Path, prediction: AuditedPrediction) -> None:
    check_replaceable(path, _is_report, "report")
    model, audit, label_key = prediction.model, prediction.audit, prediction.request.label_key
    rng = create_generator(model.options.random_state, "report")
    adata = _sample_cells(prediction, rng)
    adata.obsm["X_umap"] = compute_umap(adata.obsm["X_dca"], rng)
    color_keys = list(adata.obs.columns.drop("size_factors"))
    evidence = prediction.get_gene_table()["evidence"]
    draw_markers = partial(pl.markers, adata, color_keys[0], list(adata.var_names))
    audit_count = len(audit.comparisons)
    images = {
        "audit": _render_figure(partial(_draw_audit, audit), (4 * audit_count + 1, 4), audit_count),
        "losses": _render_figure(partial(pl.losses, model)),
        "evidence": _render_figure(partial(pl.evidence, model)),
        "markers": _render_figure(draw_markers, (11, 3 + 0.17 * adata.n_vars), axes_count=2),
    }
    latent_images = {
        key: _render_figure(partial(pl.latent, adata, key, basis="X_umap"), (8, 5))
        for key in color_keys
    }
    gain = preferred_type = None
    with suppress(DCAError):
        gain = measure_gain(
            prediction, sample_rows(audit.clusters.index.to_numpy(), MAX_CELLS, rng), rng
        )
    try:
        test = run_noise_test(prediction.dataset, label_key, seed=model.options.random_state)
    except DCAError as error:
        noise_message = str(error)
    else:
        noise_message, images["noise"] = test.reason, _render_figure(partial(pl.noise, test))
        if (test.choice == "zinb") != bool(model.options.model_type.dropout):
            preferred_type = f"{test.choice}-conddisp"
    template = resources.files("dca").joinpath("report.html.jinja").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        version=__version__,
        options=asdict(model.options),
        summary=model.summary,
        cell_count=len(prediction.dataset.obs),
        gene_count=len(evidence),
        flat_genes=list(evidence.index[evidence == 0]),
        audit=audit.summarize(),
        groupings=list(audit.comparisons),
        disagreements=audit.get_disagreements().to_dict("records"),
        gain=gain,
        fit=prediction.fit and prediction.fit.values,
        min_useful_gain=MIN_USEFUL_GAIN,
        keys=model.covariate_keys,
        remove_batch=prediction.request.remove_batch,
        noise_message=noise_message,
        preferred_type=preferred_type,
        images=images,
        latent_images=latent_images,
    )
    with write_atomically(path, _is_report) as target:
        target.write_text(page, "utf-8", newline="")


def _draw_audit(audit: Audit, ax: Any) -> None:
    for axes, (name, (_, pairs)) in zip(np.ravel(ax), audit.comparisons.items(), strict=True):
        for disagrees, label, color in ((False, "agrees", "0.6"), (True, "disagrees", "C3")):
            counts, output = (
                pairs[pairs["disagrees"] == disagrees][["counts", "output"]].T.to_numpy() + 1
            )
            axes.scatter(counts, output, 4 + 8 * disagrees, color, label=label, linewidths=0)
        axes.axline((1, 1), (10, 10), color="black", linewidth=0.5)
        axes.set(xscale="log", yscale="log", xlabel="counts + 1", ylabel="output + 1")
        axes.set_title(f"each gene, summed by {name}")
        axes.legend(frameon=False)


def _sample_cells(prediction: AuditedPrediction, rng: np.random.Generator) -> AnnData:
    """Return a denoised sample of each large group, restricted to the groups' markers."""
    dataset, label_key, labels = (
        prediction.dataset,
        prediction.request.label_key,
        prediction.audit.clusters,
    )
    if label_key is not None:
        labels = get_labels(dataset.obs, label_key).reset_index(drop=True)[labels.index]
    names = labels.value_counts().index[:MAX_GROUPS]
    members = (labels.index[labels == name].to_numpy() for name in names)
    rows = np.sort(np.concatenate([sample_rows(m, MAX_CELLS // len(names), rng) for m in members]))
    obs = pd.DataFrame({"size_factors": prediction.cells.size_factor[rows]}, rows.astype(str))
    obs[label_key or "clusters of the counts"] = groups = to_natural_categories(
        labels[rows].astype(str)
    )
    for batch_key in prediction.model.covariate_keys.batch_keys:
        obs[batch_key] = to_natural_categories(dataset.obs[batch_key].iloc[rows].astype(str))

    counts = dataset.counts.read_rows(rows)[:, prediction.genes]
    markers = find_markers(counts, groups.codes, MARKERS_PER_GROUP)
    markers = markers[~prediction.gene_names[markers].duplicated()]
    prediction = replace(prediction, genes=prediction.genes[markers])
    fields = prediction.collect_fields(["mean", "latent"], rows)
    return AnnData(
        fields["mean"],
        obs,
        pd.DataFrame(index=prediction.gene_names.astype(str)),
        uns={"dca": {"results": {"mean": "X"}}},
        obsm={"X_dca": fields["latent"]},
        layers={COUNTS_LAYER: counts[:, markers]},
    )


def _render_figure(
    draw: Callable[..., Any], size: tuple[float, float] = (6, 3.3), axes_count: int = 1
) -> str:
    """Return a base64-encoded PNG image."""
    figure, file = Figure(size, layout="constrained"), io.BytesIO()
    draw(ax=figure.subplots(1, axes_count))
    figure.savefig(file, format="png", dpi=90)
    return base64.b64encode(file.getvalue()).decode()
