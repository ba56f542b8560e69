import dataclasses

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, market
from liquidjax.market import returns
from liquidjax.market.bars import PRICES, elapsed
from liquidjax.market.features import last_features
from liquidjax.market.splits import purged_splits
from liquidjax.market.targets import volatility_floor
from liquidjax.market.universe.panel import Panel

BARS = market.simulate(900, bounce_bps=1).bars
FEATURES = market.compute_features(BARS)


def column(name):
    return FEATURES[200:, market.FEATURE_NAMES.index(name)]


def scaled(bars, factor):
    return dataclasses.replace(bars, **{name: getattr(bars, name) * factor for name in PRICES})


def test_there_are_51_distinct_features_after_200_bars_of_warm_up():
    assert len(set(market.FEATURE_NAMES)) == FEATURES.shape[1] == 51
    assert np.isnan(FEATURES[:200]).all()
    assert np.isfinite(FEATURES[200:]).all()
    in_ticks = dataclasses.replace(BARS, **{name: getattr(BARS, name).round(2) for name in PRICES})
    assert len(np.unique(market.compute_features(in_ticks)[200:], axis=1).T) == 51


@pytest.mark.parametrize("cut", [201, 456, 899])
def test_later_bars_never_reach_earlier_features(cut):
    np.testing.assert_array_equal(market.compute_features(BARS[:cut]), FEATURES[:cut])
    later = np.arange(len(BARS)) >= cut
    changed = dataclasses.replace(scaled(BARS, 1 + later), volume=BARS.volume + 999 * later)
    np.testing.assert_array_equal(market.compute_features(changed)[:cut], FEATURES[:cut])


def test_a_row_needs_only_the_200_bars_before_it():
    long = market.simulate(34_000).bars
    features = market.compute_features(long)
    for row in (200, 201, 32_967, 32_968, 33_999):
        alone = market.compute_features(long[row - 200 : row + 1])
        np.testing.assert_array_equal(alone[-1], features[row])


def test_the_last_row_alone_is_that_of_the_table():
    rng = np.random.default_rng(0)
    in_ticks = {name: getattr(BARS, name).round(1) for name in PRICES}
    for prices in in_ticks.values():
        prices[300:520] = 100
    rough = dataclasses.replace(BARS, contract=np.arange(900) // 330, **in_ticks)
    for bars in (BARS, rough[rng.random(900) < 0.9]):
        alone = [last_features(bars[row - 200 : row + 1]) for row in range(200, len(bars), 3)]
        expected = market.compute_features(bars)[200::3]
        np.testing.assert_allclose(alone, expected, rtol=2e-7, atol=1e-9)


def test_neither_the_price_level_nor_a_rolls_jump_shows():
    np.testing.assert_allclose(market.compute_features(scaled(BARS, 731.0)), FEATURES, atol=1e-5)
    smooth = market.simulate(900).bars
    after = np.arange(900) >= 500
    rolled = dataclasses.replace(scaled(smooth, 1 + 0.05 * after), contract=after)
    for view in (
        market.compute_features,
        lambda bars: returns.future_return(bars, 5),
        lambda bars: returns.tradable_return(bars, 5),
    ):
        np.testing.assert_allclose(view(rolled), view(smooth), atol=1e-5)


def test_flat_prices_and_no_volume_give_finite_features():
    flat = dataclasses.replace(BARS, volume=np.zeros(900), **dict.fromkeys(PRICES, np.full(900, 7)))
    features = market.compute_features(flat)
    assert np.isfinite(features[200:]).all()
    with pytest.raises(LiquidJaxError, match="never moves"):
        volatility_floor(Panel.of(flat, slice(200, 600)), 1)


def test_features_and_targets_agree_with_pandas():
    price = pd.Series(1e4 * np.log(BARS.close))
    moves = price.diff()

    def rms(window):
        return (moves**2).rolling(window).mean() ** 0.5

    unit = rms(66) + 0.1 * rms(198) + 1e-3
    top, bottom = price.rolling(22).max(), price.rolling(22).min()
    volume = pd.Series(np.log1p(BARS.volume))
    times = pd.DatetimeIndex(BARS.time)
    expected = {
        "return_22": price.diff(22) / unit / 22**0.5,
        "volatility_10": np.log(rms(10) + 0.05 * unit),
        "trend_66": (price - price.rolling(66).mean()) / unit / 66**0.5,
        "channel_22": 2 * (price - bottom) / (top - bottom) - 1,
        "rsi_14": 2 * moves.clip(0).rolling(14).sum() / moves.abs().rolling(14).sum() - 1,
        "volume_surprise": volume - volume.rolling(66).mean().shift(),
        "day_sin": np.sin(2 * np.pi * (times.hour * 60 + times.minute) / 1440),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(column(name), np.asarray(values)[200:], atol=1e-4, err_msg=name)
    np.testing.assert_allclose(returns.future_return(BARS, 3), price.diff(3).shift(-3), atol=1e-9)
    opens = pd.Series(1e4 * np.log(BARS.open))
    np.testing.assert_allclose(returns.tradable_return(BARS, 3), opens.diff(3).shift(-4), atol=1e-9)
    np.testing.assert_array_equal(elapsed(BARS)[1:], np.diff(times) / pd.Timedelta("1min"))


@pytest.mark.parametrize("horizon", [1, 5, 40])
def test_each_parts_outcomes_end_before_the_next_begins(horizon):
    [(train, validation)], holdout = purged_splits(10_000, 0.2, horizon, 32)
    assert (train.start, validation.start, holdout.start) == (200, 6440, 8000)
    for part, following in ((train, 6440), (validation, 8000), (holdout, 10_000)):
        last_open_read = part.stop - 1 + 1 + horizon
        assert last_open_read == following - 1


@pytest.mark.parametrize("settings", [(0.2, 1, 32), (0.05, 10, 1), (0.7, 3, 128)])
def test_the_number_of_bars_asked_for_is_enough_and_no_more(settings):
    with pytest.raises(LiquidJaxError, match="Too few bars: 50") as error:
        purged_splits(50, *settings)
    needed = int(str(error.value).split("at least ")[1].split()[0])
    purged_splits(needed, *settings)
    with pytest.raises(LiquidJaxError, match="Too few"):
        purged_splits(needed - 1, *settings)
