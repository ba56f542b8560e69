import dataclasses
import math

import numpy as np
import pandas as pd
import pytest

from liquidjax import market
from liquidjax.market import returns
from liquidjax.market.bars import PRICES, bars_per_year
from liquidjax.market.scoring import portfolio, scorecard, statistics, verdict
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.portfolio import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.universe.panel import Panel


def positions(forecast, thresholds, horizon):
    return returns.mean(portfolio.requests(forecast, thresholds, Rules()), horizon)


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
        pnl.append(position * 1e4 * (sold_at / bars.open[t + 1] - 1) - paid)
        held = position
    return pnl


@pytest.mark.parametrize("horizon", [1, 3, 7])
def test_profit_equals_a_plain_loop(horizon):
    rng = np.random.default_rng(horizon)
    bars = market.simulate(500, bounce_bps=2).bars
    bars = dataclasses.replace(bars, contract=np.cumsum(rng.random(500) < 0.05))
    forecast = rng.normal(0, 2, 498).round()
    position = positions(forecast, SignalThresholds(1, 3), horizon)
    pnl = Fills.of(Panel.of(bars, slice(498)), Rules(0.7)).profit(position)
    np.testing.assert_allclose(pnl, plain_loop(bars, forecast, 1, 3, horizon, 0.7), atol=1e-10)


def test_hand_worked_costs():
    fills = Fills.of(Panel.of(flat([5.0] * 6, [1] * 6), slice(4)), Rules(1))
    assert fills.profit(np.array([0, 1, -1, 0.0])).sum() == -4
    assert fills.count_trades(np.array([0, 1, -1, 0.0]), np.zeros(4)) == 3
    rolled = flat([5.0] * 3 + [9.0] * 3, [1, 1, 1, 2, 2, 2])
    assert Fills.of(Panel.of(rolled, slice(4)), Rules(0)).profit(np.ones(4)).tolist() == [
        0,
        0,
        0,
        0,
    ]
    assert Fills.of(Panel.of(rolled, slice(4)), Rules(1)).profit(np.ones(4)).tolist() == [
        -1,
        0,
        -2,
        0,
    ]


def holding(bars, position, cost=0):
    rows, zero = slice(0, len(bars) - 2), np.zeros(len(bars) - 2)
    return scorecard.score_returns(Panel.of(bars, rows), zero, zero + position, 1, Rules(cost))


def test_equity_is_that_of_an_account_which_holds_shares_and_cash():
    rng = np.random.default_rng(0)
    bars = flat(100 * np.exp(rng.normal(0, 0.05, 300).cumsum()), [1] * 300)
    position, cash, shares, equity = rng.uniform(-2, 2, 298), 1.0, 0.0, []
    for price, wanted in zip(bars.open[1:], [*position, 0], strict=True):
        equity.append(cash + shares * price)
        shares = wanted * equity[-1] / price
        cash = equity[-1] - shares * price
    figures = holding(bars, position).figures
    assert figures["total_return"] == pytest.approx(equity[-1] - 1)
    assert figures["max_drawdown"] == pytest.approx(max(1 - equity / np.maximum.accumulate(equity)))


def test_a_short_loses_what_the_price_gains_and_ruin_ends_the_trading():
    short = holding(flat([100.0] * 3 + [190.0] * 3, [1] * 6), -1).figures
    assert (short["total_pnl_bps"], short["max_drawdown"]) == pytest.approx((-9000, 0.9))
    ruined = holding(flat([100, 100, 100, 250, 25, 250, 250.0], [1] * 7), [-1, -1, -1, 1, 0])
    assert ruined.rows["pnl_bps"].tolist() == pytest.approx([0, -15_000, 0, 0, 0])
    assert [ruined.figures[name] for name in ("total_return", "max_drawdown", "trades")] == [
        -1,
        1,
        1,
    ]


def test_positions_too_large_to_compound_have_no_edge():
    bars, signal = market.simulate(20_000, strength=0.1)
    rows = slice(0, 19_998)
    for leverage, has_edge in ((1, True), (400, False)):
        position = leverage * np.sign(signal[rows])
        card = scorecard.score_returns(Panel.of(bars, rows), signal[rows], position, 1, Rules(0))
        assert (card.verdict["skill"], card.verdict["edge"]) == (True, has_edge)


def test_always_short_a_volatile_share_loses_though_its_price_fell(data):
    table = pd.read_parquet(data / "universes/shares_daily.parquet")
    bars = market.read_bars(table, "OXY", start="2020-01-01")
    assert bars.open[-1] < 0.6 * bars.open[1]
    assert holding(bars, -1).figures["total_pnl_bps"] == pytest.approx(-1362, abs=1)


def test_foreseeing_that_a_fair_games_log_price_falls_is_no_skill_and_no_edge():
    rng, times, claims = np.random.default_rng(0), market.simulate(4000).bars, []
    for _ in range(100):
        spread = np.where(np.cumsum(rng.random(4000) < 0.01) % 2, 0.15, 0.01)
        prices = np.exp(np.cumsum(spread * rng.normal(size=4000) - spread**2 / 2))
        opens, forecast = np.r_[1, prices[:-1]], -1e4 * spread[1:-1] ** 2 / 2
        ends = {"high": np.maximum(opens, prices), "low": np.minimum(opens, prices)}
        bars = dataclasses.replace(times, open=opens, close=prices, **ends)
        position = -1.0 * (spread[1:-1] > 0.1)
        card = scorecard.score_returns(
            Panel.of(bars, slice(0, 3998)), forecast, position, 1, Rules(0)
        )
        claims.append([card.figures["r2"] > 0, card.verdict["skill"], card.verdict["edge"]])
    fits, skills, edges = np.mean(claims, axis=0)
    assert fits > 0.8
    assert skills <= 0.1
    assert edges <= 0.03


def halted(filling):
    """Nothing trades in bars 5 to 8, and the price then reopens a fifth higher."""
    bars = market.simulate(14).bars
    table = pd.DataFrame({name: getattr(bars, name) for name in (*PRICES, "volume")})
    table.loc[9:, PRICES] *= 1.2
    table.loc[5:8] = filling(table.loc[4]).to_numpy()
    return dataclasses.replace(bars, **table)


@pytest.mark.parametrize(
    "filling",
    [
        lambda last: pd.Series([last["close"]] * 4 + [0]),
        lambda last: pd.Series([last["open"]] * 4 + [0]),
        lambda last: last * [1, 1, 1, 1, 0],
        lambda last: last,
    ],
    ids=["the last close", "another price", "the last prices", "the last row"],
)
def test_no_order_fills_in_a_halt(filling):
    bars, rows = halted(filling), np.arange(12)
    assert not holding(bars, (rows >= 4) & (rows < 8), cost=1).rows["pnl_bps"].any()
    caught = holding(bars, rows < 4).figures  # The sale waits for the reopening.
    assert caught["total_return"] == pytest.approx(bars.open[9] / bars.open[1] - 1)
    assert (caught["bars"], caught["judged_bars"], caught["trades"]) == (12, 8, 2)


def test_bars_trade_if_their_volume_is_only_missing():
    bars, position = market.simulate(100).bars, np.random.default_rng(0).normal(size=98)
    closes = dataclasses.replace(bars, **dict.fromkeys(PRICES, bars.close))
    ticks = dataclasses.replace(bars, **dict.fromkeys(PRICES, bars.close.round(1)))
    late = np.arange(100) > 50
    for each, volume in ((bars, 0), (bars, late), (closes, late), (ticks, 0)):
        card = holding(dataclasses.replace(each, volume=each.volume * volume), position)
        expected = position * 1e4 * (each.open[2:] / each.open[1:-1] - 1)
        np.testing.assert_allclose(card.rows["pnl_bps"], expected, atol=1e-9)


def test_published_and_hand_worked_statistics():
    y, f = np.array([0.01, -0.02, 0.03, 0]), np.array([0.005, -0.01, 0, 0.01])
    assert statistics.r_squared(y, f) == pytest.approx(11 / 56)
    assert statistics.information_coefficient(y, f) == pytest.approx(0.421927, abs=1e-6)
    assert statistics.probabilistic_sharpe(0.458, 24, -2.448, 10.164) == pytest.approx(0.913361)
    assert statistics.max_drawdown(np.array([-5000.0, 1000])) == pytest.approx(0.5)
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
    position = positions(forecast[rows], SignalThresholds(1, 3), 1)
    return scorecard.score_returns(Panel.of(bars, rows), forecast[rows], position, 1, Rules(cost))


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
