"""The search over options."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import read_table
from hyperopt import hp

from dca.__main__ import main
from dca.api import DCAError, dca, search
from dca.options import Options
from dca.tuning.space import Space
from dca.tuning.trial import run_trial

LEARNING_RATE_SPACE = {"learning_rate": {"low": 1e-6, "high": 1e-2, "log": True}}


def test_hyper_flags_search_and_fit_the_best_options(adata, table_path, run_cli):
    output_directory = run_cli(
        table_path, "--hyper", "--hypern", 3, "--hyperepoch", 2, "--type", "zinb"
    )
    trials = pd.read_csv(
        output_directory / "hyperopt_results/trials.tsv", sep="\t", index_col="trial"
    )
    assert list(trials.index) == [1, 2, 3]
    assert trials["epochs"].max() == 2
    assert trials.loc[1, ["learning_rate", "ridge"]].tolist() == [Options.learning_rate, 0]
    assert {"hidden_size", "activation", "batchnorm", "log1p", "l1_coef"} < set(trials)

    best = json.loads((output_directory / "hyperopt_results/best.json").read_text("utf-8"))
    assert best["learning_rate"] == pytest.approx(
        trials.loc[trials["confirmed_gain"].idxmax(), "learning_rate"]
    )
    dca(adata, **best)
    np.testing.assert_allclose(
        read_table(output_directory / "mean.tsv").T, adata.X, rtol=1e-6, atol=1e-6
    )


def test_search_improves_on_the_baseline_and_prunes_trials(adata):
    result = search(adata, 25, 20, space=LEARNING_RATE_SPACE, learning_rate=1e-6)
    trials = result.trials
    assert trials["gain"].max() > trials.loc[1, "gain"] + 0.05
    assert result.best["learning_rate"] > 1e-4
    pruned = trials[trials["status"] == "stopped"]
    assert len(pruned) > 3
    assert pruned["epochs"].median() < 20
    assert pruned["gain"].max() < trials["gain"].max()


def test_tpe_learns_from_earlier_trials():
    space, history = Space({"ridge": hp.uniform("ridge", 0, 1)}, Options()), []
    for seed in range(80):
        point = space.suggest_point(history, seed)
        history.append((point, abs(space.get_values(point)["ridge"] - 0.8)))
    losses = [loss for _, loss in history]
    # Random draws would give a median of 0.3.
    assert np.median(losses[20:]) < 0.2


def test_failed_trial_is_recorded(adata):
    result = search(adata, 3, 2, space={"activation": ["nope"]})
    assert list(result.trials["status"]) == ["ok", "failed", "failed"]
    assert "Unknown activation" in result.trials.loc[2, "error"]
    assert result.best["activation"] == "relu"


@pytest.mark.parametrize(
    ("space", "cause"),
    [({"depth": [1]}, "'depth'"), ({"ridge": 3}, "list of choices"), ([], "maps option names")],
)
def test_invalid_space(space, cause, adata):
    with pytest.raises(DCAError, match=cause):
        search(adata, 2, space=space)


def test_interrupted_search_resumes(table_path, run_cli, output_directory, tmp_path, monkeypatch):
    (tmp_path / "space.json").write_text(json.dumps(LEARNING_RATE_SPACE))
    flags = [
        "--hyper",
        "--hypern",
        "5",
        "--hyperepoch",
        "2",
        "--hyperspace",
        tmp_path / "space.json",
    ]
    expected = (run_cli(table_path, *flags) / "hyperopt_results/best.json").read_text()
    trial_numbers = []

    def interrupt_fourth_trial(task, trial):
        trial_numbers.append(trial.number)
        if len(trial_numbers) == 4:
            raise KeyboardInterrupt
        return run_trial(task, trial)

    monkeypatch.setattr("dca.tuning.search.run_trial", interrupt_fourth_trial)
    assert main(list(map(str, [table_path, output_directory, "-e", 4, *flags]))) == 130
    assert (run_cli(table_path, *flags) / "hyperopt_results/best.json").read_text() == expected
    assert trial_numbers[:6] == [0, 1, 2, 3, 3, 4]
