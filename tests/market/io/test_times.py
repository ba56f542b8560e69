"""Dates and times in tables."""

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, market
from tests.market.io.common import BARS, FRAME, NEW_YORK, TIMES, assert_same_bars

pytestmark = pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning")


def with_times(**columns):
    count = len(next(iter(columns.values())))
    return FRAME[:count].reset_index(drop=True).assign(**columns)


def lines(**columns):
    return with_times(**columns).to_csv(index=False).splitlines()


@pytest.mark.parametrize("start", ["1999-12-01", "2005-01-03", "2024-01-02"])
def test_yymmdd_is_read_from_dates_that_run_in_order(read, start):
    days = pd.bdate_range(start, periods=60)
    for written in (text := days.strftime("%y%m%d"), text.astype(int)):
        np.testing.assert_array_equal(read(lines(date=written)).time, days)


def test_ten_digits_are_a_date_and_clock_only_if_they_cannot_be_an_epoch(read):
    times = pd.date_range("2017-03-13 09:31", periods=200, freq="1min")
    np.testing.assert_array_equal(
        read(lines(date=times.strftime("%y%m%d%H%M")), date_order="ymd").time, times
    )
    for step in (1, 60):
        seconds = 1703130900 + step * np.arange(200)
        np.testing.assert_array_equal(read(lines(date=seconds)).time, seconds.astype("M8[s]"))


def test_a_spreadsheets_count_of_days_beside_a_clock(read):
    days = (TIMES.tz_localize(None) - pd.Timestamp("1899-12-30")).days
    assert_same_bars(read(lines(date=days, time=TIMES.strftime("%H:%M"))), BARS)


def test_yymmdd_is_read_beside_a_clock_as_numbers_and_without_a_header(read):
    frame = with_times(date=TIMES.strftime("%y%m%d"), time=TIMES.strftime("%H%M%S"))
    assert_same_bars(market.read_bars(frame.astype({"date": int, "time": int})), BARS)
    in_order = frame.set_index(["date", "time"])
    assert_same_bars(read(in_order.to_csv(header=False).splitlines()), BARS)


def test_ddmmyy_is_not_taken_for_yymmdd(read):
    days = pd.bdate_range("2024-01-02", periods=60)
    np.testing.assert_array_equal(read(lines(date=days.strftime("%d%m%y"))).time, days)


@pytest.mark.parametrize(
    "days", [pd.bdate_range("2024-01-02", periods=5), pd.date_range("2010", "2024", freq="MS")]
)
def test_six_digits_that_read_both_ways_need_their_order(read, days):
    with pytest.raises(LiquidJaxError, match="--date-order ymd"):
        read(content := lines(date=days.strftime("%y%m%d")))
    np.testing.assert_array_equal(read(content, date_order="ymd").time, days)


def test_a_year_and_a_month_are_not_taken_for_a_day(read):
    with pytest.raises(LiquidJaxError, match="a year and a month"):
        read(lines(date=pd.date_range("2010", periods=30, freq="MS").strftime("%Y%m")))


def test_a_zones_name_may_begin_like_am(read):
    stamps = NEW_YORK.strftime("%Y%m%d %H:%M:%S America/New_York")
    assert_same_bars(read(lines(time=stamps)), BARS)


def test_fractions_of_a_second_are_kept_whatever_their_length(read):
    bars = read(lines(time=[f"13.01.2024 9:30:00{end}" for end in ("", ".25", ".5", ".750000")]))
    np.testing.assert_array_equal(bars.time, pd.date_range("2024-01-13 9:30", None, 4, "250ms"))


@pytest.mark.parametrize("form", ["%Y-%m-%dT00:00:00.000Z", "%Y-%m-%dZ", "%m/%d/%Y 00:00 UTC"])
def test_a_date_in_utc_beside_a_clock(read, form):
    assert_same_bars(read(lines(date=TIMES.strftime(form), time=TIMES.strftime("%H:%M"))), BARS)


def test_a_zoned_date_lends_its_zone_to_the_clock(read):
    columns = {"date": NEW_YORK.normalize(), "time": NEW_YORK.strftime("%H:%M")}
    assert_same_bars(market.read_bars(frame := with_times(**columns)), BARS)
    on_weekdays = NEW_YORK.day_of_week < 5
    assert_same_bars(read(frame[on_weekdays].to_csv(index=False).splitlines()), BARS[on_weekdays])
    with pytest.raises(LiquidJaxError, match=r"clocks change.*--timezone"):
        read(lines(**columns))
    assert_same_bars(read(lines(**columns), timezone="America/New_York"), BARS)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%y%m%d"])
def test_a_folders_date_order_is_decided_from_all_its_files(tmp_path, form):
    for day, frame in FRAME.groupby(TIMES.date):
        frame.to_csv(tmp_path / f"{day}.csv", date_format=f"{form} %H:%M")
    assert_same_bars(market.read_bars(tmp_path), BARS)


def test_files_of_each_order_are_read_but_settle_nothing_for_a_third(tmp_path):
    FRAME[:96].to_csv(tmp_path / "1.csv", date_format="%d/%m/%Y %H:%M")
    FRAME[200:].to_csv(tmp_path / "3.csv", date_format="%m/%d/%Y %H:%M")
    assert_same_bars(market.read_bars(tmp_path), BARS[np.r_[:96, 200:400]])
    FRAME[96:200].to_csv(tmp_path / "2.csv", date_format="%d/%m/%Y %H:%M")
    with pytest.raises(LiquidJaxError, match=r"2\.csv has dates that read both ways"):
        market.read_bars(tmp_path)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%Y-%m-%d", "%Y-%m-%d 09:30"])
@pytest.mark.parametrize("step", [1, -1])
def test_day_and_month_swapped_up_to_the_12th_are_refused_but_a_shuffle_is_not(read, form, step):
    days = pd.bdate_range("2024-01-02", periods=60)[::step]
    swapped = form.translate(str.maketrans("dm", "md"))
    with pytest.raises(LiquidJaxError, match="day and month swapped"):
        read(lines(date=[day.strftime(swapped if day.day <= 12 else form) for day in days]))
    shuffled = np.random.default_rng(0).permutation(days.strftime(form))
    np.testing.assert_array_equal(read(lines(date=shuffled)).time.astype("M8[D]"), np.sort(days))


@pytest.mark.parametrize("zone", ["America/New_York", "America/Indiana/Indianapolis"])
def test_a_zone_in_the_name_of_a_clock_or_an_index_is_heeded(read, zone):
    name = f"Time ({zone})"
    columns = {"Date": NEW_YORK.strftime("%Y-%m-%d"), name: NEW_YORK.strftime("%H:%M")}
    assert_same_bars(read(lines(**columns)), BARS)
    local = NEW_YORK.tz_localize(None).rename(name)
    assert_same_bars(market.read_bars(FRAME.set_axis(local)), BARS)


@pytest.mark.parametrize(
    ("name", "others"), [("timestamp_et", {}), ("Time EST", {}), ("time", {"tz": "-05:00"})]
)
def test_a_zone_that_is_only_hinted_at_must_be_named(read, name, others):
    content = lines(**{name: NEW_YORK.tz_localize(None)}, **others)
    with pytest.raises(LiquidJaxError, match="--timezone"):
        read(content)
    assert_same_bars(read(content, timezone="America/New_York"), BARS)


@pytest.mark.parametrize(
    "columns",
    [
        {"time": [f"{time.value // 10**9:.18e}" for time in TIMES]},
        {"time": [min(str(t.value // 10**6), f"{t.value / 1e6:.13g}", key=len) for t in TIMES]},
        {"time": [f"{time.isoformat()}[America/New_York]" for time in NEW_YORK]},
        {"timestamp_et": NEW_YORK},
        {"timestamp_utc": TIMES.tz_localize(None), "time_et": NEW_YORK.tz_localize(None)},
        {"Time (ET)": BARS.time.astype(np.int64)},
        {"date": TIMES.date, "Time UTC": TIMES.time},
    ],
)
def test_times_as_programs_write_them(read, columns):
    assert_same_bars(read(lines(**columns)), BARS)


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["1.74096E+12", "1.74105E+12"], "a spreadsheet has rounded"),
        ([19360, 19361], "from 1970, as R does"),
        (["2024-02-28", "2024-02-30"], "no such date as '2024-02-30'"),
    ],
)
def test_times_that_cannot_be_trusted_say_why(read, times, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        read(lines(time=times))


def test_days_that_begin_east_of_greenwich_are_no_sunday_stubs(read):
    days = pd.bdate_range("2024-01-01", periods=400, tz="Europe/London")
    np.testing.assert_array_equal(read(lines(date=days)).time, days.tz_convert(None))
