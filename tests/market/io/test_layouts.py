"""What stands above, beside and between a table's bars, and which columns are chosen."""

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market.bars import describe
from tests.market.io.common import BARS, CLEAN, FRAME, TIMES, assert_same_bars

pytestmark = pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning")


def headerless(frame):
    return frame.set_axis(BARS.time.astype(np.int64) // 10**9).to_csv(header=False).splitlines()


def test_without_a_header_an_average_price_is_not_taken_for_the_volume(read):
    frame = FRAME.assign(count=7)
    frame.insert(4, "vwap", (FRAME["high"] + FRAME["low"]).round(1) / 2)
    with pytest.warns(LiquidJaxWarning, match="column 7 for the volume"):
        assert_same_bars(read(headerless(frame)), BARS)
    assert_same_bars(read(headerless(frame), columns="volume=7"), BARS)
    assert_same_bars(read(headerless(FRAME.assign(vwap=frame["vwap"]))), BARS)
    assert set(read(headerless(FRAME.assign(volume=100, count=7))).volume) == {100}


def test_without_a_header_an_adjusted_close_is_not_taken_for_the_volume(read):
    frame = FRAME.copy()
    frame.insert(4, "adjusted", FRAME["close"] / 2)
    with pytest.raises(LiquidJaxError, match=r"follows the close.*--columns"):
        read(headerless(frame))
    bars = read(headerless(frame), columns="time,open,high,low,close,adjusted,volume")
    np.testing.assert_array_equal([bars.close, bars.volume], [BARS.close / 2, BARS.volume])


@pytest.mark.parametrize("ticker", ["SPY", "7203.T", "^GSPC", "2330", "spy", "sh600000"])
@pytest.mark.parametrize("place", [0, 1])
def test_an_unlabelled_row_of_one_ticker_names_the_bars(read, ticker, place):
    lines = [*CLEAN[:place], f",{ticker}" * 5, *CLEAN[place:]]
    assert_same_bars(bars := read(lines), BARS)
    assert bars.symbol == ticker
    with pytest.raises(LiquidJaxError, match="no symbol 'QQQ'"):
        read(lines, symbol="QQQ")


@pytest.mark.parametrize(
    "units",
    [",USD,USD,USD,USD,shares", ",USD,USD,USD,USD,", ",$,$,$,$,$", ",pts" * 4 + ",", ",usd" * 5],
)
def test_a_row_of_units_is_no_ticker(read, units):
    assert read([CLEAN[0], units, *CLEAN[1:]], symbol="QQQ").symbol == "QQQ"


def test_shares_named_like_futures_are_not_rolled_unasked():
    both = pd.concat({"KLBN3": FRAME, "KLBN4": 2 * FRAME}, names=["symbol"])
    with pytest.raises(LiquidJaxError, match=r"--symbol: KLBN3, KLBN4; or KLB\.FUT"):
        market.read_bars(both)
    assert_same_bars(market.read_bars(both, "KLBN3"), BARS)
    with pytest.warns(LiquidJaxWarning, match="400 for a contract that was not the most traded"):
        np.testing.assert_array_equal(market.read_bars(both, "KLB.FUT").close, 2 * BARS.close)


@pytest.mark.parametrize("names", [("MESX4", "MESX5"), ("MESZ4", "MESH5"), ("ZCZ5", "ZCZ6")])
def test_contracts_that_expire_or_are_not_named_like_shares_are_rolled(names):
    bars = market.read_bars(FRAME.assign(symbol=np.repeat(names, 200)))
    assert np.flatnonzero(bars.is_roll).tolist() == [200]


@pytest.mark.parametrize("form", ["{}", "{},,,,", "{0},{0},{0},{0},{0}"])
def test_dividends_and_splits_among_the_bars_are_counted_out(read, form):
    events = [f"2024-10-28,{form.format(text)}" for text in ("0.24 Dividend", "4:1 Stock Splits")]
    header = CLEAN[0].replace("close", "Close Close price adjusted for splits.")
    with pytest.warns(LiquidJaxWarning, match="2 for a line that is not a bar"):
        assert_same_bars(read([header, events[0], *CLEAN[1:9], events[1], *CLEAN[9:]]), BARS)


@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize("frame", [FRAME, FRAME.reset_index()], ids=["times", "numbers"])
def test_a_header_may_lack_the_name_of_the_row_names(read, frame, separator):
    assert_same_bars(read(frame.to_csv(sep=separator, index_label=False).splitlines()), BARS)


@pytest.mark.parametrize("name", ["time", "Datum"])
def test_an_unnamed_last_column_does_not_shift_the_others(read, name):
    with pytest.raises(LiquidJaxError, match="line 2: it has 7 cells"):
        read([CLEAN[0].replace("time", name), *(f"{line},1" for line in CLEAN[1:])])
    assert_same_bars(read([CLEAN[0], *(f"{line}," for line in CLEAN[1:])]), BARS)


@pytest.mark.parametrize("header", ["time", "date time", "", None])
@pytest.mark.parametrize(
    "form", ["%Y-%m-%d %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M %z", "%b %d, %Y %H:%M"]
)
def test_spaces_may_both_end_columns_and_lie_within_times(read, form, header):
    rows = zip(TIMES.strftime(form), FRAME.to_numpy(), strict=True)
    lines = [f" {time}" + "".join(f"{value:12}" for value in row) for time, row in rows]
    above = [] if header is None else [f"{header}  open high low close volume"]
    assert_same_bars(read([*above, *lines]), BARS)


@pytest.mark.parametrize(
    "time", ["%Y%m%d %H%M%S", "%a, %d %b %Y %H:%M", "%Y-%m-%d %H:%M EST", "%Y-%m-%dT%H:%M"]
)
def test_a_header_shows_how_many_cells_a_spaced_time_takes(read, time):
    rows = zip(TIMES.strftime(time), FRAME.to_numpy(), strict=True)
    lines = [" ".join([stamp, *map(str, row)]) for stamp, row in rows]
    above = ["SIM 60 min 400 bars 2024 10", "time open high low close volume"]
    assert_same_bars(read([*above, *lines], timezone="UTC"), BARS)


@pytest.mark.parametrize(
    "title", ["SIM,60,400,2024,11", "SIM,60,400,2024,11,13", "2024-10-28,2024-11-13,60,400,,"]
)
def test_a_title_may_hold_four_numbers(read, title):
    assert_same_bars(read([title, *CLEAN]), BARS)
    with pytest.warns(LiquidJaxWarning, match="1 for a line that is not a bar"):
        assert_same_bars(read([title, *CLEAN[1:]]), BARS)


def test_a_first_bar_is_no_title_for_a_volume_unlike_the_others(read):
    frame = FRAME.assign(volume=np.r_[9, np.full(399, 240_102)])
    days = frame.set_axis(BARS.time.astype(np.int64) / 86_400e9 + 25_569)
    assert_same_bars(read(days.to_csv(header=False).splitlines()), market.read_bars(frame))


def test_an_exports_codes_survive_floats_and_a_totals_row(read):
    export = FRAME[::8].rename_axis("ts_event").assign(rtype=34.0, instrument_id=7.0, symbol="SIM")
    with pytest.warns(LiquidJaxWarning, match="1 for no time"):
        bars = read([*export.to_csv().splitlines(), "Total,9,9,9,9,9,1700,350,"])
    assert_same_bars(bars, BARS[::8])
    assert set(bars.contract) == {7}


def test_the_chosen_columns_are_described_as_the_option_takes_them(read, tmp_path):
    frame = FRAME.rename(columns={"close": "Last", "volume": "TickVol"}).assign(Vol=0)
    chosen = describe(read(lines := frame.to_csv().splitlines()))["columns"]
    assert chosen == "time=time, open=open, high=high, low=low, close=Last, volume=TickVol"
    assert_same_bars(read(lines, columns=chosen), BARS)
    by_position = "time=1, open=2, high=3, low=4, close=5, volume=6"
    assert describe(read(CLEAN[1:])[:9])["columns"] == by_position
    market.write_dbn(BARS, tmp_path / "bars.dbn")
    assert "columns" not in describe(market.read_bars(tmp_path / "bars.dbn"))


@pytest.mark.parametrize("quoted", [False, True])
def test_lines_that_a_spreadsheet_quoted_whole(read, quoted):
    lines = [line.replace(",", '","').join('""') if quoted else line for line in CLEAN]
    assert_same_bars(read(['"' + line.replace('"', '""') + '"\r' for line in lines]), BARS)


def test_a_later_header_in_another_order_is_refused(read):
    later = FRAME[200:][["close", "high", "low", "open", "volume"]].to_csv().splitlines()
    with pytest.raises(LiquidJaxError, match="columns in another order"):
        read([*CLEAN[:201], *later])


@pytest.mark.parametrize("name", ["PX_LAST", "Last Price", "Latest"])
def test_other_names_for_the_close(name):
    assert_same_bars(market.read_bars(FRAME.rename(columns={"close": name})), BARS)


def test_an_exports_undefined_price_is_known_once_scaled():
    export = FRAME.rename_axis("ts_event").copy()
    export.iloc[-1, :4] = (2**63 - 1) / 1e9
    with pytest.warns(LiquidJaxWarning, match="1 for a missing or undefined price"):
        assert_same_bars(market.read_bars(export), BARS[:-1])


@pytest.mark.parametrize(
    ("column", "names"),
    [
        ("contract", ("ESZ4", "ESH5")),
        ("contract", ("202412", "202503")),
        ("symbol", ("ESZ2024", "ESH2025")),
        ("symbol", ("G   FMZ0024!", "G   FMF0025!")),
    ],
)
def test_contracts_side_by_side_follow_the_previous_days_volume(column, names):
    old = FRAME.assign(volume=np.where(np.arange(400) < 240, 9, 1))
    both = pd.concat({names[0]: old, names[1]: (2 * FRAME).assign(volume=5)}, names=[column])
    with pytest.warns(LiquidJaxWarning, match="400 for a contract that was not the most traded"):
        bars = market.read_bars(both)
    np.testing.assert_array_equal(bars.close, BARS.close * np.where(np.arange(400) < 264, 1, 2))
    np.testing.assert_array_equal(market.read_bars(both, names[1]).close, 2 * BARS.close)


def test_a_rolled_series_loses_no_bar_when_a_name_comes_back():
    bars = market.read_bars(FRAME.assign(symbol=np.repeat(["ESZ4", "ESH5"] * 2, 100)))
    assert (len(bars), np.flatnonzero(bars.is_roll).tolist()) == (400, [100, 200, 300])
