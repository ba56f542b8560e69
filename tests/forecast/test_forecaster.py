import dataclasses
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.forecast.settings import Settings
from liquidjax.market.bars import COLUMNS, PRICES
from liquidjax.market.times import iso
from liquidjax.store import arrays, models
from tests.small import SMALL, assert_forecasts_as_stored, contents

pytestmark = [
    pytest.mark.usefixtures("blank_charts", "remembered_trees"),
    pytest.mark.filterwarnings("ignore:.*trained or selected", "ignore:A history of"),
]


def bar(bars, row):
    return [getattr(bars, name)[row] for name in COLUMNS]


@pytest.mark.parametrize(("length", "horizon"), [(32, 1), (1, 3)])
def test_predict_the_stream_and_the_holdout_agree(bars, tmp_path, length, horizon):
    after = np.arange(len(bars)) >= 8030
    prices = {name: getattr(bars, name) * (1 + 0.02 * after) for name in PRICES}
    bars = dataclasses.replace(bars, contract=after, **prices)
    config = {
        "train": {"sequence_length": length, "epochs": 3},
        "target": {"horizon": horizon},
        "hyperparameters": {"hidden_size": 20, "backbone_depth": 1, "signal_low_bps": 0.5},
    }
    run = liquidjax.train(bars, config, tmp_path, progress=False)
    forecaster = liquidjax.load(run)
    predicted = forecaster.predict(bars)
    assert len(predicted) == len(bars) - 200

    both = run.holdout.merge(predicted, on="time")
    assert len(both) == run.summary["holdout"]["bars"] == 2000 - horizon - 1
    np.testing.assert_array_equal(both["forecast_x"], both["forecast_y"])
    np.testing.assert_array_equal(both["position_x"], both["position_y"])
    assert both["position_x"].nunique() > 2

    for first in (200, 8000):
        stream = forecaster.stream(bars[:first])
        live = [stream.update(*bar(bars, row)) for row in range(first, first + 100)]
        expected = predicted[["forecast", "position"]][first - 200 : first - 100]
        np.testing.assert_allclose(live, expected, atol=1e-4)


@pytest.mark.parametrize("cut", [201, 4296, 7001])
def test_later_bars_never_reach_earlier_forecasts(run, bars, cut):
    forecaster = liquidjax.load(run)
    expected = forecaster.predict(bars)[: cut - 200]
    later = np.arange(len(bars)) >= cut
    changed = dataclasses.replace(bars, **{n: getattr(bars, n) * (1 + later) for n in PRICES})
    for other in (bars[:cut], changed):
        found = forecaster.predict(other)[: cut - 200]
        pd.testing.assert_frame_equal(found, expected, check_exact=True)


def test_a_refused_bar_leaves_the_stream_as_it_was(run, bars):
    stream, twin = (liquidjax.load(run).stream(bars[:300]) for _ in range(2))
    time, *values = bar(bars, 300)
    for bad, cause in (
        (bar(bars, 299), "not after"),
        (bar(bars, 10), "not after"),
        ([bars.time[299] + np.timedelta64(1, "s"), *values], "too soon"),
        ([time, np.nan, *values[1:]], "missing"),
        ([time, -1.0, *values[1:]], "not positive"),
        ([time, "one", *values[1:]], "open"),
        ([time, *values[:3], 100 * values[3], *values[4:]], "far outside"),
        ([time, *(1e9 * price for price in values[:4]), *values[4:]], "1e-9"),
        (["noon", *values], "not a time"),
    ):
        with pytest.raises(LiquidJaxError, match=cause):
            stream.update(*bad)
    in_tokyo = pd.Timestamp(time, tz="UTC").tz_convert("Asia/Tokyo")
    assert stream.update(in_tokyo, *values[:-1]) == twin.update(time, *values)


def test_a_short_history_is_warned_of_with_a_length_that_is_enough(run, bars):
    forecaster = liquidjax.load(run)
    for use in (forecaster.predict, forecaster.stream):
        with pytest.warns(LiquidJaxWarning, match="201 bars is too short") as caught:
            use(bars[9000:9201])
    needed = int(re.search(r"at least (\d+)", str(caught[0].message))[1])
    assert needed < 300
    expected = forecaster.predict(bars)["forecast"].to_numpy()
    with warnings.catch_warnings(action="error"):
        for row in range(9000, 9500, 50):
            live, _ = forecaster.stream(bars[row - needed : row]).update(*bar(bars, row))
            assert abs(live - expected[row - 200]) < 0.01 * expected.std()


def test_an_unfinished_last_bar_is_warned_of(run, bars):
    forecaster = liquidjax.load(run)
    halves = pd.DataFrame({n: getattr(bars, n)[9000:].repeat(2) for n in COLUMNS[:-1]})
    halves["time"] += np.tile([0, 30], 1000).astype("timedelta64[s]")
    whole, partial = (market.read_bars(rows, interval="1min") for rows in (halves, halves[:-1]))
    for use in (forecaster.predict, forecaster.stream):
        with pytest.warns(LiquidJaxWarning, match=f"{iso(bars.time[-1])}, may be unfinished"):
            use(partial)
        with warnings.catch_warnings(action="error"):
            use(whole)
            use(partial[:-1])


def test_a_stream_of_a_series_that_rolls_asks_once_for_the_contract(run, bars):
    forecaster, plain = liquidjax.load(run), dataclasses.replace(bars[:600], symbol=None)
    rolled = dataclasses.replace(plain, contract=np.arange(600) > 50)
    with pytest.warns(LiquidJaxWarning, match="trained on SIM"):
        continuous = forecaster.stream(dataclasses.replace(plain, symbol="NQ.v.0")[:500])
    for series, stream in ((rolled, forecaster.stream(rolled[:500])), (plain, continuous)):
        with warnings.catch_warnings(action="error"):
            stream.update(*bar(series, 500))
        with pytest.warns(LiquidJaxWarning, match="contract="):
            stream.update(*bar(series, 501)[:-1])
        with warnings.catch_warnings(action="error"):
            stream.update(*bar(series, 502)[:-1])
    with warnings.catch_warnings(action="error"):
        forecaster.stream(plain[:500]).update(*bar(plain, 500)[:-1])


def test_a_gap_after_flat_bars_does_not_outweigh_the_rest(run, bars, tmp_path):
    prices = {name: getattr(bars, name).copy() for name in PRICES}
    for price in prices.values():
        price[3000:3100] = bars.close[2999]
        price[3100:] *= 1.05 * bars.close[2999] / bars.open[3100]
    gapped = dataclasses.replace(bars, **prices)
    found = liquidjax.tune(gapped, SMALL, tmp_path, progress=False)
    assert found.trials["train_loss"].max() < 2
    for figures in (lambda s: s["holdout"], lambda s: s["baselines"]["ridge"]):
        assert figures(found.summary)["r2"] > 0.8 * figures(run.summary)["r2"] > 0
    unbounded = Dataset.build(gapped, slice(200, 6000), Settings.parse({"target.clip": 0}))
    assert np.mean(unbounded.y[200:6000] ** 2) > 20


def test_a_backtest_of_the_holdout_is_the_summary_and_earlier_bars_get_no_verdict(run, bars):
    forecaster = liquidjax.load(run)
    assert forecaster.cut_off == bars.time[-1]
    assert forecaster.backtest(bars, start=bars.time[8000]).figures == run.summary["holdout"]
    with pytest.warns(LiquidJaxWarning, match="1 of these bars"):
        verdict = forecaster.backtest(bars, start=bars.time[7999]).verdict
    assert not verdict["skill"]
    assert verdict["text"].startswith("No verdict")


def test_other_intervals_and_too_few_bars_are_refused(run, bars):
    forecaster = liquidjax.load(run)
    with pytest.raises(LiquidJaxError, match="1-minute bars, and these are 1-second"):
        forecaster.predict(dataclasses.replace(bars, interval=np.timedelta64(1, "s")))
    with pytest.raises(LiquidJaxError, match="at least 201"):
        forecaster.predict(bars[:200])


def test_a_moved_folder_and_a_lone_model_load(bars, tmp_path, monkeypatch):
    run = liquidjax.tune(bars, SMALL | {"search.generations": 1}, tmp_path / "a", progress=False)
    expected = liquidjax.load(run).predict(bars)
    monkeypatch.chdir(tmp_path)
    Path("a").rename("b [moved]")
    pd.testing.assert_frame_equal(liquidjax.load("b [moved]").predict(bars), expected)
    Path("b [moved]/model").rename("alone")
    pd.testing.assert_frame_equal(liquidjax.load("alone").predict(bars), expected)


def test_a_damaged_or_newer_model_is_refused(run, tmp_path):
    weights, description = models.read(run.path / "model")
    models.write(tmp_path / "newer/model", arrays.Stored(weights, description | {"format": 99}))
    with pytest.raises(LiquidJaxError, match="format 99"):
        liquidjax.load(tmp_path / "newer")
    path = shutil.copytree(run, tmp_path / "cut") / "model/model.safetensors"
    whole = path.read_bytes()
    for content in (whole[:20], whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1])):
        path.write_bytes(content)
        with pytest.raises(LiquidJaxError, match="damaged"):
            liquidjax.load(tmp_path / "cut")
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/folds", tmp_path / "old")
    for path in (old / "model").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(LiquidJaxError, match="damaged"):
        liquidjax.load(old)


def test_refit_trains_the_winner_on_every_bar_and_claims_nothing(run, bars, tmp_path):
    before = contents(run)
    refitted = liquidjax.refit(run, bars, tmp_path / "live", progress=False)
    winner, model = load_model(run), load_model(tmp_path / "live")
    assert (refitted.spec, model.thresholds) == (liquidjax.load(run).spec, winner.thresholds)
    assert model.networks[0].epochs == run.summary["best"]["best_epoch"]
    assert model.last_seen == bars.time[-1]
    assert refitted.backtest(bars, bars.time[8000]).figures["r2"] > run.summary["holdout"]["r2"]
    with pytest.raises(LiquidJaxError, match="a refit has none"):
        liquidjax.Run(tmp_path / "live")
    for out in (run.path, tmp_path / "live"):
        with pytest.raises(LiquidJaxError, match="already holds a run"):
            liquidjax.refit(run, bars, out)
    assert contents(run) == before


@pytest.mark.charts
def test_a_run_of_format_1_opens_forecasts_and_extends(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path, dirs_exist_ok=True)
    run, bars = liquidjax.Run(tmp_path / "run"), market.read_bars(tmp_path / "bars.dbn.zst")
    card = liquidjax.load(run).backtest(bars, start=run.holdout["time"][0])
    assert_forecasts_as_stored(card, run)
    assert run.summary["verdict"]["text"] in str(run).replace("\n", " ")

    assert run.summary["verdict"]["text"] in run.write_report().read_text()

    completed = liquidjax.tune(bars, run.config, run.path, progress=False).summary
    assert "ridge" in completed["baselines"]
    assert (completed["best"], completed["holdout_scored"]) == (run.summary["best"], 1)

    config = run.config
    config.search.generations += 1
    extended = liquidjax.tune(bars, config, run.path, progress=False)
    assert (len(extended.trials), extended.summary["holdout_scored"]) == (6, 2)


@pytest.mark.parametrize("name", ["folds", "volatility"])
@pytest.mark.charts
def test_an_ensemble_of_format_2_opens_forecasts_and_extends(tmp_path, name):
    fixtures = Path(__file__).parents[1] / "fixtures"
    run = liquidjax.Run(shutil.copytree(fixtures / "format-2" / name, tmp_path / "run"))
    bars = market.read_bars(fixtures / "format-1/bars.dbn.zst")
    card = liquidjax.load(run).backtest(bars, start=run.holdout["time"][0])
    assert_forecasts_as_stored(card, run)
    assert "averaged with" in str(run)
    assert run.summary["verdict"]["text"] in run.write_report().read_text().replace("&#39;", "'")

    config = run.config
    config.search.generations += 1
    extended = liquidjax.tune(bars, config, run.path, progress=False)
    assert (len(extended.trials), extended.summary["holdout_scored"]) == (4, 2)
