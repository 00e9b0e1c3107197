"""The cell annotations that a model uses: batches, continuous covariates and the condition."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from dca.core import Array
from dca.errors import DCAError, format_names

MAX_BATCHES = 1000
MAX_CONTINUOUS_KEYS = 20
# A log-linear effect is not extrapolated beyond this many standard deviations.
MAX_Z_SCORE = 5.0

type Keys = str | Sequence[str] | None
type Batch = tuple[str, ...]


@dataclass(frozen=True)
class CovariateKeys:
    """Names of ``obs`` columns."""

    batch_keys: tuple[str, ...] = ()
    continuous_keys: tuple[str, ...] = ()
    size_factor_key: str | None = None
    condition_key: str | None = None

    @classmethod
    def from_arguments(
        cls,
        batch_key: Keys,
        continuous_keys: Keys,
        size_factor_key: str | None,
        condition_key: str | None = None,
    ) -> Self:
        def to_tuple(keys: Keys) -> tuple[str, ...]:
            items: Any = keys if pd.api.types.is_list_like(keys) else [keys]
            return tuple(dict.fromkeys(key for key in items if key is not None))

        keys = cls(to_tuple(batch_key), to_tuple(continuous_keys), size_factor_key, condition_key)
        if invalid := [key for key in keys.all_keys if not isinstance(key, str)]:
            raise DCAError(f"A covariate must be the name of one obs column; got {invalid[0]!r}.")
        if len(keys.continuous_keys) > MAX_CONTINUOUS_KEYS:
            raise DCAError(f"continuous_keys can name at most {MAX_CONTINUOUS_KEYS} columns.")
        return keys

    @property
    def effect_keys(self) -> tuple[str, ...]:
        """The columns whose effects are removed from the latent space."""
        return (*self.batch_keys, *self.continuous_keys)

    @property
    def all_keys(self) -> tuple[str, ...]:
        others = (self.size_factor_key, self.condition_key)
        return (*self.effect_keys, *(key for key in others if key is not None))


@dataclass(frozen=True)
class Covariates:
    """Encodes the annotations. A batch is a combination of values of the batch columns.

    ``moments`` holds the mean and the standard deviation of each continuous covariate.
    """

    keys: CovariateKeys
    batches: tuple[Batch, ...]
    moments: Array
    conditions: tuple[str, ...] = ()

    @classmethod
    def fit(cls, obs: pd.DataFrame, keys: CovariateKeys, rows: Array) -> Self:
        """``rows`` are the fitted cells."""
        values = _get_matrix(obs, keys.continuous_keys)[rows]
        for key, spread in zip(keys.continuous_keys, np.ptp(values, axis=0), strict=True):
            if not spread:
                raise DCAError(f"The continuous covariate {key!r} is the same in all cells.")
        moments = np.array([values.mean(axis=0), values.std(axis=0)])
        covariates = cls(keys, (), moments).add_batches(obs, len(obs) / 2)
        return covariates if keys.condition_key is None else covariates.fit_conditions(obs)

    @property
    def keeps_condition(self) -> bool:
        return bool(self.conditions and self.keys.effect_keys)

    @property
    def batch_count(self) -> int:
        return max(1, len(self.batches))

    def add_batches(self, obs: pd.DataFrame, limit: float = MAX_BATCHES) -> Self:
        """Append the batches of these cells that are unknown, in sorted order."""
        if not self.keys.batch_keys:
            return self
        added = sorted(set(self._get_batches(obs).unique()) - set(self.batches))
        if len(added) > min(MAX_BATCHES, limit):
            raise DCAError(
                f"The batch key {format_names(self.keys.batch_keys)} has {len(added)} different "
                f"values for {len(obs)} cells. There can be at most {MAX_BATCHES} batches, of two "
                "cells or more on average. For a quantity, use continuous_keys (--continuous-key)."
            )
        return replace(self, batches=(*self.batches, *added))

    def fit_conditions(self, obs: pd.DataFrame) -> Self:
        """Take the conditions of these cells, unless they determine a covariate."""
        key = str(self.keys.condition_key)
        labels = get_labels(obs, key)
        conditions = tuple(sorted(labels.unique()))
        if len(conditions) > min(MAX_BATCHES, len(obs) / 2):
            raise DCAError(
                f"condition_key={key!r} has {len(conditions)} values, which is too many."
            )
        for name in self.keys.effect_keys if len(conditions) > 1 else ():
            values = _get_column(obs, name)
            if values.groupby(labels.to_numpy()).nunique().max() == 1 < values.nunique():
                raise DCAError(
                    f"The design cannot separate {name!r} from the condition {key!r}: they are "
                    f"confounded, since each condition has only one value of {name!r}. A condition "
                    "needs several samples, or a batch that it shares with another."
                )
        return replace(self, conditions=conditions)

    def encode_batches(self, obs: pd.DataFrame) -> Array:
        """Return each cell's index in ``batches``, which must include its batch."""
        if not self.keys.batch_keys:
            return np.zeros(len(obs), "i4")
        known = pd.MultiIndex.from_tuples(self.batches)
        return np.asarray(known.get_indexer(self._get_batches(obs)), "i4")

    def encode_conditions(self, obs: pd.DataFrame) -> Array:
        """Return each cell's index in ``conditions``, or -1. Only ``remove_batch`` needs one."""
        if self.keys.condition_key not in obs:
            return np.full(len(obs), -1, "i4")
        labels = obs[self.keys.condition_key].astype(str)
        return np.asarray(pd.Index(self.conditions).get_indexer(labels), "i4")

    def encode_continuous(self, obs: pd.DataFrame) -> Array:
        """Return cells × covariates z-scores."""
        mean, deviation = self.moments
        z_scores = (_get_matrix(obs, self.keys.continuous_keys) - mean) / deviation
        return np.asarray(z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE), "f4")

    def _get_batches(self, obs: pd.DataFrame) -> pd.MultiIndex:
        return pd.MultiIndex.from_arrays([_get_batch_labels(obs, k) for k in self.keys.batch_keys])


def get_labels(obs: pd.DataFrame, key: str) -> pd.Series:
    """Return a column as strings."""
    return _get_column(obs, key).astype(str)


def get_numbers(obs: pd.DataFrame, key: str) -> Array:
    """Return a column as finite numbers. ``--metadata`` gives every column as strings."""
    column = _get_column(obs, key)
    if not pd.api.types.is_numeric_dtype(column):
        column = pd.to_numeric(column.astype(object), errors="coerce")
    values = column.to_numpy("f8")
    if not (is_finite := np.isfinite(values)).all():
        examples = format_names(obs[key][~is_finite].astype(str).unique())
        raise DCAError(
            f"The column {key!r} must hold finite numbers, and has {examples}. For categories, use "
            "batch_key (--batch-key)."
        )
    return np.asarray(values)


def _get_matrix(obs: pd.DataFrame, keys: Sequence[str]) -> Array:
    return np.array([get_numbers(obs, key) for key in keys]).reshape(len(keys), len(obs)).T


def _get_batch_labels(obs: pd.DataFrame, key: str) -> pd.Series:
    column = _get_column(obs, key)
    labels = column.astype(str)
    # Text such as "1.1" and "1.2" may name batches, unless it has as many values as a quantity.
    if pd.api.types.is_float_dtype(column) or labels.nunique() > len(obs) / 20:
        numbers = pd.to_numeric(labels.drop_duplicates(), errors="coerce")
        if numbers.notna().all() and (pd.api.types.is_float_dtype(column) or any(numbers % 1)):
            raise DCAError(
                f"The batch key {key!r} holds floating-point numbers. Pass a quantity as "
                "continuous_keys (--continuous-key), or convert batch numbers to strings."
            )
    return labels


def _get_column(obs: pd.DataFrame, key: str) -> pd.Series:
    """The column must have no missing values."""
    if key not in obs:
        existing = f"Their columns are {format_names(obs, 20)}. " if len(obs.columns) else ""
        raise DCAError(
            f"The cells have no column {key!r}. {existing}On the command line, --metadata adds "
            "columns."
        )
    if (is_missing := obs[key].isna()).any():
        cell_names = format_names(obs.index[is_missing])
        raise DCAError(f"The column {key!r} is empty for the cells {cell_names}.")
    return obs[key]
