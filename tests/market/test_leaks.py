import dataclasses

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, market
from liquidjax.market import leaks
from liquidjax.market.bars import COLUMNS, PRICES
from liquidjax.market.targets import Return

PLANTED = market.simulate(16_000).bars
QUARTERS = dataclasses.replace(
    market.simulate(6000, strength=0).bars,
    time=pd.date_range("2024-01-01", periods=6000, freq="15min"),
    interval=np.timedelta64(15, "m"),
)


def as_table(bars):
    return pd.DataFrame({name: getattr(bars, name) for name in COLUMNS})


def suspects(bars, columns):
    bars = dataclasses.replace(bars, extra=columns)
    found = leaks.suspect_inputs(bars, list(columns), Return(horizon=1, floor_bps=1))
    return [text.split("'")[1] for text in found]


def of_whole_periods(table, period):
    whole = table.groupby(period).transform
    last, mean = whole("last"), whole("mean")
    return {
        "body": last["close"] / whole("first")["open"] - 1,
        "distance": table["close"] - mean["close"],
        "mean": mean["close"],
        "high": whole("max")["high"],
        "range": whole("max")["high"] - whole("min")["low"],
        "volume": whole("sum")["volume"],
    }


def honest(table):
    moves, day = np.log(table["close"]).diff(), table["time"].dt.floor("D")
    surprise = np.log((1 + table["volume"]) / (1 + table["volume"].rolling(100).median()))
    days = table.groupby(day)
    return {
        "flow": (moves * surprise).ewm(halflife=2).mean(),
        "the day so far": table["close"] / days["open"].transform("first"),
        "its mean so far": table["close"] - days["close"].cumsum() / (1 + days.cumcount()),
        "yesterday": day.map((days["close"].last() / days["open"].first()).shift()),
        "volume": table["volume"].ewm(span=10).mean(),
        **{f"mean {n}": table["close"].rolling(n).mean() for n in (5, 200, 1000)},
    }


@pytest.mark.parametrize(
    ("bars", "length", "offset"),
    [
        (QUARTERS, "30min", "0h"),
        (QUARTERS, "1h", "0h"),
        (QUARTERS, "1h", "30min"),
        (QUARTERS, "24h", "0h"),
        (QUARTERS, "24h", "5h"),
        (PLANTED, "1h", "0h"),
        (PLANTED, "24h", "0h"),
    ],
    ids=str,
)
def test_a_figure_of_a_whole_period_is_a_leak_and_honest_columns_pass(bars, length, offset):
    table = as_table(bars)
    period = (table["time"] - pd.Timedelta(offset)).dt.floor(length)
    leaky = of_whole_periods(table.drop(columns="time"), period)
    fair = {f"fair {name}": column for name, column in honest(table).items()}
    assert suspects(bars, fair | leaky) == list(leaky)


@pytest.mark.parametrize("length", ["1h", "24h"])
def test_an_indicator_that_takes_in_an_unfinished_candle_is_a_leak(length):
    table = as_table(QUARTERS)
    period = table["time"].dt.floor(length)
    closes = table.groupby(period)["close"].last()
    indicators = {
        "mean": closes.rolling(5).mean(),
        "fading mean": closes.ewm(span=5).mean(),
        "momentum": closes.pct_change(5),
    }
    leaky = {name: period.map(values) for name, values in indicators.items()}
    fair = {f"fair {name}": period.map(values.shift()) for name, values in indicators.items()}
    for columns in (leaky, fair):
        columns |= {
            f"{name} to close": columns[name] / table["close"] for name in list(columns)[:2]
        }
    assert suspects(QUARTERS, fair | leaky) == list(leaky)


def test_a_market_that_reverts_does_not_make_its_past_a_leak():
    pegged = 1 + 1e-3 * np.random.default_rng(0).normal(size=6000)
    bars = dataclasses.replace(QUARTERS, **dict.fromkeys(PRICES, pegged))
    columns = honest(as_table(bars)) | {"next": np.roll(pegged, -1)}
    assert suspects(bars, columns) == ["next"]


def test_no_honest_column_of_a_real_market_is_accused(data):
    for name in ("shares_daily", "currencies_hourly"):
        table = pd.read_parquet(data / f"universes/{name}.parquet")
        for _, rows in list(table.groupby("symbol"))[:20:2]:
            bars = market.read_bars(rows, splits="keep")
            assert suspects(bars, honest(as_table(bars))) == []


TABLE = as_table(QUARTERS[:1500])


def test_the_exact_check_names_each_column_that_a_later_row_changes():
    def make(table):
        close, moves = table["close"], table["close"].pct_change()
        leaky = of_whole_periods(table.drop(columns="time"), table["time"].dt.floor("1h"))
        leaky |= {
            "centred": close.rolling(3, center=True).mean(),
            "scaled": moves / moves.std(),
            "filled": close.rolling(20).mean().bfill(),
            "rare": (moves.shift(-1) < TABLE["close"].pct_change().nsmallest(2).max()),
            "word": np.where(moves.shift(-1) > 0, "up", "down"),
        }
        fair = honest(table) | {"side": np.where(moves > 0, "up", "down")}
        return table.assign(**fair, **{f"leaky {name}": leaky[name] for name in leaky})

    before = TABLE.copy()
    assert market.find_leaks(make, TABLE, cuts=10) == list(make(TABLE).filter(like="leaky"))
    pd.testing.assert_frame_equal(TABLE, before)


def test_the_exact_check_takes_a_column_or_a_change_in_place():
    def in_place(table):
        table["later"], table["earlier"] = table["close"].shift(-1), table["close"].shift()

    def needs_rows(table):
        assert len(table) >= 50
        return table["close"].rolling(50).mean()

    assert market.find_leaks(in_place, TABLE.set_index("time")) == ["later"]
    assert market.find_leaks(lambda table: table["close"].diff(-1), TABLE) == ["close"]
    assert market.find_leaks(needs_rows, TABLE) == []
    pair = pd.concat([TABLE, TABLE.assign(close=1.0)]).sort_values("time")
    assert market.find_leaks(lambda t: t.groupby("time")["close"].transform("mean"), pair) == []


@pytest.mark.parametrize(
    ("function", "table", "cause"),
    [
        (lambda t: t.assign(later=t["close"].shift(-1)).dropna(), TABLE, "keep every row"),
        (lambda t: t, TABLE[::-1], "oldest first"),
        (lambda t: 1, TABLE, "a table or a column"),
        (TABLE, len, "a function, and then a DataFrame"),
    ],
)
def test_what_the_exact_check_cannot_judge_is_refused(function, table, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        market.find_leaks(function, table)
