"""Splits that a column states, and jumps that only look like one."""

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, market
from liquidjax.market.bars import PRICES
from tests.market.io.common import BARS, FIGURES, FRAME, TIMES

pytestmark = pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning")
ROWS = np.arange(400)
SPLITS = {100: 7, 200: 0.1, 250: 1.05, 300: 1.25}


def as_traded(splits):
    table = FRAME.copy()
    for row, ratio in splits.items():
        table.loc[TIMES[:row], list(PRICES)] *= ratio
        table.loc[TIMES[:row], "volume"] /= ratio
    return table


def column(splits, otherwise):
    return [splits.get(row, otherwise) for row in ROWS]


def assert_holds(bars, table, names=FIGURES):
    for name in names:
        np.testing.assert_allclose(getattr(bars, name), table[name], rtol=1e-12, err_msg=name)


@pytest.mark.parametrize("choice", [None, "adjust", "keep"])
@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("split", column(SPLITS, 1)),
        ("Stock Splits", column(SPLITS, 0)),
        ("splitFactor", column({row: 1 / ratio for row, ratio in SPLITS.items()}, np.nan)),
        ("Split Ratio", column({100: "7:1", 200: "1-for-10", 250: "1,05", 300: "5/4"}, "")),
    ],
)
def test_a_stated_split_is_applied_once(read, name, stated, choice):
    for prices in (as_traded(SPLITS), FRAME):
        assert_holds(read(prices.assign(**{name: stated}).to_csv().encode(), splits=choice), FRAME)


@pytest.mark.parametrize("splits", [{100: 7, 300: 1.25}, {250: 1.05}])
def test_nor_is_it_applied_again_beside_an_adjusted_close(splits):
    for prices in (as_traded(splits), FRAME):
        bars = market.read_bars(prices.assign(split=column(splits, 0), adj_close=BARS.close))
        assert_holds(bars, FRAME, PRICES if 250 in splits else FIGURES)


def test_of_downloads_that_were_joined_only_the_later_split_is_still_in_the_prices():
    table = as_traded({300: 4}).assign(split=column({100: 2, 300: 4}, 0))
    assert_holds(market.read_bars(table[::-1]), FRAME)


@pytest.mark.parametrize("labels", [ROWS // 80, np.where(ROWS < 300, "train", "test")])
def test_a_column_of_folds_changes_no_price(labels):
    assert_holds(market.read_bars(FRAME.assign(split=labels)), FRAME)


@pytest.mark.parametrize(("left", "stated"), [(0.78, {}), (0.8, {"split": 0})])
def test_a_large_dividend_leaves_the_volume_alone(left, stated):
    adjusted = BARS.close * np.where(ROWS < 200, left, 1)
    bars = market.read_bars(FRAME.assign(adj_close=adjusted, **stated))
    np.testing.assert_allclose(bars.close, adjusted)
    np.testing.assert_array_equal(bars.volume, BARS.volume)


def test_a_suspected_split_is_refused_until_it_is_settled():
    table = as_traded({100: 7, 200: 0.1})
    named = "7-for-1 at 2024-11-01T04:00:00Z.*1-for-10 at 2024-11-05T08:00:00Z"
    with pytest.raises(LiquidJaxError, match=f"{named}.*--splits adjust.*--splits keep"):
        market.read_bars(table)
    for choice, expected in (("adjust", FRAME), ("keep", table)):
        assert_holds(bars := market.read_bars(table, splits=choice), expected)
        assert bars.options == {"splits": choice}


@pytest.mark.parametrize("ratio", [2 / 1.07, 2.5, 4 / 1.09, 9, 1 / 16, 1 / 35, 1 / 200])
def test_so_is_one_of_an_unusual_ratio_or_on_a_night_of_news(ratio):
    table = as_traded({100: ratio})
    with pytest.raises(LiquidJaxError, match="--splits adjust"):
        market.read_bars(table)
    assert_holds(market.read_bars(table, splits="keep"), table)
    adjusted = market.read_bars(table, splits="adjust")
    assert adjusted.open[100] == pytest.approx(adjusted.close[99], rel=1e-12)
    assert_holds(adjusted[100:], FRAME[100:])


def test_a_crash_is_kept_beside_a_stated_split():
    table = as_traded({100: 2, 300: 4}).assign(split=column({300: 4}, 1))
    with pytest.raises(LiquidJaxError, match=r"split: 2-for-1 at [^,]*\. Give"):
        market.read_bars(table)
    assert_holds(market.read_bars(table, splits="keep"), as_traded({100: 2}))


@pytest.mark.parametrize("choice", [None, "adjust"])
def test_a_roll_and_a_fall_by_no_usual_ratio_are_no_splits(choice):
    table = as_traded({100: 1.75, 200: 2}).assign(contract=np.where(ROWS < 200, "NGH5", "NGJ5"))
    assert_holds(market.read_bars(table, splits=choice), table)


def test_a_real_shares_raw_prices_give_its_true_returns(data):
    true = market.read_bars(data / "universes/shares_daily.parquet", "NKE", start="2010-01-01")
    ratios = {np.datetime64("2012-12-26"): 2, np.datetime64("2015-12-24"): 2}
    scale = np.prod([np.where(true.time < day, n, 1) for day, n in ratios.items()], axis=0)
    raw = pd.DataFrame({name: scale * getattr(true, name) for name in PRICES}, true.time)
    stated = raw.assign(split=sum(n * (true.time == day) for day, n in ratios.items()))
    for bars in (market.read_bars(raw, splits="adjust"), market.read_bars(stated.assign(volume=1))):
        np.testing.assert_allclose(bars.close, true.close, rtol=1e-12)
