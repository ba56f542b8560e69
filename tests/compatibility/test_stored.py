"""A search that the release 05fc6d6 began keeps its trials and its leaders, and goes on."""

import json
import shutil

import pytest

import liquidjax
from tests.compatibility.promises import (
    NO_RETRAINING,
    assert_run_keeps_its_trials,
    assert_search_keeps_its_trials,
    leaders,
    stored_trials,
)
from tests.compatibility.searches import FIXTURES, MARKETS, sequences, tune_arrays, tune_market

pytestmark = [pytest.mark.usefixtures("blank_charts", "remembered_trees"), NO_RETRAINING]

UNFINISHED = FIXTURES / "unfinished"


@pytest.mark.parametrize("name", MARKETS)
def test_an_unfinished_run_can_end_with_its_leaders(name, tmp_path):
    run = tune_market(name, shutil.copytree(UNFINISHED / name, tmp_path / name), generations=1)
    assert set(run.summary["ensemble"]) == leaders(UNFINISHED / name)


@pytest.mark.parametrize("name", MARKETS)
def test_an_unfinished_run_goes_on(name, tmp_path):
    run = tune_market(name, shutil.copytree(UNFINISHED / name, tmp_path / name), generations=2)
    assert_run_keeps_its_trials(run, UNFINISHED / name, total=8)
    finished = run.trials[run.trials.status == "ok"]
    assert run.summary["ensemble"][0] == finished.objective.idxmin()


def test_an_unfinished_array_search_gives_its_leader_and_goes_on(tmp_path):
    fixture = UNFINISHED / "arrays"
    folder = shutil.copytree(fixture, tmp_path / "arrays")
    leader = tune_arrays(folder, generations=1).best
    assert [leader.val_loss] == [stored_trials(fixture)[n]["val_loss"] for n in leaders(fixture)]
    assert leader.score(sequences(1)) == pytest.approx(leader.val_loss, rel=1e-4)

    result = tune_arrays(folder, generations=2)
    assert_search_keeps_its_trials(result, fixture, total=8)
    assert result.best.val_loss <= leader.val_loss


@pytest.mark.charts
def test_a_stored_sensitivity_is_shown_in_the_report(tmp_path):
    folder = shutil.copytree(UNFINISHED / "market", tmp_path / "run")
    tune_market("market", folder, generations=1)
    shutil.copy(FIXTURES / "sensitivity-1/sensitivity.json", folder)
    stored = json.loads((folder / "sensitivity.json").read_text())
    page = liquidjax.Run(folder).write_report().read_text()
    assert all(row["recommendation"] in page for row in stored["dimensions"])
