import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import liquidjax
from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.forecast.forecasting.forecaster import Forecaster, load_model
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning import holdout, overfitting_checks
from tests.small import SMALL, trials

pytestmark = pytest.mark.usefixtures("blank_charts", "remembered_trees")

BRIEF = SMALL | {"search.generations": 1}
VOLATILITY = BRIEF | {"target.kind": "volatility", "target.horizon": 5}


def tune(bars, config, folder):
    return liquidjax.tune(bars, config, folder, progress=False)


@pytest.mark.parametrize("horizon", [1, 3])
def test_profit_and_sharpe_are_rebuilt_in_pandas_from_the_manual(bars, tmp_path, horizon):
    rolled = dataclasses.replace(bars, contract=np.arange(len(bars)) // 700)
    run = tune(rolled, BRIEF | {"backtest.cost_bps": 0.7, "target.horizon": horizon}, tmp_path)
    b = pd.DataFrame({n: getattr(rolled, n) for n in ("open", "close", "contract")})
    b.index = pd.DatetimeIndex(rolled.time, tz="UTC")
    rows = pd.read_csv(tmp_path / "holdout.csv", parse_dates=["time"], index_col="time")

    low, high = (run.summary["thresholds_bps"][name] for name in ("low", "high"))
    size = rows["forecast"].abs()
    asked = np.sign(rows["forecast"]) * (0.5 * (size >= low) + 0.5 * (size >= high))
    positions = asked.rolling(horizon).mean().dropna()
    np.testing.assert_allclose(positions, rows["position"][positions.index], atol=1e-12)

    rolls = b["contract"].shift(-1) != b["contract"]
    sold_at = b["open"].shift(-1).where(~rolls, b["close"])
    earned = (1e4 * (sold_at / b["open"] - 1)).shift(-1)[rows.index]
    years = (b.index[-1] - b.index[0] + pd.Timedelta("1min")) / pd.Timedelta(days=365.25)

    def rebuilt(position, cost):
        held = position.shift(fill_value=0)
        traded = (position - held).abs().where(~rolls[rows.index], position.abs() + held.abs())
        pnl = position * earned - cost * traded
        return pnl, pnl.mean() / pnl.std() * (len(b) / years) ** 0.5

    pnl, sharpe = rebuilt(rows["position"], 0.7)
    np.testing.assert_allclose(pnl, rows["pnl_bps"], atol=1e-8)
    assert sharpe == pytest.approx(run.summary["holdout"]["sharpe"], rel=1e-9)
    held = run.summary["baselines"]["buy_and_hold"]
    assert rebuilt(rows["position"] * 0 + 1, 0.7)[1] == pytest.approx(held["sharpe"])
    costs = run.summary["costs"]
    assert rebuilt(rows["position"], costs["cost_bps"][5])[1] == pytest.approx(costs["sharpe"][5])
    assert rebuilt(rows["position"], costs["break_even_bps"])[0].sum() == pytest.approx(0, abs=1e-6)


def test_figures_lie_in_their_intervals_and_ridge_finds_only_what_is_linear(run, tmp_path):
    summary = run.summary
    for name, (low, high) in summary["intervals"].items():
        assert low < summary["holdout"][name] < high
    assert (summary["baselines"]["zero"]["r2"], summary["baselines"]["zero"]["trades"]) == (0, 0)
    assert summary["baselines"]["ridge"]["r2"] < 0.3 * summary["holdout"]["r2"]
    # Bounce makes the next return a linear function of the last, with an R² of 1/7 here.
    bouncing = tune(market.simulate(10_000, strength=0, bounce_bps=8).bars, BRIEF, tmp_path)
    assert bouncing.summary["baselines"]["ridge"]["r2"] > 0.05


@pytest.mark.parametrize("spread", [0.05, 0.0])
def test_the_deflated_sharpe_from_blocks_equals_that_from_whole_series(spread):
    """With no spread the trials are all alike, and a worthless ratio's own error stands in."""
    rng = np.random.default_rng(0)
    pnl = rng.standard_t(5, 1000) + 0.03 + spread * np.arange(-6, 6)[:, None]
    ratios = pnl.mean(axis=1) / pnl.std(axis=1, ddof=1)
    records = [
        {"blocks": overfitting_checks.blocks(p), "sharpe": 1, "trades": 99, "variants": 3}
        for p in pnl
    ]
    best, gamma = ratios.argmax(), np.euler_gamma
    quantiles = stats.norm.ppf([1 - 1 / 36, 1 - 1 / (36 * np.e)])
    error = ratios.std(ddof=1) if spread else 999**-0.5
    bar, s = error * quantiles @ [1 - gamma, gamma], ratios[best]
    variance = 1 - stats.skew(pnl[best]) * s + (stats.kurtosis(pnl[best]) + 2) * s**2 / 4
    expected = stats.norm.cdf((s - bar) * np.sqrt(999 / variance))
    assert overfitting_checks.deflated_sharpe(records, records[best]).value == pytest.approx(
        expected
    )


@pytest.mark.parametrize("objective", ["loss", "sharpe"])
def test_folds_are_pooled_and_never_read_the_holdout(bars, tmp_path, objective):
    config = BRIEF | {"split.folds": 3, "search.objective": objective}
    config |= {"space.signal_low_bps": (0.5, 2), "space.signal_high_bps": (2, 5)}
    run = tune(bars, config, tmp_path / "a")
    for trial in trials(run):
        assert trial["val_loss"] == pytest.approx(np.mean([f["val_loss"] for f in trial["folds"]]))
        assert sum(trial["blocks"]["bars"]) == 3 * (1560 - 2)
        assert trial["objective"] == (
            trial["val_loss"] if objective == "loss" else -trial["sharpe"]
        )
        assert trial["curves"] == trial["folds"][-1]["curves"]
    assert run.summary["verdict"]["skill"]
    louder = dataclasses.replace(
        bars, volume=bars.volume * np.where(np.arange(10_000) < 8000, 1, 9)
    )
    assert trials(tune(louder, config, tmp_path / "b")) == trials(run)


def test_an_ensemble_is_the_mean_of_the_best_even_across_an_extension(bars, tmp_path):
    whole = SMALL | {"search.halving": False}  # So that there are five to average.
    run = tune(bars, whole | {"search.ensemble": 1}, tmp_path / "one")
    tune(bars, whole | {"search.ensemble": 5, "search.generations": 2}, tmp_path / "run")
    ensemble = tune(bars, whole | {"search.ensemble": 5}, tmp_path / "run")
    assert trials(ensemble) == trials(run)
    model, best = load_model(ensemble), run.trials["val_loss"].nsmallest(5).index.tolist()
    assert ensemble.summary["ensemble"] == [n.trial for n in model.networks] == best
    assert min(best) < 6 <= max(best)
    assert not list(ensemble.path.glob("leader-*"))
    assert ensemble.summary["thresholds_bps"] == model.thresholds._asdict()
    assert model.thresholds != load_model(run).thresholds

    start = bars.time[9000]
    alone = [Forecaster(dataclasses.replace(model, networks=(n,))) for n in model.networks]
    each = [forecaster.predict(bars, start)["forecast"] for forecaster in alone]
    pd.testing.assert_series_equal(each[0], liquidjax.load(run).predict(bars, start)["forecast"])
    together = liquidjax.load(ensemble).predict(bars, start)["forecast"]
    np.testing.assert_allclose(together, np.mean(each, axis=0), atol=1e-9)
    last = [getattr(bars, n)[-1] for n in ("time", "open", "high", "low", "close", "volume")]
    live, _ = liquidjax.load(ensemble).stream(bars[:-1]).update(*last)
    assert live == pytest.approx(together.iloc[-1], abs=1e-4)


@pytest.mark.charts
def test_volatility_on_spy_beats_har_as_rebuilt_in_pandas(data, tmp_path):
    bars = market.read_bars(data / "dbn/spy.ohlcv-1h.dbn.zst")
    run = tune(bars, VOLATILITY, tmp_path / "run")
    figures, baselines = run.summary["holdout"], run.summary["baselines"]
    assert figures["r2"] > baselines["har"]["r2"] + 0.02
    assert (run.summary["verdict"]["skill"], run.summary["verdict"]["edge"]) == (True, False)
    assert "not traded" in run.summary["reasons"]["sharpe"]

    squares = (1e4 * np.log(pd.Series(bars.close)).diff()) ** 2
    floor = load_model(run).target.floor_bps
    sizes = squares, pd.Series(1e4 * np.log(bars.high / bars.low)) ** 2
    past = [np.log(s.rolling(n).mean().clip(floor**2)) / 2 for s in sizes for n in (5, 22, 66, 1)]
    hours = pd.get_dummies(
        pd.DatetimeIndex(bars.time, tz="UTC").tz_convert("America/New_York").hour
    )
    x, y = np.column_stack([hours, *past]), past[0].shift(-5).to_numpy()
    splits = Settings.parse(VOLATILITY).splits(bars)
    train, rows = splits.folds[0].train, splits.holdout
    total = np.sum((y[rows] - y[train].mean()) ** 2)
    har = x[rows] @ np.linalg.lstsq(x[train], y[train])[0]
    by_the_hour = 1 - np.sum((y[rows] - har) ** 2) / total  # Ours knows the weekday too.
    assert 0 < baselines["har"]["r2"] - by_the_hour < 0.02
    assert 1 - np.sum((y[rows] - run.holdout["forecast"]) ** 2) / total == pytest.approx(
        figures["r2"]
    )

    refitted = liquidjax.refit(run, bars[:30_000], tmp_path / "refit", progress=False)
    later = refitted.backtest(bars, start=bars.time[rows.start])
    assert later.figures["r2"] > baselines["har"]["r2"]
    assert later.rows["position"].isna().all()


def test_volatility_has_no_sharpe_objective(bars, tmp_path):
    with pytest.raises(LiquidJaxError, match="volatility is not traded"):
        tune(bars, VOLATILITY | {"search.objective": "sharpe"}, tmp_path)


def assert_nulls_are_explained(run, expected):
    summary = json.loads((run.path / "summary.json").read_text(), parse_constant=pytest.fail)
    figures = summary["holdout"] | {name: summary[name] for name in ("deflated_sharpe", "pbo")}
    assert {name for name in figures if figures[name] is None} <= set(summary["reasons"])
    page = (run.path / "report.html").read_text()
    for name, words in expected.items():
        assert figures[name] is None
        assert words in summary["reasons"][name]
        assert words in page
        assert words in str(run).replace("\n", " ")


@pytest.mark.charts
def test_no_trades_give_nulls_with_reasons_and_a_report(bars, tmp_path):
    far = dict.fromkeys(["space.signal_low_bps", "space.signal_high_bps"], (900.0, 900.0))
    with pytest.warns(LiquidJaxWarning, match="few trades"):
        run = tune(bars, BRIEF | far, tmp_path)
    reasons = {"sharpe": "no trades", "deflated_sharpe": "no trades", "pbo": "no trial traded"}
    assert_nulls_are_explained(run, reasons)


@pytest.mark.parametrize(("config", "share"), [(BRIEF, 3e-4), (VOLATILITY, 2e-3)])
@pytest.mark.charts
def test_a_very_short_holdout_gives_nulls_with_reasons_and_a_report(bars, tmp_path, config, share):
    run = tune(bars, config | {"split.holdout": share}, tmp_path)
    assert run.summary["verdict"]["text"].startswith("No verdict")
    assert_nulls_are_explained(run, dict.fromkeys(["r2", "ic", "p_value"], "too few bars"))


@pytest.mark.charts
def test_a_constant_forecast_gives_nulls_with_reasons_and_a_report(bars, tmp_path, monkeypatch):
    def silenced(model, *arguments):
        network = model.networks[0]
        readout = {name: 0 * values for name, values in network.params["readout"].items()}
        network = dataclasses.replace(network, params=network.params | {"readout": readout})
        return examine(dataclasses.replace(model, networks=(network,)), *arguments)

    examine = holdout.examine
    monkeypatch.setattr(holdout, "examine", silenced)
    run = tune(bars, BRIEF, tmp_path)
    assert_nulls_are_explained(run, dict.fromkeys(["ic", "rank_ic", "p_value"], "was constant"))
