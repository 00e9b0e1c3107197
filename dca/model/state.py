"""A fitted model as plain values and arrays."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from dca.core import Weights
from dca.loss import LOG_THETA_RANGE
from dca.network import Architecture
from dca.options import Options
from dca.postprocessing.alignment import Alignment
from dca.postprocessing.batch_correction import BatchCorrection
from dca.postprocessing.condition_effect import ConditionEffect
from dca.postprocessing.integration import Integration
from dca.postprocessing.residual_correction import ResidualCorrection
from dca.postprocessing.shrinkage import Shrinkage
from dca.postprocessing.stage import Stage
from dca.preprocessing.covariates import CovariateKeys
from dca.preprocessing.genes import select_columns
from dca.preprocessing.preprocessor import Preprocessor

# In the order in which they are fitted and applied.
STAGE_TYPES: tuple[type[Stage], ...] = (
    Alignment,
    Shrinkage,
    BatchCorrection,
    ResidualCorrection,
    ConditionEffect,
    Integration,
)


@dataclass(frozen=True, eq=False)
class ModelState:
    """Everything that prediction needs. It is never modified."""

    options: Options
    preprocessor: Preprocessor = field(repr=False)
    networks: tuple[Weights, ...] = field(repr=False)
    stages: tuple[Stage, ...] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)

    @property
    def weights(self) -> Weights:
        """The first network, which gives the latent space, θ and π."""
        return self.networks[0]

    @property
    def architecture(self) -> Architecture:
        return Architecture.from_options(self.options, self.preprocessor.genes.column_count)

    @property
    def shrinkage(self) -> Shrinkage:
        return next(stage for stage in self.stages if isinstance(stage, Shrinkage))

    @property
    def covariate_keys(self) -> CovariateKeys:
        return self.preprocessor.covariates.keys

    @property
    def batch_key(self) -> str | list[str] | None:
        """The ``obs`` column that holds the batch, or a list if there are several."""
        keys = self.covariate_keys.batch_keys
        return list(keys) if len(keys) > 1 else next(iter(keys), None)

    @property
    def history(self) -> dict[str, list[float]]:
        """``loss``, ``val_loss`` and ``lr`` for each epoch."""
        return dict(self.summary["history"])

    def gene_table(self) -> pd.DataFrame:
        """Return the fitted values of each gene of the training data.

        Returns
        -------
        pandas.DataFrame
            The columns ``evidence`` and ``f_ratio``, and ``dispersion`` for the types ``nb`` and
            ``zinb``. Genes that are not modelled have NaN.
        """
        genes = self.preprocessor.genes
        shrinkage = self.shrinkage
        score = shrinkage.score.copy()
        for stage in self.stages:
            if isinstance(stage, ResidualCorrection):
                np.maximum.at(score, stage.columns, stage.score)
        table = pd.DataFrame(index=genes.names)
        table["evidence"] = select_columns(score, genes.columns)
        table["f_ratio"] = select_columns(shrinkage.f_ratio, genes.columns)
        if self.options.model_type.dispersion == "gene":
            theta = np.exp(self.weights["dispersion.bias"].clip(*LOG_THETA_RANGE))
            table["dispersion"] = select_columns(
                shrinkage.adjust_dispersion(theta), genes.columns, 1
            )
        table.loc[~genes.is_modelled] = np.nan
        return table
