import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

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
    position, earned = (SIGNAL[:-2] > 0) * 1.0, 1e4 * np.diff(np.log(BARS.open))[1:]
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
    assert "already sized" in found["notes"][1]


@pytest.mark.parametrize(
    ("shift", "flag", "cause"),
    [
        (30, "--config.target.horizon=1", "at no 1-minute bar's start"),
        (10**8, "--config.target.horizon=1", "No forecast has a known outcome"),
        (0, "--config.target.kind=volatility", "not target.kind"),
        (0, "--config.backtest.timezone=Chicago", "backtest.timezone is 'Chicago'"),
    ],
)
def test_what_cannot_be_scored_is_refused(score, shift, flag, cause):
    found, error = score(SIGNAL, flag, time=BARS.time + np.timedelta64(shift, "s"))
    assert found is None
    assert cause in error
