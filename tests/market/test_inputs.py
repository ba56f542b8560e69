import dataclasses
import warnings

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market import leaks, other_markets, returns
from liquidjax.market.bars import COLUMNS, PRICES
from liquidjax.market.inputs import Inputs
from liquidjax.market.targets import Scaler, Target

BARS, SIGNAL = market.simulate(20_000)
TRAIN = slice(200, 15_000)
RETURN = Target("return", 1, 1)
FRAME = pd.DataFrame({name: getattr(BARS, name) for name in COLUMNS})
HOURLY = market.read_bars(FRAME, interval="1h")


def scaled(bars, builtin=False):
    inputs = Inputs.fit(bars, TRAIN, list(bars.extra), builtin)
    x = inputs.compute(bars)
    return Scaler.fit(bars, x, TRAIN, 1, inputs).apply_in_place(x)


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
        leaks.warn_of_leaks(having(fair=SIGNAL, leak=column), TRAIN, ["fair", "leak"], RETURN)
    assert len(caught) == 1


@pytest.mark.parametrize("rows", [150, 5000])
def test_honest_columns_are_not_accused(rows):
    for seed in range(10):
        bars = market.simulate(rows, strength=0, bounce_bps=8, seed=seed).bars
        extra = {"level": bars.close, "last": returns.close_to_close(bars), "flat": np.ones(rows)}
        bars = dataclasses.replace(bars, extra=extra)
        with warnings.catch_warnings(action="error"):
            leaks.warn_of_leaks(bars, slice(0, rows), list(extra), Target("return", 20, 1))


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
        leaks.warn_of_leaks(dataclasses.replace(bars, also=[other]), TRAIN, [], RETURN)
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
        Inputs.fit(bars, slice(200, len(bars)), [], True)

    at_nine = HOURLY.time.astype("M8[h]").astype(int) % 24 == 9
    with pytest.raises(LiquidJaxError, match="first 2020-01-06T09:30:00Z, are cut short"):
        fit(BARS, at_nine)
    with pytest.warns(LiquidJaxWarning, match="^1 of these 1-hour bars"):
        fit(BARS, np.arange(len(HOURLY)) == 9)
    with warnings.catch_warnings(action="error"):
        fit(HOURLY, at_nine)  # None of its bars closes between 10:00 and 10:30.
