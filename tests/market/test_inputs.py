import contextlib
import dataclasses
import warnings

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.forecast.scales import CLIP, fit_scales
from liquidjax.market import Universe, leaks, other_markets, returns
from liquidjax.market.bars import COLUMNS, PRICES
from liquidjax.market.inputs import Inputs
from liquidjax.market.other_markets import Market
from liquidjax.market.targets import Return
from liquidjax.market.universe.panel import Panel
from liquidjax.swarm import Scaling

BARS, SIGNAL = market.simulate(20_000)
TRAIN = slice(200, 15_000)
RETURN = Return(horizon=1, floor_bps=1)
FRAME = pd.DataFrame({name: getattr(BARS, name) for name in COLUMNS})
HOURLY = market.read_bars(FRAME, interval="1h")


def scaled(bars, builtin=False):
    inputs = Inputs.fit(Panel.of(bars, TRAIN), list(bars.extra), builtin)
    x = inputs.compute(bars)
    return Scaling(*fit_scales(inputs, x[TRAIN]), CLIP).apply(x)


def having(**extra):
    return dataclasses.replace(BARS, extra=extra)


def test_an_own_column_is_scaled_alike_in_any_units_and_by_training_rows_alone():
    later = np.arange(20_000) >= TRAIN.stop
    x = scaled(having(a=SIGNAL, b=1e-12 * SIGNAL, c=1e10 + SIGNAL, d=SIGNAL + 1e6 * later))
    np.testing.assert_allclose(x[:, 0], (SIGNAL / SIGNAL[TRAIN].std()).clip(-6, 6), atol=0.15)
    np.testing.assert_allclose(x[:, 1:3], x[:, [0, 0]], atol=1e-4)
    np.testing.assert_array_equal(x[~later, 3], x[~later, 0])


def test_a_gap_is_the_training_mean_and_one_wild_value_hides_nothing():
    column = SIGNAL.copy()
    column[::3], column[1000], column[1001] = np.nan, np.inf, -9e99
    rare = (np.arange(20_000) % 5000 == 300).astype(float)
    x = scaled(having(gappy=column, rare=rare, clean=SIGNAL), builtin=True)
    assert not x[::3, 51].any()
    assert x[[1000, 1001], 51].tolist() == [0, -6]
    np.testing.assert_allclose(x[1003::3, 51], x[1003::3, 53], rtol=0.03, atol=0.02)
    assert x[300, 52] == 6
    np.testing.assert_array_equal(x[:, :51], scaled(BARS, builtin=True))


def test_a_column_that_training_never_sees_vary_is_ignored():
    with pytest.warns(LiquidJaxWarning, match="'late' never varies"):
        assert not scaled(having(late=np.arange(20_000) > 16_000)).any()


@pytest.mark.parametrize(("ours", "theirs"), [(BARS, HOURLY), (HOURLY, BARS), (BARS, BARS[::2])])
def test_another_market_gives_the_features_of_its_last_closed_bar(ours, theirs, monkeypatch):
    monkeypatch.setattr(other_markets, "_ROWS_AT_ONCE", 3000)
    features = pd.DataFrame(market.compute_features(theirs)[:, :43])
    closes = theirs.time + theirs.interval
    expected = pd.merge_asof(
        pd.DataFrame({"at": ours.time + ours.interval}), features.assign(at=closes, own=closes)
    )
    found = other_markets.features(theirs, ours)
    np.testing.assert_array_equal(found[:, :-1], expected[list(range(43))])
    age = ((expected["at"] - expected["own"]) / theirs.interval).where(expected[0].notna())
    np.testing.assert_allclose(found[:, -1], np.log1p(age), rtol=1e-6)


def test_the_rest_of_an_unfinished_hour_changes_nothing():
    cut = 18_020
    assert BARS.time[cut].astype("M8[h]") == BARS.time[cut - 1].astype("M8[h]")
    changed = FRAME.assign(**{n: FRAME[n] * (1 + 0.01 * (FRAME.index >= cut)) for n in PRICES})
    before, after = (
        other_markets.features(hourly, BARS)
        for hourly in (HOURLY, market.read_bars(changed, interval="1h"))
    )
    np.testing.assert_array_equal(before[:cut], after[:cut])
    assert not np.array_equal(before[cut:], after[cut:])


CLOSE = pd.Series(BARS.close)


@pytest.mark.parametrize(
    "column",
    [
        CLOSE.pct_change().shift(-1),
        -CLOSE.pct_change(10).shift(-10),
        CLOSE.shift(-1),
        CLOSE.shift(-5) > CLOSE,
        CLOSE - CLOSE.rolling(11, center=True).mean(),
    ],
)
def test_a_column_that_knows_the_future_is_named(column):
    with pytest.warns(LiquidJaxWarning, match="'leak' seems to know the future") as caught:
        leaks.warn_of_leaks(
            Universe.of(having(fair=SIGNAL, leak=column)[TRAIN]), ["fair", "leak"], RETURN
        )
    assert len(caught) == 1


@pytest.mark.parametrize("rows", [150, 5000])
def test_honest_columns_are_not_accused(rows):
    for seed in range(10):
        bars = market.simulate(rows, strength=0, bounce_bps=8, seed=seed).bars
        extra = {"level": bars.close, "last": returns.close_to_close(bars), "flat": np.ones(rows)}
        bars = dataclasses.replace(bars, extra=extra)
        with warnings.catch_warnings(action="error"):
            leaks.warn_of_leaks(Universe.of(bars), list(extra), Return(horizon=20, floor_bps=1))


def test_an_input_that_training_knows_nothing_of_is_refused_by_name():
    late = np.where(np.arange(20_000) > 16_000, SIGNAL, np.nan)
    for bars, cause in (
        (having(late=late), "'late' has no number from 2020-01-06"),
        (dataclasses.replace(BARS, also=[BARS[14_900:]]), "'SIM' .* earlier start"),
        (BARS, "no input"),
    ):
        with pytest.raises(LiquidJaxError, match=cause):
            scaled(bars)


def warnings_beside(other, bars=BARS):
    with warnings.catch_warnings(record=True, action="always") as caught:
        leaks.warn_of_leaks(Universe.of(dataclasses.replace(bars, also=[other])[TRAIN]), [], RETURN)
    return " ".join(str(each.message) for each in caught)


def test_another_market_that_wrong_times_let_leak_is_named():
    ends = dataclasses.replace(BARS, time=BARS.time + BARS.interval)
    early = dataclasses.replace(HOURLY, time=HOURLY.time - HOURLY.interval)
    assert "'SIM' seems to know the future: its return has" in warnings_beside(BARS, ends)
    assert "seems to know the future" in warnings_beside(early)
    bouncing = market.simulate(20_000, strength=0, bounce_bps=8).bars
    assert warnings_beside(HOURLY) == warnings_beside(bouncing, bouncing) == ""


def test_dates_that_end_before_new_york_closes_are_warned_of():
    days = FRAME[:300].assign(time=pd.bdate_range(end="2020-02-01", periods=300))
    tokyo, new_york = (market.read_bars(days, timezone=z) for z in ("Asia/Tokyo", "US/Eastern"))
    assert "closed at 15:00 UTC" in warnings_beside(tokyo)
    assert warnings_beside(new_york) == ""


def test_bars_that_the_next_one_cuts_short_may_not_see_another_market_past_its_open():
    def fit(other, late):
        time = HOURLY.time + np.timedelta64(30, "m") * late
        bars = dataclasses.replace(HOURLY, time=time, also=[other])
        Inputs.fit(Panel.of(bars, slice(200, len(bars))), [], True)

    at_nine = HOURLY.time.astype("M8[h]").astype(int) % 24 == 9
    with pytest.raises(LiquidJaxError, match="first 2020-01-06T09:30:00Z, are cut short"):
        fit(BARS, at_nine)
    with pytest.warns(LiquidJaxWarning, match="^1 of these 1-hour bars"):
        fit(BARS, np.arange(len(HOURLY)) == 9)
    with warnings.catch_warnings(action="error"):
        fit(HOURLY, at_nine)  # None of its bars closes between 10:00 and 10:30.


@pytest.mark.parametrize(
    ("trained", "given", "is_taken"),
    [
        *(("SPY", "QQQ", False), ("BRK.B", "BRK.A", False), ("ESH4", "NQH4", False)),
        *(("ES.v.0", "ES.v.1", False), ("ES.FUT", "MES.FUT", False)),
        *(("ESH4", "ESM4", True), ("ES.FUT", "ES.v.0", True), ("ES.c.0", "ESZ25", True)),
        *(("old.csv.gz", "SPY", True), ("SPY", None, True), ("SPY", "UNKNOWN", True)),
    ],
)
def test_another_market_is_refused_if_its_symbol_is_another_instruments(trained, given, is_taken):
    inputs = Inputs(markets=(Market(trained, 60 * 10**9),))
    bars = dataclasses.replace(BARS, also=[dataclasses.replace(BARS, symbol=given)])
    with contextlib.nullcontext() if is_taken else pytest.raises(LiquidJaxError, match=given):
        inputs.check(Universe.of(bars))


def new_york(start, end, hours=("09:30", "15:59")):
    times = pd.date_range(start, end, freq="1min", tz="America/New_York")
    times = times[times.indexer_between_time(*hours)]
    times = times[times.day_of_week < 5].tz_convert(None)
    return market.Bars(times, *np.ones((6, len(times))), np.timedelta64(1, "m"), "NY")


@pytest.mark.parametrize(
    ("ends", "now", "has_stalled"),
    [
        ("03-06 16:00", "03-07 09:00", False),  # The first night that it has seen was Monday's.
        ("03-08 16:00", "03-11 09:00", False),  # Its first weekend.
        ("03-11 16:00", "03-12 09:00", False),  # The clocks have changed.
        ("03-28 16:00", "04-01 09:00", False),  # Good Friday.
        ("03-20 11:00", "03-20 11:30", False),
        ("03-20 11:00", "03-20 12:30", True),
        ("03-20 16:00", "03-29 09:00", True),
    ],
)
def test_another_market_may_be_shut_but_may_not_stall(ends, now, has_stalled):
    other = new_york("2024-03-04", f"2024-{ends}")
    ours = new_york("2024-03-04", f"2024-{now}", ("00:00", "23:59"))
    refusal = pytest.raises(LiquidJaxError, match=r"'NY' ends at .* --end")
    with refusal if has_stalled else contextlib.nullcontext():
        Inputs(markets=(Market.of(other),)).check(
            Universe.of(dataclasses.replace(ours, also=[other]))
        )


def test_a_row_at_the_reopening_shows_that_a_market_is_shut():
    other = new_york("2024-03-04", "2024-04-01 09:30")
    other = other[(other.time < np.datetime64("2024-03-09")) | (other.time == other.time[-1])]
    ours = new_york("2024-03-04", "2024-03-28")
    Inputs(markets=(Market.of(other),)).check(Universe.of(dataclasses.replace(ours, also=[other])))


def test_an_early_close_of_both_markets_is_no_stall():
    other = new_york("2024-03-04", "2024-03-20 13:00")
    ours = new_york("2024-03-04", "2024-03-21 09:45")
    ours = ours[(ours.time <= other.time[-1]) | (ours.time > np.datetime64("2024-03-21"))]
    Inputs(markets=(Market.of(other),)).check(Universe.of(dataclasses.replace(ours, also=[other])))


def test_training_refuses_another_market_that_misses_more_than_a_few_last_bars():
    scaled(dataclasses.replace(BARS, also=[BARS[:-150]]))
    with pytest.raises(LiquidJaxError, match="'SIM' ends at"):
        scaled(dataclasses.replace(BARS, also=[BARS[:-1000]]))
