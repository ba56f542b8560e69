import dataclasses
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import market
from liquidjax.cli.main import main

BARS, SIGNAL = market.simulate(5000)


@pytest.fixture
def score(tmp_path, capsys):
    def run(forecast, *flags, time=BARS.time, bars=BARS, **others):
        market.write_dbn(bars, tmp_path / "bars.dbn")
        table = pd.DataFrame({"time": time, "forecast": forecast, **others})
        table.to_csv(tmp_path / "f.csv", index=False)
        files = [str(tmp_path / "f.csv"), "--data", str(tmp_path / "bars.dbn")]
        status = main(["score", *files, "--json", *flags])
        out, err = capsys.readouterr()
        return (json.loads(out) if status == 0 else None), err

    return run


def test_the_true_signal_has_an_edge_and_its_figures_are_rebuilt_by_hand(score):
    found, _ = score(SIGNAL, "--config.backtest.cost_bps=0.5", "--config.backtest.long_only=true")
    position, earned = (SIGNAL[:-2] > 0) * 1.0, 1e4 * (BARS.open[2:] / BARS.open[1:-1] - 1)
    paid = 0.5 * np.abs(np.diff(position, prepend=0))
    assert found["total_pnl_bps"] == pytest.approx(np.sum(position * earned - paid))
    assert found["r2"] == pytest.approx(0.1, abs=0.03)
    assert found["verdict"]["edge"]
    assert found["deflated_sharpe"] is found["pbo"] is None
    assert "number of trials" in found["reasons"]["deflated_sharpe"]


def test_a_rising_market_with_no_signal_gives_no_edge(score):
    rising = market.simulate(5000, strength=0, drift_bps=1).bars
    found, _ = score(1 + 0.4 * np.random.default_rng(0).normal(size=5000), bars=rising)
    assert found["psr"] > 0.99
    assert found["alpha_t"] < 1.96
    assert not found["verdict"]["edge"]


def test_a_runs_own_holdout_gets_its_summary_without_jax(run, bars, tmp_path):
    market.write_dbn(bars, tmp_path / "bars.dbn")
    arguments = ["score", str(run.path / "holdout.csv"), "--data", str(tmp_path / "bars.dbn")]
    program = (
        "import sys; from liquidjax.cli.main import main\n"
        f"main({[*arguments, '--json']}); print('---'); main({arguments})\n"
        "assert 'jax' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found, text = done.stdout.split("---")
    found = json.loads(found)
    assert {name: found[name] for name in run.summary["holdout"]} == run.summary["holdout"]
    assert (found["verdict"], found["intervals"]) == (
        run.summary["verdict"],
        run.summary["intervals"],
    )
    assert "A time is the start of the bar" in text


def test_thresholds_gaps_and_other_units_are_heeded_and_told(score):
    found, _ = score(SIGNAL, "--config.hyperparameters.signal_high_bps=4")
    asked = np.sign(SIGNAL[:-2]) * (np.abs(SIGNAL[:-2]) >= 4)
    assert found["trades"] == np.count_nonzero(np.diff(asked, prepend=0))
    found, warned = score(SIGNAL[::2] / 1e4, time=BARS.time[::2])
    assert found["bars"] == 2499
    assert "2,498 of the 4,997 bars have no forecast" in warned
    assert any("multiplied by" in note for note in found["notes"])
    found, _ = score(SIGNAL[::500], time=BARS.time[::500])
    assert found["verdict"]["text"].startswith("No verdict")
    found, _ = score(SIGNAL, "--config.backtest.volatility_target=0.1", position=0.3)
    assert any("already sized" in note for note in found["notes"])


def test_rows_that_trained_the_model_are_left_out(score):
    walk, is_seen = market.simulate(5000, strength=0).bars, np.arange(5000) < 4000
    learnt = np.r_[1e3 * np.diff(np.log(walk.close)), 0]
    forecast = np.where(is_seen, learnt, np.random.default_rng(0).normal(size=5000))
    assert score(forecast, bars=walk)[0]["verdict"]["skill"]
    found, _ = score(forecast, bars=walk, in_sample=is_seen)
    assert (found["bars"], found["verdict"]["skill"]) == (998, False)
    assert found["warnings"][0].startswith("4,000 forecasts are marked in_sample")
    assert "All 5,000 forecasts are marked" in score(forecast, in_sample=True)[1]
    assert score(SIGNAL, leak=True)[0]["verdict"]["text"].startswith("No verdict")


def test_the_output_of_predict_scores_as_the_holdout_and_only_on_its_own_bars(run, bars, score):
    with pytest.warns(liquidjax.LiquidJaxWarning, match="flatter"):
        table = liquidjax.load(run).predict(bars)
    found, _ = score(**table, bars=bars)
    assert {n: found[n] for n in run.summary["holdout"]} == pytest.approx(run.summary["holdout"])
    other = dataclasses.replace(market.simulate(len(bars), seed=5).bars, time=bars.time)
    assert "`close` does not move as these bars'" in score(**table, bars=other)[1]
    assert "`actual` is not these bars'" in score(**run.holdout, bars=other)[1]
    forecast, others = run.holdout["forecast"], run.holdout.drop(columns="forecast")
    assert "horizon of 5" in score(forecast, "--config.target.horizon=5", bars=bars, **others)[1]


def test_only_the_bars_own_symbol_is_scored(score):
    alone, _ = score(SIGNAL, close=0.98 * BARS.close)  # As if adjusted for a later dividend.
    both = {"time": np.tile(BARS.time, 2), "Ticker": np.repeat(["TSLA", "sim"], 5000)}
    assert score(np.r_[-SIGNAL, SIGNAL], **both)[0] == alone
    assert "of 'TSLA', and the bars of 'SIM'" in score(SIGNAL, symbol="TSLA")[1]


def test_a_blank_position_is_refused_and_one_without_a_forecast_is_held(score):
    gappy = np.where(np.arange(5000) % 10 == 3, np.nan, SIGNAL)
    found, error = score(SIGNAL, position=np.sign(gappy))
    assert found is None
    assert "500 forecasts have no position" in error
    whole, _ = score(SIGNAL, position=np.sign(SIGNAL))
    for found, _ in (
        score(SIGNAL, error.split()[-1].removesuffix("."), position=np.sign(gappy)),
        score(gappy, position=np.sign(SIGNAL)),
    ):
        assert found["total_pnl_bps"] == whole["total_pnl_bps"]


@pytest.mark.parametrize(
    ("shift", "flag", "cause"),
    [
        (30, "--config.target.horizon=1", "at no 1-minute bar's start"),
        (10**8, "--config.target.horizon=1", "No forecast has a known outcome"),
        (0, "--config.target.kind=volatility", "in other units"),
        (0, "--config.target.kind=quantiles", "not those of target.kind=quantiles"),
        (0, "--config.target.column=flow", "not target.column"),
        (0, "--config.backtest.timezone=Chicago", "backtest.timezone is 'Chicago'"),
    ],
)
def test_what_cannot_be_scored_is_refused(score, shift, flag, cause):
    found, error = score(SIGNAL, flag, time=BARS.time + np.timedelta64(shift, "s"))
    assert found is None
    assert cause in error
