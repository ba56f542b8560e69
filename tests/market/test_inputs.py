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
        leaks.warn_of_leaks(
            having(fair=SIGNAL, leak=column), TRAIN, ["fair", "leak"], Target("return", 1, 1)
        )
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
