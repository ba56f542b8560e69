"""What the release 40c9f3c stored opens and forecasts as it did, and what it began goes on.

Only the public interface is used. Later trials need not be the release's, nor need the P&L.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import lora, swarm
from liquidjax.cli.main import main
from tests.compatibility import release_40c9f3c as release
from tests.compatibility.promises import (
    NO_RETRAINING,
    assert_run_keeps_its_trials,
    assert_search_keeps_its_trials,
    leaders,
    only_read,
    stored_trials,
)

pytestmark = [pytest.mark.usefixtures("blank_charts", "remembered_trees"), NO_RETRAINING]

STORED = Path(__file__).parents[1] / "fixtures/40c9f3c"
ARRAYS = json.loads((STORED / "expected/arrays.json").read_text())


@pytest.fixture(scope="module")
def bars():
    return release.read_bars(STORED)


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


@pytest.fixture
def stored(tmp_path):
    """A copy of all the fixtures, in which the test may change nothing."""
    with only_read(STORED, tmp_path / "stored") as folder:
        yield folder


def assert_rows(rows, file):
    expected = pd.read_csv(STORED / file)
    np.testing.assert_allclose(rows.forecast, expected.forecast, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(rows.position, expected.position)


def assert_forecasts(forecaster, bars, name):
    assert_rows(release.forecasts(forecaster, bars), f"expected/{name}.csv")


def assert_outputs(trial, name):
    assert trial.val_loss == ARRAYS[name]["val_loss"]
    np.testing.assert_allclose(release.outputs(trial).ravel(), ARRAYS[name]["outputs"], atol=1e-5)


def tune(bars, config, folder, generations):
    config = config | {"search.generations": generations}
    return liquidjax.tune(bars[: release.TUNED], config, folder, progress=False)


@pytest.mark.parametrize("name", ["run", "refit"])
def test_a_model_forecasts_as_it_did(name, stored, bars):
    assert_forecasts(liquidjax.load(stored / name), bars, name)


def test_a_run_shows_its_results(stored):
    run = liquidjax.Run(stored / "run")
    summary = json.loads((STORED / "run/summary.json").read_text())
    assert run.summary["ensemble"] == summary["ensemble"]
    assert run.summary["holdout"]["r2"] == summary["holdout"]["r2"]
    assert run.summary["verdict"]["text"] == summary["verdict"]["text"]
    assert run.config.target.clip == release.RUN["target.clip"]
    assert "ridge" in str(run).lower()
    assert_rows(run.holdout, "run/holdout.csv")
    assert_run_keeps_its_trials(run, STORED / "run", total=8)


@pytest.mark.charts
@pytest.mark.parametrize("name", ["run", "walk"])
def test_its_report_is_written(name, copy):
    folder = copy(name)
    assert main(["report", str(folder)]) == 0
    page = (folder / "report.html").read_text()
    assert "SIM" in page
    assert "<img" in page


def test_a_finished_run_keeps_its_model_and_can_be_extended(copy, bars):
    folder = copy("run")
    assert_forecasts(liquidjax.load(tune(bars, release.RUN, folder, 2)), bars, "run")
    best = liquidjax.Run(folder).trials.val_loss.min()

    run = tune(bars, release.RUN, folder, 3)
    assert_run_keeps_its_trials(run, STORED / "run", total=12)
    assert run.trials.val_loss[run.summary["ensemble"]].min() <= best
    assert np.isfinite(release.forecasts(liquidjax.load(run), bars).forecast).all()


def test_a_run_can_be_refitted(stored, bars, tmp_path):
    refitted = liquidjax.refit(stored / "run", bars[:-1], tmp_path / "refit", progress=False)
    assert refitted.cut_off == bars.time[-2]
    assert np.isfinite(refitted.predict(bars, start=bars.time[-1]).forecast).all()


def test_an_unfinished_run_can_end_as_the_average_of_its_leaders(copy, bars):
    run = tune(bars, release.UNFINISHED_RUN, copy("unfinished-run"), 3)
    assert set(run.summary["ensemble"]) == leaders(STORED / "unfinished-run")
    assert_forecasts(liquidjax.load(run), bars, "unfinished-run")


def test_an_unfinished_run_goes_on(copy, bars):
    run = tune(bars, release.UNFINISHED_RUN, copy("unfinished-run"), 4)
    assert_run_keeps_its_trials(run, STORED / "unfinished-run", total=8)
    assert set(run.summary["ensemble"]) & leaders(STORED / "unfinished-run")
    assert np.isfinite(release.forecasts(liquidjax.load(run), bars).forecast).all()


def test_an_adapter_of_an_average_forecasts_as_it_did_and_merges(stored, bars, tmp_path):
    run, adapter, merged = stored / "run", stored / "adapter", tmp_path / "merged"
    assert_forecasts(liquidjax.load(run, adapter), bars, "adapter")
    flags = f"--base={run}", f"--adapter={adapter}", f"--out={merged}"
    assert main(["adapter", "merge", *flags]) == 0
    assert_forecasts(liquidjax.load(merged), bars, "adapter")


def test_an_adapter_is_continued_from_its_own_weights(stored, bars, tmp_path):
    run, adapter = stored / "run", stored / "adapter"
    config = release.ADAPTER | {"adapter.learning_rate": 1e-12, "adapter.epochs": 1}
    later = liquidjax.adapt(run, bars, tmp_path / "later", config, adapter=adapter, progress=False)
    assert len(later.summary["continues"]) == 1
    assert lora.load(later).metadata["last_seen"] > lora.load(adapter).metadata["last_seen"]
    with pytest.warns(liquidjax.LiquidJaxWarning, match="trained or selected"):
        assert_forecasts(liquidjax.load(run, later), bars, "adapter")  # At that rate, none moved.


def test_a_stream_of_an_average_resumes(stored, bars):
    stream = liquidjax.load(stored / "run").resume(stored / "stream.npz")
    assert stream.time == bars.time[release.STREAMED - 1]
    assert_rows(release.follow(stream, bars[release.STREAMED :]), "expected/stream.csv")


def test_the_model_that_a_walk_left_in_force_forecasts_as_it_did(stored, bars):
    periods = stored / "walk/periods"
    assert_forecasts(liquidjax.load(periods / "0000/run", periods / "0001/adapter"), bars, "walk")


def test_more_bars_extend_a_walk(copy, bars):
    folder, before = copy("walk"), len(pd.read_csv(STORED / "walk/holdout.csv"))
    walk = release.walk_forward(bars, folder)
    assert_rows(walk.holdout[:before], "walk/holdout.csv")
    assert len(walk.holdout) == before + release.ALL - release.WALKED
    assert len(walk.periods) == 3
    assert walk.latest == (folder / "periods/0000/run", folder / "periods/0002/adapter")
    assert len(lora.load(walk.latest[1]).metadata["continues"]) == 1


@pytest.mark.parametrize("name", release.SEARCHES)
def test_an_array_search_gives_its_leader_and_goes_on(name, copy):
    folder = copy(name)
    leader = release.tune_arrays(name, folder, generations=2).best
    assert_outputs(leader, name)

    result = release.tune_arrays(name, folder, generations=3)
    assert_search_keeps_its_trials(result, STORED / name, total=12)
    if name == "search":
        assert result.best.val_loss <= leader.val_loss
    else:
        assert result.best.val_metric >= leader.val_metric
        cells = [trial["hyperparameters"]["cell"] for trial in stored_trials(STORED / name)]
        assert [trial.particle["cell"] for trial in result.trials[:8]] == cells


@pytest.mark.parametrize("name", release.TRIALS)
def test_a_saved_trial_computes_what_it_did(name, stored):
    trial = swarm.load(stored / "trials" / name, release.DECAY if name == "own-cell" else None)
    assert_outputs(trial, name)
    assert trial.score(release.sequences(1)) == pytest.approx(trial.val_loss, rel=1e-4)
    if name == "adapted":
        norms = release.update_norms(trial.adapter)
        assert norms == pytest.approx(ARRAYS[name]["update_norms"], rel=1e-4)
