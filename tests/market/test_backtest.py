import dataclasses
import math

import numpy as np
import pytest

from liquidjax import market
from liquidjax.market import returns
from liquidjax.market.bars import PRICES, bars_per_year
from liquidjax.market.scoring import backtest, scorecard, statistics, verdict
from liquidjax.market.scoring.backtest import Fills, SignalThresholds
from liquidjax.market.scoring.rules import Rules


def flat(prices, contract):
    bars = market.simulate(len(prices)).bars
    return dataclasses.replace(bars, contract=contract, **dict.fromkeys(PRICES, prices))


def plain_loop(bars, forecast, low, high, horizon, cost):
    held, asked, pnl = 0.0, [], []
    for t, f in enumerate(forecast):
        asked.append(math.copysign(1 if abs(f) >= high else 0.5 if abs(f) >= low else 0, f))
        position = sum(asked[-horizon:]) / horizon
        if bars.contract[t + 1] == bars.contract[t]:
            paid = cost * abs(position - held)
        else:
            paid = cost * (abs(held) + abs(position))
        same = bars.contract[t + 2] == bars.contract[t + 1]
        sold_at = bars.open[t + 2] if same else bars.close[t + 1]
        pnl.append(position * 1e4 * math.log(sold_at / bars.open[t + 1]) - paid)
        held = position
    return pnl


@pytest.mark.parametrize("horizon", [1, 3, 7])
def test_profit_equals_a_plain_loop(horizon):
    rng = np.random.default_rng(horizon)
    bars = market.simulate(500, bounce_bps=2).bars
    bars = dataclasses.replace(bars, contract=np.cumsum(rng.random(500) < 0.05))
    forecast = rng.normal(0, 2, 498).round()
    position = backtest.positions(forecast, SignalThresholds(1, 3), horizon)
    pnl = Fills.of(bars, slice(498), Rules(0.7)).profit(position)
    np.testing.assert_allclose(pnl, plain_loop(bars, forecast, 1, 3, horizon, 0.7), atol=1e-10)


def test_hand_worked_costs():
    fills = Fills.of(flat([5.0] * 6, [1] * 6), slice(4), Rules(1))
    assert fills.profit(np.array([0, 1, -1, 0.0])).sum() == -4
    assert fills.count_trades(np.array([0, 1, -1, 0.0])) == 3
    rolled = flat([5.0] * 3 + [9.0] * 3, [1, 1, 1, 2, 2, 2])
    assert Fills.of(rolled, slice(4), Rules(0)).profit(np.ones(4)).tolist() == [0, 0, 0, 0]
    assert Fills.of(rolled, slice(4), Rules(1)).profit(np.ones(4)).tolist() == [-1, 0, -2, 0]


def test_published_and_hand_worked_statistics():
    y, f = np.array([0.01, -0.02, 0.03, 0]), np.array([0.005, -0.01, 0, 0.01])
    assert statistics.r_squared(y, f) == pytest.approx(11 / 56)
    assert statistics.information_coefficient(y, f) == pytest.approx(0.421927, abs=1e-6)
    assert statistics.probabilistic_sharpe(0.458, 24, -2.448, 10.164) == pytest.approx(0.913361)
    assert statistics.max_drawdown(1e4 * np.log([0.5, 1.1])) == pytest.approx(0.5)
    assert statistics.sharpe(np.array([1.0, 3.0]), 8) == pytest.approx(4)
    assert statistics.information_coefficient(y, np.full(4, 0.1)) is None
    assert statistics.sharpe(np.zeros(4)) is None


def test_a_year_has_the_bars_that_the_data_has():
    bars = market.simulate(100_000).bars
    assert bars_per_year(bars) == pytest.approx(365.25 * 5 / 7 * 22 * 60 * 6 / 7, rel=0.02)


def test_the_test_of_skill_keeps_its_size_when_outcomes_overlap():
    rng = np.random.default_rng(0)

    def overlapping():
        return np.convolve(rng.normal(size=2000), np.ones(10), "valid")

    p_values = [statistics.covariance_p_value(overlapping(), overlapping(), 10) for _ in range(600)]
    assert 0.03 < np.mean(np.array(p_values) < 0.05) < 0.085


@pytest.mark.parametrize(("rows", "horizon"), [(250, 1), (80, 20), (1000, 20)])
def test_hodricks_test_keeps_its_size_for_a_slow_forecast_from_past_returns(rows, horizon):
    rng, passed = np.random.default_rng(0), 0
    for _ in range(600):
        moves = 0.1 + rng.normal(size=5 * rows + 1)
        reverting = -returns.rolling(moves[:-1], 66)[-rows:]
        passed += statistics.hodrick_p_value(reverting, moves[1:], horizon) < 0.05
    assert 0.02 < passed / 600 < 0.085


def score(bars, forecast, cost=1.0):
    rows = slice(len(bars) - 2)
    position = backtest.positions(forecast[rows], SignalThresholds(1, 3), 1)
    return scorecard.score_returns(bars, rows, forecast[rows], position, 1, Rules(cost))


def test_the_true_signal_scores_its_strength_and_has_an_edge_until_costs_take_it():
    bars, signal = market.simulate(100_000, strength=0.1)
    card = score(bars, signal)
    assert card.figures["r2"] == pytest.approx(0.1, abs=0.01)
    assert (card.verdict["skill"], card.verdict["edge"]) == (True, True)
    dear = score(bars, signal, cost=10).verdict
    assert (dear["skill"], dear["edge"]) == (True, False)
    assert "too few" in verdict.judge_returns(card.figures | {"trades": 29}, 1)["text"]


def test_the_planted_signal_is_not_linear_in_the_features_nor_in_one_bar():
    bars, signal = market.simulate(40_000)
    x, signal = market.compute_features(bars)[200:], signal[200:]
    last = [market.FEATURE_NAMES.index(name) for name in ("return", "volume_surprise")]
    product = x[:, last[:1]] * np.tanh(4 * x[:, last[1:]])
    for inputs, most in ((x, 0.1), (product, 0.65)):
        fitted = inputs @ np.linalg.lstsq(inputs, signal)[0]
        assert statistics.r_squared(signal, fitted) < most
    assert len(np.unique(np.diff(bars.time))) > 5


def test_drift_and_bounce_are_predictable_but_are_not_skill():
    drifting = market.simulate(20_000, strength=0, drift_bps=1).bars
    bouncing = market.simulate(20_000, strength=0, bounce_bps=8).bars
    for bars, forecast in (
        (drifting, np.ones(20_000)),
        (bouncing, -0.25 * returns.close_to_close(bouncing)),
    ):
        card = score(bars, forecast)
        assert card.figures["r2"] > 0.005
        assert (card.verdict["skill"], card.verdict["edge"]) == (False, False)


def test_bounce_has_no_edge_where_each_open_repeats_the_close_before_it():
    bars = market.simulate(20_000, strength=0, bounce_bps=8).bars
    copied = dataclasses.replace(bars, open=np.r_[bars.open[0], bars.close[:-1]])
    card = score(copied, -0.25 * returns.close_to_close(copied))
    assert card.figures["psr"] > 0.999
    assert not card.verdict["edge"]
    assert "bid-ask bounce" in card.verdict["text"]
    assert not returns.hides_bounce(bars)
