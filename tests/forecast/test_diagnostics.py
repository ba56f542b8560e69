"""The monitor, the optimizers and sensitivity, as a run has them."""

import dataclasses
import json
import re
import shutil
import sys

import numpy as np
import pytest

import liquidjax
from liquidjax import LiquidJaxError, LiquidJaxWarning, market, swarm
from liquidjax.forecast.settings import THRESHOLDS, Settings
from liquidjax.forecast.tuning import conclusion
from liquidjax.forecast.tuning.study import Study
from liquidjax.market.bars import fingerprint
from tests.small import SMALL, contents, trials

BRIEF = SMALL | {"search.generations": 1, "train.epochs": 2}
ONE = {"hyperparameters.hidden_size": 20, "hyperparameters.backbone_depth": 1, "train.epochs": 4}
SWEPT = ("momentum", "weight_decay", "epsilon", "hidden_size", "tau_min", "tau_max", "dropout")
ONLY_THE_RATE = {"leave_out": [*SWEPT, "gradient_clip", "batch_size"], "seeds": 2, "points": 2}


@pytest.fixture(autouse=True)
def reports_without_charts(monkeypatch):
    """Here a report is only the analysis that it was given."""
    monkeypatch.setattr(conclusion, "report_html", lambda *parts: json.dumps(parts[-1]))


@pytest.fixture
def copy(run, tmp_path):
    return liquidjax.Run(shutil.copytree(run, tmp_path / "copy"))


def tune(bars, folder, config=BRIEF):
    return liquidjax.tune(bars, config, folder, progress=False)


def analyse(run, data, **options):
    return run.sensitivity(data, progress=False, **ONLY_THE_RATE | options)


def scalars(folder, name):
    pytest.importorskip("tensorboardX")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return [point.value for point in events.EventAccumulator(str(folder)).Reload().Scalars(name)]


def test_the_chosen_optimizer_trains_the_search_and_the_refit(bars, tmp_path, monkeypatch):
    config = BRIEF | {"train.optimizer": "sgd", "train.momentum": 0.5}
    run, settings = tune(bars, tmp_path / "run", config), Settings.parse(config)
    best, study = run.summary["best"], Study(bars, settings.splits(bars), settings)
    particle = settings.particle(best["hyperparameters"], best["trial"]) | {"momentum": 0.5}
    by_sgd, by_adamw = (
        swarm.evaluate([particle], study.train, study.validation, **keywords)[0]
        for keywords in (study.keywords | {"optimizer": name} for name in ("sgd", "adamw"))
    )
    assert best["val_loss"] == pytest.approx(by_sgd.val_loss, rel=1e-5)
    assert best["val_loss"] != pytest.approx(by_adamw.val_loss, rel=1e-3)
    with pytest.raises(LiquidJaxError, match="optimizer was sgd, not adamw"):
        tune(bars, run.path)

    def refuse(self, particles, *_):
        raise LiquidJaxError(f"{self.optimizer} at {particles[0]['momentum']}")

    monkeypatch.setattr("liquidjax.swarm.engine.Swarm.evaluate", refuse)
    with pytest.raises(LiquidJaxError, match=r"^sgd at 0.5$"):
        liquidjax.refit(run, bars, tmp_path / "live", progress=False)


def test_watching_may_change_on_resuming_and_changes_only_the_flags(
    bars, tmp_path, tmp_path_factory, capsys
):
    pytest.importorskip("tensorboardX")
    whole = SMALL | {"search.halving": False}  # A trial that is stopped is not counted as flagged.
    run = tune(bars, tmp_path_factory.mktemp("plain"), whole)
    tune(bars, tmp_path, whole | {"search.generations": 2})
    touchy = {"monitor.exploding": 1e-3, "monitor.window": 20, "monitor.tensorboard": True}
    with pytest.warns(LiquidJaxWarning, match="train.sensitivity is for `train`"):
        liquidjax.tune(bars, whole | touchy | {"train.sensitivity": True}, tmp_path)
    assert re.search(
        r"3/3: .*; 0 healthy, 0 stopped early, 0 diverged, 3 flagged", capsys.readouterr().err
    )
    for ours, plain in zip(trials(tmp_path), trials(run), strict=True):
        assert ours["curves"]["val_loss"] == pytest.approx(plain["curves"]["val_loss"], rel=1e-4)
        assert ("exploding" in ours["health"]) == (ours["generation"] == 2)
        assert set(plain["health"]) <= {"plateaued"}
        curve = scalars(tmp_path / f"tensorboard/trial-{ours['trial']}", "val_loss")
        assert curve == ours["curves"]["val_loss"]


def test_tensorboard_without_its_extra_is_refused_before_training(bars, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(LiquidJaxError, match=r"liquidjax\[tensorboard\]"):
        tune(bars, tmp_path / "run", BRIEF | {"monitor.tensorboard": True})
    assert not (tmp_path / "run").exists()


def test_train_shows_its_steps_its_convergence_and_its_sensitivity(bars, tmp_path, capsys):
    pytest.importorskip("tensorboardX")
    watched = {"train.sensitivity": True, "monitor.tensorboard": True, "monitor.log_frequency": 8}
    watched |= {
        "sensitivity.every": 5,
        "sensitivity.window": 3,
        "sensitivity.dimensions": "momentum",
    }
    run = liquidjax.train(bars, ONE | watched, tmp_path / "watched")
    report, log = run.summary["best"]["convergence"], capsys.readouterr().err
    lines = re.findall(r"^step (\d+) \| loss ([\d.]+) .*gradient.*ms/step", log, re.M)
    losses = scalars(run.path / "tensorboard/steps", "loss")
    assert [int(step) for step, _ in lines] == list(range(8, len(losses) + 1, 8))
    assert [float(loss) for _, loss in lines] == pytest.approx(losses[7::8], rel=1e-4)
    assert report["rate"] == pytest.approx(-np.polyfit(range(report["steps"]), losses, 1)[0], 1e-4)
    assert re.search(rf"convergence rate, a step +{report['rate']:.2g}\n", str(run))
    assert re.search(r"Sensitivity during training\n.*\nmomentum +1.00 +0.9 .* 3\n", str(run))

    quiet = {"monitor.log_frequency": 0, "monitor.metrics": ("loss", "gradient_norm")}
    plain = liquidjax.train(bars, ONE | quiet, tmp_path / "plain")
    assert "step 10" not in capsys.readouterr().err
    assert plain.summary["best"]["val_loss"] == pytest.approx(run.summary["best"]["val_loss"], 1e-5)
    with pytest.warns(LiquidJaxWarning, match="trained without it"):
        liquidjax.train(bars, ONE | {"train.sensitivity": True}, plain.path, progress=False)


def test_a_train_that_diverges_says_why(bars, tmp_path, capsys):
    with pytest.raises(LiquidJaxError, match="diverged"):
        liquidjax.train(bars, ONE | {"hyperparameters.learning_rate": 1e30}, tmp_path)
    log = capsys.readouterr().err
    assert "0 healthy, 0 stopped early, 1 diverged" in log
    assert re.search("non_finite +A loss or a gradient was NaN", log)
    with pytest.raises(LiquidJaxError, match="no results: every trial diverged"):
        liquidjax.Run(tmp_path).sensitivity(bars)


def test_sensitivity_sweeps_the_searched_range_and_never_sees_the_holdout(copy, bars):
    before, result = contents(copy), analyse(copy, bars, points=3)
    (rate,), best = result.dimensions, copy.summary["best"]
    low, high = SMALL["space.learning_rate"]
    assert (rate.value, rate.values[0], rate.values[-1]) == (
        best["hyperparameters"]["learning_rate"],
        low,
        high,
    )
    saved = json.loads((copy.path / "sensitivity.json").read_text())
    assert saved == {"format": 1, "trial": best["trial"], "epochs": 6, **result.to_json()}
    assert json.loads((copy.path / "report.html").read_text()) == saved
    changed = {name for name, file in contents(copy).items() if before.get(name) != file}
    assert changed == {"sensitivity.json", "report.html"}

    sealed = np.arange(len(bars)) >= 0.8 * len(bars)
    shock = np.where(sealed, np.random.default_rng(0).uniform(0.5, 2, len(bars)), 1)
    prices = {name: getattr(bars, name) * shock for name in ("open", "high", "low", "close")}
    other, stored = dataclasses.replace(bars, **prices), copy.path / "config.json"
    with pytest.raises(LiquidJaxError, match="does not match the fingerprint"):
        analyse(copy, other)
    stored.write_text(stored.read_text().replace(fingerprint(bars), fingerprint(other)))
    assert analyse(copy, other, points=3) == result


@pytest.mark.parametrize(
    "config",
    [
        {"search.objective": "sharpe", "train.weight_decay": 3.0},
        {"target.kind": "volatility", "split.folds": 2},
    ],
    ids=["sharpe", "volatility in folds"],
)
def test_sensitivity_scores_the_winner_as_its_search_did(bars, tmp_path, config):
    run = tune(bars, tmp_path, BRIEF | config | {"search.particles": 1})
    result, best = analyse(run, bars, epochs=2), run.summary["best"]
    # Of two seeds, the run's own is one; the mean and the spread give both back.
    ends = result.loss + np.array([-1, 1]) * result.seed_noise / np.sqrt(8)
    assert np.abs(ends / best["objective"] - 1).min() < 1e-4
    thresholds = set(THRESHOLDS) if "search.objective" in config else set()
    assert {d.name for d in result.dimensions} == {"learning_rate"} | thresholds
    assert all(d.effect > 0 for d in result.dimensions)
    assert result.trials == 6


def test_the_runs_bars_are_found_again_even_in_a_file_that_has_grown(bars, tmp_path):
    market.write_dbn(bars, path := tmp_path / "bars.dbn")
    read = market.read_bars(path, start=bars.time[500], interval="2m")
    run = tune(read[:-7], tmp_path / "run", BRIEF | {"search.particles": 1})
    result = analyse(run, None)
    assert analyse(run, read) == analyse(run, path.rename(tmp_path / "moved.dbn")) == result
    with pytest.raises(LiquidJaxError, match=r"bars\.dbn, is no longer there"):
        analyse(run, None)
    with pytest.raises(LiquidJaxError, match="This data has 0 in that span"):
        analyse(run, read[-7:])


def test_bars_from_no_file_must_be_given(copy):
    with pytest.raises(LiquidJaxError, match="came from no file"):
        analyse(copy, None)


def test_the_report_leaves_out_an_analysis_of_another_winner_or_a_damaged_one(copy, bars):
    analyse(copy, bars, epochs=1)
    path = copy.path / "sensitivity.json"
    saved = json.loads(path.read_text())
    path.write_text(json.dumps(saved | {"trial": saved["trial"] + 1}))
    assert copy.write_report().read_text() == "null"
    for text, cause in (("{", "Cannot read"), ('{"format": 1}', "damaged"), ('{"format": 9}', "9")):
        path.write_text(text)
        with pytest.warns(LiquidJaxWarning, match=f"{cause}.*leaves it out"):
            assert copy.write_report().read_text() == "null"
