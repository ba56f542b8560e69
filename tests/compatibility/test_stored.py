"""What earlier releases stored opens unchanged, and their searches keep their trials and go on."""

import json
import shutil

import numpy as np
import pytest

import liquidjax
from liquidjax import lora, market
from liquidjax.cli.main import main
from liquidjax.forecast.walk_forward.result import Walk
from liquidjax.store import models
from liquidjax.store.runs import RunFolder
from liquidjax.store.trials import SearchFolder
from tests.compatibility.promises import (
    NO_RETRAINING,
    assert_run_keeps_its_trials,
    assert_search_keeps_its_trials,
    leaders,
    only_read,
    stored_trials,
)
from tests.compatibility.searches import FIXTURES, MARKETS, sequences, tune_arrays, tune_market
from tests.small import flags

pytestmark = [pytest.mark.usefixtures("blank_charts", "remembered_trees"), NO_RETRAINING]

UNFINISHED = FIXTURES / "unfinished"
BARS = FIXTURES / "format-1/bars.dbn.zst"


def test_everything_stored_opens_from_a_read_only_folder_and_stays_as_it_is(tmp_path):
    with only_read(FIXTURES, tmp_path / "fixtures") as stored:

        def holding(name):
            found = sorted(path.parent for path in stored.rglob(name))
            assert found
            return found

        for path in holding("config.json"):
            RunFolder(path).require_manifest()
            assert len(RunFolder(path).read_trials()) == _count_trials(path)
        for path in holding("search.json"):
            SearchFolder(path).read_manifest()
            assert len(SearchFolder(path).read_trials()) == _count_trials(path)
        for path in holding("summary.json"):
            results = Walk(path) if (path / "walk.json").exists() else liquidjax.Run(path)
            assert results.summary["verdict"]["text"].split()[0] in str(results)
            assert len(results.holdout) == results.summary["holdout"]["bars"]
        for path in holding("_CHECKPOINT_METADATA"):
            if path.name in ("adapter", "adapter-1"):
                assert lora.load(path).adapter
            elif path.name == "model":
                assert liquidjax.load(path).params
            elif path.name != "checksums-1":  # A leader, or a saved trial.
                assert models.weights_of(models.read(path), 0)


def _count_trials(folder):
    return len(stored_trials(folder)) if (folder / "trials.jsonl").exists() else 0


@pytest.mark.parametrize("name", ["format-1/run", "format-2/folds", "format-2/volatility"])
def test_a_finished_run_can_be_extended(name, tmp_path):
    folder, bars = shutil.copytree(FIXTURES / name, tmp_path / "run"), market.read_bars(BARS)
    before = liquidjax.Run(folder)
    config, total = before.config, len(before.trials) + before.config.search.particles
    config.search.generations += 1
    run = liquidjax.tune(bars, config, folder, progress=False)
    assert_run_keeps_its_trials(run, FIXTURES / name, total)
    assert run.summary["best"]["val_loss"] <= before.summary["best"]["val_loss"]
    assert (run.config.train.schedule, run.config.search.halving) == ("constant", False)
    assert "log returns" not in str(run)
    card = liquidjax.load(run).backtest(bars, start=run.holdout["time"][0])
    np.testing.assert_allclose(card.rows["forecast"], run.holdout["forecast"], atol=1e-4)


@pytest.mark.parametrize("name", MARKETS)
def test_an_unfinished_run_can_end_with_its_leaders(name, tmp_path):
    run = tune_market(name, shutil.copytree(UNFINISHED / name, tmp_path / name), generations=1)
    assert set(run.summary["ensemble"]) == leaders(UNFINISHED / name)


@pytest.mark.parametrize("name", MARKETS)
def test_an_unfinished_run_goes_on_with_no_flag_for_the_defaults_that_changed(
    name, tmp_path, capsys
):
    folder = shutil.copytree(UNFINISHED / name, tmp_path / name)
    as_first_given = flags(MARKETS[name] | {"search.generations": 2})
    assert main(["tune", f"--data={BARS}", f"--workdir={folder}", *as_first_given]) == 0
    said, run = capsys.readouterr().err, liquidjax.Run(folder)
    assert "search.halving=False" in said
    assert "trained again" not in said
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
