"""Longer bars from rows that do not keep to the UTC clock."""

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.forecast.tuning.manifest import reading_options
from liquidjax.market.bars import describe, fingerprint
from tests.market.io.common import FIGURES, FRAME

RULES = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}
WEEKDAYS = pd.bdate_range("2024-01-08", periods=200)


def at(times):
    return FRAME[: len(times)].set_axis(pd.DatetimeIndex(times))


def sessions(*hours):
    return at([day + pd.Timedelta(hours=hour) for day in WEEKDAYS[:40] for hour in hours])


def assert_figures(bars, expected):
    for name in FIGURES:
        np.testing.assert_array_equal(getattr(bars, name), expected[name], err_msg=name)


def assert_read_again(table, bars):
    recorded = reading_options(describe(bars) | {"options": dict(bars.options)})
    assert fingerprint(market.read_bars(table, **recorded)) == fingerprint(bars)


@pytest.mark.parametrize(
    ("hours", "interval", "offset"),
    [
        (14.5 + np.arange(7), "2h", "30min"),
        (3.75 + np.arange(7), "4h", "45min"),
        (14.5 + np.arange(7), "24h", "0min"),
        ([13.5, 14, 15, 16, 17, 18, 19], "2h", "0min"),
        (2 + 4 * np.arange(6), "24h", "2h"),
    ],
)
def test_longer_bars_follow_the_rows_clock_only_if_utc_would_cut_a_row(hours, interval, offset):
    table = sessions(*hours)
    expected = table.resample(interval, offset=offset).agg(RULES).dropna()
    assert_figures(bars := market.read_bars(table, interval=interval), expected)
    np.testing.assert_array_equal(bars.time, expected.index)
    assert_read_again(table, bars)


def test_a_bar_that_opens_before_its_time_does_not_trade_on_another_market():
    table = sessions(10, 11, 12, 13, 13.5, 14.5, 15.5, 16.5, 17, 18)
    days, hours = (market.read_bars(table, interval=length) for length in ("1d", "1h"))
    assert market.read_bars(table, interval="2h", also=days).also == (days,)
    with pytest.raises(LiquidJaxError, match=r"14:00:00Z opens at 2024-01-08T13:30"):
        market.read_bars(table, interval="2h", also=hours)


def test_no_bar_holds_a_row_that_ends_after_it_when_the_clocks_change():
    table = at(pd.date_range("2024-02-20 01:00", periods=400, freq="4h", tz=None))
    table = table.tz_localize("Europe/Berlin").assign(row=np.arange(400))
    bars = market.read_bars(table, interval="8h")
    ends = table.index.tz_convert(None)[bars.extra["row"].astype(int)] + pd.Timedelta("4h")
    assert (ends <= bars.time + bars.interval).all()
    assert bars.volume.sum() == table["volume"].sum()


@pytest.mark.parametrize("days", [WEEKDAYS, pd.date_range("2024-01-08", periods=280)])
@pytest.mark.parametrize(
    "zone", ["Asia/Tokyo", "Pacific/Auckland", "Europe/London", "America/New_York"]
)
def test_a_week_holds_its_own_days_in_any_zone(days, zone):
    table = at(days.tz_localize(zone)).assign(row=np.arange(len(days)))
    expected = at(days).resample("W-MON", closed="left", label="left").agg(RULES)
    assert_figures(bars := market.read_bars(table, interval="1w"), expected)
    np.testing.assert_array_equal(bars.time.astype("datetime64[D]"), expected.index)
    ends = table.index.tz_convert(None)[bars.extra["row"].astype(int)] + pd.Timedelta("24h")
    assert (ends <= bars.time + bars.interval).all()
    assert_read_again(table, bars)
    assert_figures(market.read_bars(table, interval="1w", start="2024-01-15"), expected[1:])


@pytest.mark.parametrize("rule", ["W-MON", "MS"])
@pytest.mark.parametrize("is_counted", [True, False])
def test_a_last_day_on_a_row_of_its_own_is_part_of_its_bar(rule, is_counted):
    days = at(pd.bdate_range("2023-01-02", "2024-03-15"))

    def longer(rows):
        return rows.resample(rule, closed="left", label="left").agg(RULES)

    table = pd.concat([longer(days if is_counted else days[:-1]), days[-1:]])
    with pytest.warns(LiquidJaxWarning, match="1 for a last row that is part of the bar before"):
        assert_figures(market.read_bars(table), longer(days))
    # What `convert` wrote reads back as it is, so a run of liquidjax 0.1 on such bars can go on.
    assert_figures(market.read_bars(table.assign(interval_seconds=7 * 86_400)), table)


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2022-04-01", "2023-03-01", freq="MS"),
        [*pd.date_range("2024-01-01", periods=20, freq="7D"), "2024-05-21", "2024-05-27"],
        pd.date_range("2024-02-01", "2024-03-11", tz="America/New_York"),
        sessions(13.5, 14, 15, 16, 17).index[:-3],
    ],
)
def test_a_short_month_week_day_or_hour_is_still_a_bar(times):
    assert_figures(market.read_bars(at(times)), at(times))
