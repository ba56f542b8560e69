import dataclasses
import json

import jax
import numpy as np
import pytest

import liquidjax
from liquidjax import LiquidJaxError, LiquidJaxWarning, cfc, machine, market
from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning.trading import Backtester, sweep
from liquidjax.market import returns
from liquidjax.market.bars import COLUMNS
from liquidjax.market.scoring import statistics
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.portfolio import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.splits import purged_splits
from liquidjax.market.universe.panel import Panel
from liquidjax.networks import network
from liquidjax.search import Dimension
from tests.small import SMALL, trials

pytestmark = pytest.mark.usefixtures("blank_charts", "remembered_trees")

HOLDOUT = slice(8000, 9998)


def tune(bars, folder, **changes):
    config = SMALL | {key.replace("__", "."): value for key, value in changes.items()}
    return liquidjax.tune(bars, config, folder, progress=False)


def test_the_planted_signal_is_found(run):
    bars, signal = market.simulate(10_000, strength=0.3, seed=1)
    best_possible = statistics.r_squared(returns.future_return(bars, 1)[HOLDOUT], signal[HOLDOUT])
    assert run.summary["holdout"]["r2"] > 0.6 * best_possible
    assert run.summary["verdict"]["skill"]
    assert run.summary["verdict"]["edge"]
    assert run.summary["best"]["trial"] == run.trials["val_loss"].idxmin()


@pytest.mark.parametrize("kind", [{}, {"drift_bps": 1.0}, {"bounce_bps": 8.0}])
def test_a_random_walk_has_no_skill_and_no_edge(tmp_path, kind):
    verdict = tune(market.simulate(10_000, strength=0, **kind).bars, tmp_path).summary["verdict"]
    assert (verdict["skill"], verdict["edge"]) == (False, False)


def test_changing_the_holdout_changes_no_trial(run, bars, tmp_path):
    other = market.simulate(10_000, strength=0, seed=9).bars
    columns = {
        name: np.r_[getattr(bars, name)[:8000], getattr(other, name)[8000:]] for name in COLUMNS
    }
    columns["time"] = np.r_[bars.time[:8000], bars.time[8000:] + np.timedelta64(90, "D")]
    columns["contract"][8000:] = 2
    changed = tune(dataclasses.replace(bars, **columns), tmp_path)
    assert trials(changed) == trials(run)
    assert changed.summary["holdout"]["r2"] != run.summary["holdout"]["r2"]


def test_the_saved_winner_reproduces_its_score(bars, tmp_path):
    run = tune(bars, tmp_path, search__ensemble=1)
    model, splits = liquidjax.load(run), purged_splits(len(bars), 0.2, 1, 32).folds[0]
    dataset = Dataset.build(bars, splits.train, Settings.parse(None))
    table = dataset.validation(splits.validation).arrays
    rows = table.starts[:, None] + np.arange(32)
    hidden, _ = jax.vmap(lambda x, dt: cfc.unroll(model.spec, model.params, x, dt=dt))(
        table.x[rows], table.dt[rows]
    )
    errors = np.asarray(cfc.readout(model.spec, model.params, hidden)) - table.y[rows]
    loss = np.mean(errors[np.arange(32) >= table.unscored[:, None]] ** 2)
    assert loss == pytest.approx(run.summary["best"]["val_loss"], rel=1e-5)

    # Carrying the state from bar to bar, as the holdout does, scores nearly as windows do.
    with pytest.warns(LiquidJaxWarning, match="trained or selected"):
        card = liquidjax.load(run).backtest(bars[:8000], start=bars.time[splits.validation.start])
    carried = (card.rows["forecast"] - card.rows["actual"]) / dataset.frame.unit[splits.validation]
    assert np.mean(carried**2) == pytest.approx(loss, rel=0.01)
    assert card.figures["sharpe"] == pytest.approx(run.summary["best"]["sharpe"], rel=0.1)


def test_the_folder_holds_strict_json_and_blocks_that_rebuild_each_sharpe(run, bars):
    assert {path.name for path in run.path.glob("[!.]*")} >= {
        *("config.json", "trials.jsonl", "summary.json", "holdout.csv", "model")
    }
    for name in ("config.json", "summary.json"):
        json.loads((run.path / name).read_text(), parse_constant=pytest.fail)
    for trial in trials(run):
        n, total, squares = (sum(trial["blocks"][k]) for k in ("bars", "sum", "sum_of_squares"))
        per_bar = total / n / np.sqrt((squares - total**2 / n) / (n - 1))
        assert per_bar * market.bars.bars_per_year(bars[:8000]) ** 0.5 == pytest.approx(
            trial["sharpe"]
        )


@pytest.mark.usefixtures("optimized")
def test_later_generations_compile_nothing(bars, tmp_path, monkeypatch):
    monkeypatch.setattr("liquidjax.kernel.library.is_built", lambda _: False)
    tune(bars, tmp_path / "first", swarm__backend="jax", search__generations=1)
    network._scan.clear_cache()  # Its compiling shows that the events are heard.
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda *_, fun_name="", **__: events.append(fun_name)
    )
    tune(bars, tmp_path / "next", swarm__backend="jax", seed=3)
    assert {name for name in events if "_scan" in name}, "The new winner forecasts the holdout."
    assert not {name for name in events if "epoch" in name or "start" in name}


def test_the_sharpe_objective_searches_the_thresholds_too(bars, tmp_path):
    run = tune(
        bars,
        tmp_path,
        search__objective="sharpe",
        space__signal_low_bps=(0.5, 6.0),
        space__signal_high_bps=(1.0, 4.0),
    )
    table = run.trials
    assert table["signal_low_bps"].nunique() > 3
    assert (table["signal_low_bps"] <= table["signal_high_bps"]).all()
    assert (table["variants"] == 1).all()
    assert (table["trades"] > 30).all()
    np.testing.assert_array_equal(table["objective"], -table["sharpe"])
    assert run.summary["best"]["trial"] == table["sharpe"].idxmax()


@pytest.mark.charts
def test_thresholds_above_the_forecasts_warn_and_score_zero(bars, tmp_path):
    far = dict.fromkeys(["space__signal_low_bps", "space__signal_high_bps"], (500.0, 900.0))
    with pytest.warns(LiquidJaxWarning, match="above 99% of the forecasts"):
        # An average would sweep for thresholds of its own.
        run = tune(bars, tmp_path, search__objective="sharpe", search__ensemble=1, **far)
    assert (run.trials["objective"] == 0).all()
    assert run.summary["best"]["trial"] == run.trials["val_loss"].idxmin()
    assert (run.summary["holdout"]["trades"], run.summary["holdout"]["sharpe"]) == (0, None)
    assert "n/a" in str(run)


def test_each_threshold_changes_the_objective_and_few_trades_count_for_less():
    bars, signal = market.simulate(2000)
    backtester = Backtester([Fills.of(Panel.of(bars, slice(1998)), Rules())], 1, Rules(), 252)
    outcomes = [
        backtester.trade(signal[:1998], SignalThresholds(*pair))
        for pair in [(1, 4), (2, 4), (1, 5)]
    ]
    assert len({outcome.objective for outcome in outcomes}) == 3
    assert outcomes[0]._replace(sharpe=2.0, trades=15).objective == -1
    assert outcomes[0]._replace(sharpe=-2.0, trades=15).objective == 2


def test_the_sweep_follows_the_forecasts_scale_and_leaves_a_fixed_threshold():
    forecast = np.linspace(-0.03, 0.03, 101)
    space = {"signal_low_bps": Dimension(0.5, 15), "signal_high_bps": Dimension(1, 30)}
    assert any(0.01 < pair.low < pair.high < 0.03 for pair in sweep(forecast, space))
    space["signal_high_bps"] = Dimension(2, 2)
    assert {pair.high for pair in sweep(forecast, space)} == {2}


@pytest.mark.charts
def test_short_data_overlaps_its_windows_and_narrows_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "total_megabytes", lambda: 7000)
    with pytest.warns(LiquidJaxWarning) as caught:
        run = tune(
            market.simulate(600).bars,
            tmp_path,
            model__mode="gated",
            search__particles=1,
            search__generations=1,
            space__batch_size=(8, 512),
            space__hidden_size=(16, 2048),
            hyperparameters__hidden_size=16,
        )
    assert "windows overlap" in str(caught[0].message)
    ranges = json.loads((run.path / "config.json").read_text())["ranges"]
    assert (ranges["batch_size"], ranges["hidden_size"]) == ([8, 191 // 4], [16, 256])
    assert "tau_max" not in run.trials


def test_when_every_trial_diverges_there_is_no_winner(bars, tmp_path):
    with pytest.raises(LiquidJaxError, match="Every trial diverged"):
        tune(bars, tmp_path, space__learning_rate=(1e30, 1e31))
    assert {(t["status"], t["objective"], t["health"][0]) for t in trials(tmp_path)} == {
        ("diverged", None, "non_finite")
    }
    assert not (tmp_path / "summary.json").exists()


def test_pruning_spares_the_first_generation_and_a_pruned_trial_cannot_win(bars, tmp_path):
    slow = {
        "search__particles": 4,
        "space__learning_rate": (1e-4, 2e-2),
        "search__method": "random",
        "search__halving": False,
    }
    whole = tune(bars, tmp_path / "whole", **slow).trials
    run = tune(bars, tmp_path / "pruned", search__prune=True, **slow)
    pruned = run.trials["status"] == "pruned"
    assert pruned.any()
    assert not pruned[:4].any()
    assert (run.trials["epochs"][pruned] < whole["epochs"][pruned]).all()
    assert run.summary["best"]["val_loss"] == whole["val_loss"].min()


@pytest.mark.charts
def test_a_search_goes_on_past_networks_too_large_and_refuses_if_none_can_fit(bars, tmp_path):
    config = {"search__generations": 1, "hyperparameters__hidden_size": 20, "swarm__memory_mb": 5}
    with pytest.warns(LiquidJaxWarning, match="hidden_size is limited to 256"):
        run = tune(bars, tmp_path / "some", space__hidden_size=(17, 2048), **config)
    assert set(run.trials["status"]) == {"ok", "too_large"}
    unlimited = config | {"swarm__memory_mb": None, "search__generations": 2}
    extended = tune(bars, tmp_path / "some", space__hidden_size=(17, 2048), **unlimited)
    assert set(extended.trials["status"][3:]) <= {"ok", "pruned"}
    with pytest.raises(LiquidJaxError, match="needs about"):
        tune(bars, tmp_path / "none", space__hidden_size=(100_000, 100_000))
    assert not (tmp_path / "none").exists()


@pytest.mark.charts
def test_a_winner_that_blew_up_gets_a_warning(bars, tmp_path):
    with pytest.warns(LiquidJaxWarning, match="Training failed"):
        tune(bars, tmp_path, space__learning_rate=(1e2, 1e3), search__generations=1)
