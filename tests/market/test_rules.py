import dataclasses
import datetime
import zoneinfo

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market import returns
from liquidjax.market.bars import PRICES
from liquidjax.market.scoring import scorecard, statistics
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.universe.panel import Panel

NEW_YORK = "America/New_York"
STEP = datetime.timedelta(minutes=30)


def half_hours(count, first="2024-03-01"):
    """Around the clock, with a bar in ten missing, opens that gap, and a few rolls."""
    rng = np.random.default_rng(0)
    bars, steps = market.simulate(count, bounce_bps=3).bars, np.cumsum(rng.geometric(0.9, count))
    interval = np.timedelta64(STEP)
    time, contract = np.datetime64(first) + steps * interval, np.cumsum(rng.random(count) < 0.02)
    return dataclasses.replace(bars, time=time, interval=interval, contract=contract)


def plain_loop(bars, asked, opening, closing, cost_bps, points):
    """A trader with a wall clock, who closes out when it says that the session has ended."""

    def session(start):
        local = start.replace(tzinfo=datetime.UTC).astimezone(zoneinfo.ZoneInfo(NEW_YORK))
        hour = local.hour + local.minute / 60
        if opening < closing:
            return local.date() if opening <= hour < closing else None
        if closing <= hour < opening:
            return None
        return local.date() - datetime.timedelta(hour < closing)

    times, held, positions, pnl = bars.time.astype("M8[s]").tolist(), 0.0, [], []
    for t, wanted in enumerate(asked):
        positions.append(wanted if session(times[t] + STEP) else 0.0)
        filled = positions[-1]
        carries = bars.contract[t] == bars.contract[t + 1]
        traded = abs(filled - held) if carries else abs(filled) + abs(held)
        stays = session(times[t + 1] + STEP) and bars.contract[t + 1] == bars.contract[t + 2]
        sold_at = bars.open[t + 2] if stays else bars.close[t + 1]
        cost = cost_bps + 1e4 * points / bars.open[t + 1]
        pnl.append(filled * 1e4 * (sold_at / bars.open[t + 1] - 1) - cost * traded)
        held = filled
    return positions, pnl


@pytest.mark.parametrize("first", ["2024-03-01", "2024-10-25"])
@pytest.mark.parametrize(("text", "hours"), [("9:30-16:00", (9.5, 16)), ("18:00-17:00", (18, 17))])
def test_a_session_and_costs_in_points_equal_a_plain_loop_across_daylight_saving(
    first, text, hours
):
    bars, rules = half_hours(900, first), Rules(0.3, 0.02, text, NEW_YORK)
    asked = np.random.default_rng(1).choice([-1, 0, 0.5, 1, 1, 1], 898)
    fills = Fills.of(Panel.of(bars, slice(898)), rules)
    position = rules.allowed(asked, fills.sizes)
    expected, pnl = plain_loop(bars, asked, *hours, 0.3, 0.02)
    np.testing.assert_array_equal(position, expected)
    np.testing.assert_allclose(fills.profit(position), pnl, atol=1e-9)


def test_the_session_opens_an_hour_earlier_in_utc_once_the_clocks_go_forward():
    time = np.arange("2024-03-08", "2024-03-12", np.timedelta64(STEP), "M8[ns]")
    bars = dataclasses.replace(half_hours(len(time)), time=time)
    held = pd.Series(time + bars.interval)[Rules(0, 0, "09:30-16:00", NEW_YORK).sizes(bars) > 0]
    ends = held.dt.strftime("%H:%M").groupby(held.dt.day).agg(["first", "last"])
    assert ends.loc[[8, 11]].to_numpy().tolist() == [["14:30", "20:30"], ["13:30", "19:30"]]


def test_nothing_is_held_overnight_unless_the_day_ends_before_its_session():
    days = np.arange("2024-01-01", "2024-01-11", dtype="M8[D]")
    time = (days[:, None] + np.arange(20, 32) * np.timedelta64(STEP)).ravel()
    prices = dict.fromkeys(PRICES, np.repeat(100 + np.arange(10), 12))  # They move only at night.
    bars = dataclasses.replace(half_hours(120), time=time, contract=np.zeros(120), **prices)
    early = bars[np.delete(np.arange(120), range(6, 12))]
    for given, session, gain in (
        (bars, None, 0.09),
        (bars, "00:00-24:00", 0.09),
        (bars, "10:00-16:00", 0),
        (early, "10:00-16:00", 0.01),
    ):
        fills = Fills.of(Panel.of(given, slice(len(given) - 2)), Rules(0, session=session))
        assert np.prod(1 + fills.profit(fills.sizes) / 1e4) == pytest.approx(1 + gain)


@pytest.mark.parametrize("horizon", [1, 4])
def test_skill_outside_the_session_is_no_skill(horizon):
    bars, rules = half_hours(6000), Rules(0, session="09:30-16:00", timezone=NEW_YORK)
    rows = slice(0, 5990)
    is_open, actual = rules.sizes(bars, rows) > 0, returns.future_return(bars, horizon)[rows]

    def score(is_informed, seed):
        noise = np.random.default_rng(seed).normal(size=5990)
        forecast = noise + 0.1 * actual * is_informed
        return scorecard.score_returns(
            Panel.of(bars, rows), forecast, is_open * 1.0, horizon, rules
        )

    assert sum(score(~is_open, seed).verdict["skill"] for seed in range(20)) <= 3
    inside = score(is_open, 0)
    assert inside.verdict["skill"]
    assert (inside.figures["bars"], inside.figures["judged_bars"]) == (5990, is_open.sum())
    traded = inside.rows[is_open]
    assert inside.figures["ic"] == pytest.approx(traded["forecast"].corr(traded["actual"]))


def test_a_volatility_target_is_met_and_resizing_is_no_trade():
    bars, rows = market.simulate(20_000, strength=0).bars, slice(200, 19_998)
    rules = Rules(0, long_only=True, volatility_target=0.1).for_bars(market.Universe.of(bars))
    fills = Fills.of(Panel.of(bars, rows), rules)
    position = rules.allowed(np.ones(19_798), fills.sizes)
    for part in np.split(fills.profit(position), 2):
        assert part.std() / 1e4 * rules.bars_per_year**0.5 == pytest.approx(0.1, rel=0.06)
    assert fills.count_trades(position, fills.profit(position)) == 1
    assert not rules.allowed(-np.ones(19_798), fills.sizes).any()
    np.testing.assert_array_equal(rules.sizes(bars[:5000]), rules.sizes(bars)[:5000])
    still = dataclasses.replace(bars, **dict.fromkeys(PRICES, np.ones(20_000)))
    assert rules.sizes(still).max() == pytest.approx(5)


@pytest.mark.parametrize("text", ["9-16", "09:30", "09:30-25:00", "10:00-10:00", "9:30-16:00 ET"])
def test_a_bad_session_is_refused_by_name(text):
    with pytest.raises(LiquidJaxError, match=f"backtest.session .* got '{text}'"):
        Rules(session=text)


def test_a_zone_that_would_move_the_session_is_refused_or_warned_of():
    with pytest.raises(LiquidJaxError, match=r"'EST', which is winter time .* America/New_York"):
        Rules(session="09:30-16:00", timezone="EST")
    bars = dataclasses.replace(half_hours(100), options={"timezone": NEW_YORK})
    with pytest.warns(LiquidJaxWarning, match="09:30-16:00, is in UTC"):
        Rules(session="09:30-16:00").for_bars(market.Universe.of(bars))


def test_alpha_and_beta_are_those_of_least_squares_with_robust_errors():
    rng = np.random.default_rng(0)
    held = 0.5 + rng.normal(size=400)
    pnl = 0.1 + 0.6 * held + rng.normal(size=400) * np.abs(held)
    fit = stats.linregress(held, pnl)
    x = np.column_stack([np.ones(400), held])
    scores, bread = x * (pnl - fit.intercept - fit.slope * held)[:, None], np.linalg.inv(x.T @ x)
    gaps = np.abs(np.subtract.outer(np.arange(400), np.arange(400)))
    covariance = bread @ scores.T @ np.maximum(1 - gaps / 11, 0) @ scores @ bread  # Ten lags.
    expected = fit.intercept / covariance[0, 0] ** 0.5, fit.slope
    assert statistics.against_holding(pnl, held, horizon=5) == pytest.approx(expected)
    assert statistics.against_holding(0.3 * held, held, 1) == (None, pytest.approx(0.3))


def test_a_profit_that_is_only_the_markets_rise_is_no_edge_even_with_skill():
    bars, signal = market.simulate(20_000, strength=0.1, drift_bps=1)
    rows, rng = slice(19_998), np.random.default_rng(0)
    mostly_long = np.where(rng.random(19_998) < 0.01, 0.5, 1)
    lazy, keen = (
        scorecard.score_returns(Panel.of(bars, rows), signal[rows], position, 1, Rules(0.1))
        for position in (mostly_long, np.sign(signal[rows]))
    )
    assert lazy.figures["psr"] > 0.999
    assert lazy.figures["beta"] == pytest.approx(1, abs=0.01)
    assert (lazy.verdict["skill"], lazy.verdict["edge"]) == (True, False)
    assert "holding the market" in lazy.verdict["text"]
    assert keen.verdict["edge"]


def test_chance_positions_in_a_rising_market_have_alpha_one_time_in_forty():
    rng, passed = np.random.default_rng(0), 0
    for _ in range(1000):
        held, position = 0.1 + rng.normal(size=1000), returns.mean(rng.random(1000), 20)
        passed += statistics.against_holding(position * held, held, 1).alpha_t >= 1.96
    assert 0.012 < passed / 1000 < 0.04
