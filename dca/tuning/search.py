"""Search for the options that best predict held-out molecules."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dca.core import create_generator, match_prefix, run_jobs, write_atomically
from dca.data.dataset import Dataset
from dca.errors import DCAError, translate_read_errors
from dca.options import Options, validate_integer
from dca.preprocessing.covariates import CovariateKeys
from dca.training.checkpoint import compute_fingerprint
from dca.tuning.trial import SearchTask, Trial, run_trial
from dca.writers.tsv import escape_formula

logger = logging.getLogger(__name__)

# A trial is pruned when it trails the median of the finished trials, but not in its first rounds.
GRACE_ROUNDS = 8
MIN_TRIALS_FOR_PRUNING = 4
MAX_FINALISTS = 8
CONFIRMATION_SEEDS = 2

_is_journal_file = match_prefix('{"search": "')
_is_best_file = match_prefix('{\n  "network_kwds": {')
_is_trials_file = match_prefix("trial\tgain\tstatus\t")


@dataclass(frozen=True)
class SearchResult:
    """``options`` are the best trial's. ``trials`` has a row per trial, the baseline first."""

    options: Options
    trials: pd.DataFrame

    @property
    def best(self) -> dict[str, Any]:
        """The best options as keyword arguments: ``dca(adata, **result.best)``."""
        return self.options.to_arguments()

    def write_files(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        with write_atomically(directory / "best.json", _is_best_file) as target:
            target.write_text(json.dumps(self.best, indent=2) + "\n", "utf-8", newline="")
        with write_atomically(directory / "trials.tsv", _is_trials_file) as target:
            escaped = self.trials.map(lambda v: escape_formula(v) if isinstance(v, str) else v)
            escaped.to_csv(target, sep="\t", lineterminator="\n")


class SearchPlan(NamedTuple):
    """Finished trials are recorded in ``journal_directory``, from which the same search resumes."""

    trial_count: int
    trial_epochs: int
    space: Mapping[str, Any] | None
    journal_directory: Path | None
    client: Any


def run_search(
    dataset: Dataset, options: Options, keys: CovariateKeys, plan: SearchPlan
) -> SearchResult:
    # Importing hyperopt is slow.
    from dca.tuning.space import Space

    trial_count = validate_integer("The number of trials", plan.trial_count, minimum=1)
    space = Space(plan.space, options)
    task = SearchTask.from_dataset(dataset, replace(options, epochs=plan.trial_epochs), keys)
    fingerprint = compute_fingerprint(task.options, space, keys, task.test.data)
    journal_path = plan.journal_directory and plan.journal_directory / "search.json"
    journal = _Journal(journal_path, fingerprint)
    if trials := journal.load_trials():
        logger.info("Resuming the search after %d trials.", len(trials))

    def propose_trials() -> Iterator[Trial]:
        for number in sorted(set(range(trial_count)) - {t.number for t in trials}):
            if number == 0:
                yield Trial(0, {}, {})
                continue
            worst = min((t.gain for t in trials if t.gain is not None), default=0.0)
            sampled = (t for t in trials if t.number)
            history = [(t.point, -(worst if t.gain is None else t.gain)) for t in sampled]
            seed = create_generator(options.random_state, f"trial {number}").integers(2**31)
            point = space.suggest_point(history, int(seed))
            yield Trial(number, point, space.get_values(point), _compute_pruning_limits(trials))

    for proposed, outcome in run_jobs(run_trial, task, propose_trials(), plan.client):
        if isinstance(outcome, BaseException):
            outcome = replace(proposed, limits=[], error=f"{type(outcome).__name__}: {outcome}")
        trials.append(outcome)
        journal.save_trials(trials)
        message = outcome.error or f"gain {outcome.gain:.4f} after {outcome.epochs:.3g} epochs"
        logger.info("Trial %d of %d: %s", outcome.number + 1, trial_count, message)

    trials.sort(key=lambda t: t.number)
    if all(t.gain is None for t in trials):
        raise DCAError(f"Every trial failed. The first raised {trials[0].error}")
    gains = _confirm_gains(trials, task, plan.client)
    best = max((t for t in trials if t.number in gains), key=lambda t: gains[t.number])
    logger.info("Trial %d is best, with a mean gain of %.4f.", best.number + 1, gains[best.number])
    rows = [
        {key: getattr(t, key) for key in ("gain", "status", "epochs", "seconds")}
        | {"confirmed_gain": gains.get(t.number)}
        | {name: t.values.get(name, getattr(options, name)) for name in space.expressions}
        | {"error": t.error}
        for t in trials
    ]
    table = pd.DataFrame(rows, pd.Index([t.number + 1 for t in trials], name="trial"))
    return SearchResult(replace(options, **best.values), table)


def _confirm_gains(trials: list[Trial], task: SearchTask, client: Any) -> dict[int, float]:
    """Return the mean gain over further seeds of the first trial and of the best tenth.

    The maximum of many single runs is biased upwards by seed noise.
    """
    ranked = sorted((t for t in trials if t.gain is not None), key=lambda t: -(t.gain or 0))
    finalists = ranked[: int(np.clip(len(trials) // 10, 1, MAX_FINALISTS))]
    gains = {t.number: [t.gain or 0.0] for t in ranked if t in finalists or t.number == 0}
    repeats = (
        Trial(t.number, t.point, t.values | {"random_state": task.options.random_state + offset})
        for t in trials
        if t.number in gains and len(gains) > 1
        for offset in range(1, CONFIRMATION_SEEDS + 1)
    )
    for repeat, outcome in run_jobs(run_trial, task, repeats, client):
        has_failed = isinstance(outcome, BaseException)
        gains[repeat.number].append(-math.inf if has_failed else outcome.gain)
    return {number: float(np.mean(values)) for number, values in gains.items()}


def _compute_pruning_limits(trials: list[Trial]) -> list[float]:
    curves = [t.curve for t in trials if t.status == "ok"]
    if len(curves) < MIN_TRIALS_FOR_PRUNING:
        return []
    length = max(map(len, curves))
    medians = np.median([np.pad(c, (0, length - len(c)), "edge") for c in curves], axis=0)
    return [math.inf] * GRACE_ROUNDS + list(medians[GRACE_ROUNDS // 2 : -GRACE_ROUNDS // 2])


class _Journal(NamedTuple):
    path: Path | None
    fingerprint: str

    def load_trials(self) -> list[Trial]:
        """Return no trials if the file belongs to another search."""
        if self.path is None or not self.path.is_file() or not _is_journal_file(self.path):
            return []
        with translate_read_errors(self.path, ValueError, LookupError, TypeError):
            saved = json.loads(self.path.read_text("utf-8"))
            is_same_search = saved["search"] == self.fingerprint
            return [Trial(**trial) for trial in saved["trials"]] if is_same_search else []

    def save_trials(self, trials: list[Trial]) -> None:
        if self.path is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            saved = {"search": self.fingerprint, "trials": list(map(asdict, trials))}
            with write_atomically(self.path, _is_journal_file) as target:
                target.write_text(json.dumps(saved), "utf-8")
