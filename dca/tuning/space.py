"""The options that a search varies, and hyperopt's TPE as the source of their next values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import hyperopt
from hyperopt import hp

from dca.errors import DCAError
from dca.options import Options, validate_choice

# A list is a choice. No range includes 0, so that all trials of a shape share a compiled program.
DEFAULT_SPACE: dict[str, Any] = {
    "hidden_size": [[64, 32, 64], [128, 64, 128], [32, 16, 32], [64]],
    "activation": ["relu", "elu"],
    # True has three times the weight, because disabling one of these seldom helps.
    **{
        name: [True] * 3 + [False] for name in ("batchnorm", "normalize_per_cell", "log1p", "scale")
    },
    "hidden_dropout": {"low": 1e-3, "high": 0.2, "log": True},
    "input_dropout": {"low": 0.01, "high": 0.5},
    "learning_rate": {"low": 1e-3, "high": 1e-2, "log": True},
    "l1_coef": {"low": 1e-10, "high": 1e-5, "log": True},
    "l2_coef": {"low": 1e-9, "high": 1e-4, "log": True},
    "ridge": {"low": 1e-6, "high": 1e-1, "log": True},
}
# These would change the cells, genes or molecules on which trials are compared.
_FIXED_OPTIONS = ("genes", "test_split", "random_state", "hold_out", "validation_split")

# Hyperopt's representation of a configuration, in which a choice is an index.
type Point = dict[str, Any]


class Space:
    def __init__(self, specification: Mapping[str, Any] | None, options: Options) -> None:
        if specification is None:
            has_dropout = options.model_type.dropout
            specification = {k: v for k, v in DEFAULT_SPACE.items() if k != "ridge" or has_dropout}
        if not isinstance(specification, Mapping) or not specification:
            raise DCAError("A search space maps option names to lists or ranges.")
        searchable = [name for name in vars(options) if name not in _FIXED_OPTIONS]
        for name in specification:
            validate_choice("A searched option", name, searchable)
        self.expressions = {name: _create_expression(name, v) for name, v in specification.items()}

    def __repr__(self) -> str:
        return str(hyperopt.pyll.as_apply(self.expressions))

    def suggest_point(self, history: Sequence[tuple[Point, float]], seed: int) -> Point:
        """Return the next point, given the earlier points and their losses.

        Hyperopt has no ask-and-tell interface, so this builds its trial documents.
        """
        domain, trials = hyperopt.Domain(lambda _: 0.0, self.expressions), hyperopt.Trials()
        for index, (point, loss) in enumerate(history):
            values = {label: [point[label]] if label in point else [] for label in domain.params}
            indices = {label: [index] * len(value) for label, value in values.items()}
            misc = {"tid": index, "cmd": domain.cmd, "idxs": indices, "vals": values}
            result = {"status": hyperopt.STATUS_OK, "loss": loss}
            (trial,) = trials.new_trial_docs([index], [None], [result], [misc])
            trials.insert_trial_doc(trial | {"state": hyperopt.JOB_STATE_DONE})
        trials.refresh()
        (trial,) = hyperopt.tpe.suggest([len(history)], domain, trials, seed, verbose=False)
        return {label: value[0].item() for label, value in trial["misc"]["vals"].items() if value}

    def get_values(self, point: Point) -> dict[str, Any]:
        """Return the options' values at a point."""
        return dict(hyperopt.space_eval(self.expressions, point))


def _create_expression(name: str, specification: Any) -> Any:
    if isinstance(specification, hyperopt.pyll.Apply):
        return specification
    if isinstance(specification, list | tuple) and specification:
        return hp.choice(name, list(specification))
    try:
        low, high = float(specification["low"]), float(specification["high"])
        if low < high and specification.get("log"):
            return hp.loguniform(name, math.log(low), math.log(high))
        if low < high:
            return hp.uniform(name, low, high)
    except (TypeError, LookupError, ValueError):
        pass
    raise DCAError(
        f'The space for {name} must be a list of choices, or a range such as {{"low": 0.001, '
        '"high": 0.1, "log": true}.'
    )
