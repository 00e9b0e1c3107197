"""Where each result is stored in an AnnData, whether an object or a file."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from dca import __version__
from dca.analysis.audit import AuditedPrediction
from dca.errors import DCAError
from dca.inference.fields import FIELDS, OutputRequest
from dca.inference.prediction import OutputPlan
from dca.options import Options, validate_choice

MODES = ("denoise", "latent", "full")
COUNTS_LAYER = "dca_counts"
# The optional results that describe one fit, and would be wrong beside the results of the next.
_FIT_PATHS = [
    *(field.anndata_path for field in FIELDS.values() if field.kind != "latent"),
    "obs/dca_fit_score",
    "obs/dca_is_novel",
    "var/X_dca_dispersion",
    "uns/dca_loss_history",
]


@dataclass(frozen=True)
class AnnDataLayout:
    mode: str = "denoise"
    key_added: str | None = None
    return_info: bool = False

    def __post_init__(self) -> None:
        validate_choice("mode", self.mode, MODES)
        key = self.key_added
        if key is not None and (not isinstance(key, str) or not key or "/" in key):
            raise DCAError(f"key_added must be a name without '/'; got {key!r}.")

    @property
    def replaces_x(self) -> bool:
        return self.mode != "latent" and self.key_added is None

    def get_paths(self, options: Options, request: OutputRequest) -> dict[str, str]:
        """Return the path, such as ``obsm/X_dca``, of each field to write."""
        names = [request.output] if self.mode != "latent" else []
        names += ["latent"] if self.mode != "denoise" else []
        names += request.get_optional_fields(options.model_type, self.return_info)
        output_path = "X" if self.key_added is None else f"layers/{self.key_added}"
        return {name: FIELDS[name].anndata_path or output_path for name in names}

    def estimate_bytes(self, plan: OutputPlan) -> int:
        """Return an upper bound on the size of the fields."""
        matrix_count = len(self.get_paths(plan.options, plan.request).keys() - {"latent"})
        row_size = matrix_count * len(plan.genes) + max(plan.options.hidden_size)
        return 4 * len(plan.dataset.obs) * row_size

    def create_annotations(
        self, prediction: AuditedPrediction
    ) -> tuple[dict[str, Any], pd.DataFrame, dict[str, Any]]:
        """Return the columns to add to ``obs`` and ``var``, and the entries for ``uns``."""
        model, table = prediction.model, prediction.get_gene_table()
        var = table[["evidence"]].set_axis(["dca_evidence"], axis=1)
        if self.return_info and "dispersion" in table:
            var["X_dca_dispersion"] = table["dispersion"].to_numpy()
        record: dict[str, Any] = {
            "version": __version__,
            "ae_type": model.options.ae_type,
            "results": self.get_paths(model.options, prediction.request),
            "audit": prediction.audit.summarize(),
            **{k: model.summary[k] for k in ("held_out_gain", "type_reason") if k in model.summary},
        }
        obs = {"size_factors": prediction.cells.size_factor}
        if prediction.fit:
            record.pop("held_out_gain", None)
            record |= prediction.fit.values
            obs |= {name: column.to_numpy() for name, column in prediction.fit.table.items()}
        keys = model.covariate_keys
        arguments = {
            "batch_key": model.batch_key,
            "continuous_keys": list(keys.continuous_keys),
            "size_factor_key": keys.size_factor_key,
            "condition_key": keys.condition_key,
        }
        record |= {name: value for name, value in arguments.items() if value}
        if keys.effect_keys:
            record["batch_removed_from_latent"] = True
            record["batch_removed_from_expression"] = prediction.request.remove_batch
        uns = {"dca": record}
        if self.return_info:
            uns["dca_loss_history"] = {name: list(values) for name, values in model.history.items()}
        return {name: obs[name] for name in obs if name not in keys.all_keys}, var, uns

    def create_slots(self, prediction: AuditedPrediction) -> dict[str, Any]:
        """Return the input's annotations for the output genes, with DCA's added, by slot."""
        dataset, genes = prediction.dataset, prediction.genes
        obs, var, uns = self.create_annotations(prediction)
        source = dataset.read_annotations()
        slot_names = ("obsm", "obsp", "varm", "varp", "layers", "uns")
        slots = {slot: dict(source.get(slot, {})) for slot in slot_names}
        for name, value in slots["varm"].items():
            slots["varm"][name] = value.iloc[genes] if hasattr(value, "iloc") else value[genes]
        slots["varp"] = {name: value[genes][:, genes] for name, value in slots["varp"].items()}
        frames = {"obs": dataset.obs.copy(), "var": dataset.var.iloc[genes].copy()}
        remove_stale_fields(slots | frames)
        frames["obs"] = frames["obs"].assign(**obs)
        frames["var"][var.columns] = var.to_numpy()
        slots["uns"] |= uns
        return frames | slots


def remove_stale_fields(slots: MutableMapping[str, Any]) -> None:
    for path in filter(None, _FIT_PATHS):
        slot, _, name = path.partition("/")
        if name in slots[slot]:
            del slots[slot][name]
