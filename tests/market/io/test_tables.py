import csv
import functools
import gzip
import io
import random
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
import zstandard

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market.bars import PRICES, describe
from tests.market.io.common import BARS, CLEAN, FRAME, NEW_YORK, TIMES, assert_same_bars

utc, new_york = functools.cache(TIMES.strftime), functools.cache(NEW_YORK.strftime)


def written_times(rng):
    """Columns that give the time, and the options that they need."""
    formats = ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%Y%m%d", "%d-%b-%y", "%b %d, %Y", "%Y.%m.%d"]
    date, clock = rng.choice(formats), rng.choice(["%H:%M", "%H:%M:%S.000", "%I:%M %p", "%H%M%S"])
    local, zone = {"timezone": "America/New_York"}, rng.choice(["", " ", " GMT"])
    return rng.choice(
        [
            ({"Time": utc(f"{date} {clock}")}, {}),
            ({"Datetime": new_york(f"{date} {clock}")}, local),
            ({"Date": utc(date), "Time": utc(clock)}, {}),
            ({"Local time": new_york(f"{date} {clock}{zone}%z")}, {}),
            ({"Datetime": NEW_YORK.astype(str)}, rng.choice([{}, {"timezone": "Asia/Tokyo"}])),
            ({"Timestamp": BARS.time.astype(np.int64) // 1000 ** rng.randrange(4)}, {}),
            ({"Date": BARS.time.astype(np.int64) / 86_400e9 + 25_569}, {}),
        ]
    )


def written_any_way(rng):
    times, options = written_times(rng)
    thousands, point = rng.choice([("", "."), (",", "."), ("", ","), (".", ","), ("\xa0", ",")])

    def number(value, digits):
        return f"{value:,.{digits}f}".translate(str.maketrans({",": thousands, ".": point}))

    cells = {name.title(): [number(v, 2) for v in getattr(BARS, name)] for name in PRICES}
    in_thousands = rng.random() < 0.3
    cells["Volume"] = [
        number(v / 1e3, 3) + "K" if in_thousands else number(v, 0) for v in BARS.volume
    ]
    cells |= {name: list(map(str, column)) for name, column in times.items()}
    cells |= rng.choice([{}, {"Symbol": ["SIM"] * 400}, {"Note": ["é, or; not"] * 400}])
    names = rng.sample(list(cells), len(cells))
    rows = list(zip(*map(cells.get, names), strict=True))[:: rng.choice([1, -1])]
    rows.insert(rng.randrange(400), rng.choice([[], [""] * len(names)]))
    header = list(map(rng.choice([str.upper, str.lower, " {} ".format, "<{}>".format]), names))
    title = rng.choice([[], [["Hourly bars, 2024"], []], [["Exported", "é"]]])

    text = io.StringIO()
    style = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n", "\r"])}
    writer = csv.writer(text, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), **style)
    writer.writerows([*title, header, *rows])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
    pack = rng.choice([bytes, bytes, gzip.compress, zstandard.compress, zipped])
    return pack(text.getvalue().encode(encoding)), options


def zipped(content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/bars.csv", content)
    return packed.getvalue()


@pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning")
@pytest.mark.parametrize("seed", range(10))
def test_bars_written_in_any_layout_read_back_the_same(read, seed):
    rng = random.Random(seed)
    for _ in range(20):
        content, options = written_any_way(rng)
        assert_same_bars(read(content, **options), BARS)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.reset_index(),
        FRAME.rename(columns={"volume": "Vol"}).assign(buy_volume=1, code="SIM"),
        FRAME.add_prefix("LOW."),
        FRAME.tz_convert("Asia/Tokyo").rename_axis(None).rename(columns=str.title),
        FRAME.tz_localize(None).reset_index().astype(str),
        FRAME.reset_index().assign(time=NEW_YORK.to_pydatetime().tolist()).astype(object),
        pd.concat({"SIM": FRAME, "OTHER": 2 * FRAME}, axis=1),
        pd.concat({"SIM": FRAME, "OTHER": 2 * FRAME}, axis=1).swaplevel(axis=1),
        pd.concat({"SIM": FRAME, "OTHER": 2 * FRAME}, names=["symbol"]),
    ],
)
def test_a_dataframe_its_parquet_and_its_csv_read_the_same(frame, tmp_path):
    before = frame.copy()
    assert_same_bars(market.read_bars(frame, "SIM"), BARS)
    pd.testing.assert_frame_equal(frame, before)
    frame.to_parquet(tmp_path / "bars.parquet")
    assert_same_bars(market.read_bars(tmp_path / "bars.parquet", "SIM"), BARS)
    frame.to_csv(tmp_path / "bars.csv")
    assert_same_bars(market.read_bars(tmp_path / "bars.csv", "SIM"), BARS)


def test_without_a_header_the_usual_order_is_checked_and_another_can_be_given(read):
    assert_same_bars(read(CLEAN[1:]), BARS)
    for order in (["low", "high", "open", "close"], ["close", "high", "low", "open"]):
        lines = FRAME[[*order, "volume"]].to_csv(header=False).splitlines()
        with pytest.raises(LiquidJaxError, match="--columns"):
            read(lines)
        assert_same_bars(read(lines, columns=",".join(["time", *order, "volume"])), BARS)


def test_unknown_names_are_listed_and_can_be_given(read):
    lines = ["Datum,Eröffnung,Hoch,Tief,Schluss,Stück", *CLEAN[1:]]
    with pytest.raises(LiquidJaxError, match=r"no column for open.*'Eröffnung'.*--columns"):
        read(lines)
    named = "time=Datum,open=eröffnung,high=Hoch,low=4,close=Schluss,volume=Stück"
    assert_same_bars(read(lines, columns=named), BARS)


def test_full_width_digits_stray_nuls_and_a_totals_row_change_no_bar(read):
    lines = [f"{CLEAN[0]},symbol", *(f"{line},SIM" for line in CLEAN[1:]), "Total,9,9,9,9,9,"]
    lines[1] = lines[1].translate({ord(d): ord(d) + 0xFEE0 for d in "0123456789"}) + "\0"
    with pytest.warns(LiquidJaxWarning, match="1 for no time"):
        assert_same_bars(read(lines), BARS)


def test_an_index_of_times_outranks_helper_columns():
    helpers = {"date": TIMES.date, "day": TIMES.day, "time": TIMES.time, "z": 1j}
    assert_same_bars(market.read_bars(FRAME.rename_axis(None).assign(**helpers)), BARS)


@pytest.mark.parametrize(
    ("name", "times", "zone"),
    [("Time (America/New_York)", NEW_YORK, None), ("Gmt time", TIMES, "Asia/Tokyo")],
)
def test_a_zone_in_the_header_is_heeded(read, name, times, zone):
    lines = FRAME.set_axis(times.tz_localize(None).rename(name)).to_csv().splitlines()
    assert_same_bars(read(lines, timezone=zone), BARS)


def test_trades_that_share_a_time_keep_their_order_when_newest_is_first(read):
    trades = ["09:30:59,12", "09:30:59,11.5", "09:30:00,11", "09:30:00,10"]
    bars = read(["time,price,size", *(f"2024-01-02 {trade},1" for trade in trades)])
    assert [bars.open, bars.high, bars.low, bars.close, bars.volume] == [10, 12, 10, 12, 4]


def test_a_folder_that_mixes_intervals_is_refused_and_one_of_unlike_names_gets_a_warning(tmp_path):
    (tmp_path / "later").mkdir()
    FRAME[:200].to_csv(tmp_path / "AAPL.csv")
    FRAME[200:].to_csv(tmp_path / "later/MSFT.csv")
    with pytest.warns(LiquidJaxWarning, match="joined as one instrument"):
        assert_same_bars(market.read_bars(tmp_path), BARS)
    FRAME[200::12].to_csv(tmp_path / "later/MSFT.csv")
    with pytest.raises(LiquidJaxError, match=r"mix 1-hour bars .* and 12-hour bars"):
        market.read_bars(tmp_path)


def test_without_volume_it_is_zero(read):
    assert not read([line.rpartition(",")[0] for line in CLEAN]).volume.any()


def table(*rows):
    return ["date;open;high;low;close", *(f"{time};{p};{p};{p};{p}" for time, p in rows)]


@pytest.mark.parametrize(
    ("rows", "cause", "options", "expected"),
    [
        (
            [("01/02/2024", 5), ("02/02/2024", 5)],
            "--date-order",
            {"date_order": "dmy"},
            ("2024-02-01T00", 5),
        ),
        (
            [("01/02/2024", 5), ("01/03/2024", 5)],
            "--date-order",
            {"date_order": "mdy"},
            ("2024-01-02T00", 5),
        ),
        (
            [("2024-01-02", "1,234"), ("2024-01-03", "1,235")],
            "--decimal",
            {"decimal": "comma"},
            ("2024-01-02T00", 1.235),
        ),
        (
            [("2024-01-02", "1,234"), ("2024-01-03", "1,235")],
            "--decimal",
            {"decimal": "point"},
            ("2024-01-02T00", 1235),
        ),
        (
            [("2024-01-02 09:00 CST", 5), ("2024-01-02 10:00 CST", 5)],
            "--timezone",
            {"timezone": "America/Chicago"},
            ("2024-01-02T15", 5),
        ),
        ([("2024-01-02", 5)], "--interval", {"interval": "1d"}, ("2024-01-02T00", 5)),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, rows, cause, options, expected):
    with pytest.raises(LiquidJaxError, match=cause):
        read(table(*rows))
    found = describe(read(table(*rows), **options))
    assert (found["first_time"][:13], found["last_close"]) == expected


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (table(("13/01/2024", 5), ("01/14/2024", 5)), {}, "not a date in the same order"),
        (table(("2024-01-02 25:00", 5)), {}, "'25:00' is not a time"),
        (table(("2024-01-02", "5x5")), {}, "'5x5' is not a number"),
        (table(("2024-01-02", "5.5"), ("2024-01-03", "5,5")), {}, "both as 5.5 and as 5,5"),
        (table(("2024-03-10 02:30", 5)), {"timezone": "America/New_York"}, "clock change"),
        (table(("2024-01-02", 5), ("2024-01-02", 6)), {}, "several different bars"),
        (table(("2024-01-02", 0)), {}, "No usable bar.*close=close.*--columns"),
        (CLEAN, {"decimal": "comma"}, "Leave out --decimal comma"),
        (table(("2024-01-02", "5,5")), {"decimal": "point"}, "Leave out --decimal point"),
        (table((7, 5)), {}, "7 is not a time"),
        (table(), {}, "empty after its header"),
        (CLEAN, {"timezone": "Mars/Base"}, "Unknown time zone"),
        (CLEAN, {"columns": "clos=5"}, "Did you mean 'close'"),
        (CLEAN, {"columns": "volume=Shares"}, "no column for volume"),
        (CLEAN, {"interval": "1M"}, "not an interval"),
        (CLEAN, {"max_bars": 399}, "limit of 399 rows"),
        (CLEAN, {"max_mb": 0.01}, "--max-mb"),
        ([*CLEAN[:5], CLEAN[5] + ",1"], {}, "line 6: it has 7 cells"),
        (["time,open,high,low,close,Close", *CLEAN[1:]], {}, "several columns for close"),
        (["Dear reader,", "nothing to see"], {}, "no table of bars"),
        ("\n".join(CLEAN)[:-12].encode(), {}, "cut short"),
        (gzip.compress("\n".join(CLEAN).encode())[:-30], {}, "cut short"),
        (zipped("\n".join(CLEAN))[:-30], {}, "cut short"),
        (FRAME.to_parquet()[:-30], {}, "cut short"),
        (b"ARROW1" + bytes(30), {}, "cut short"),
        (b"[[1718064000000,7.4,7.5,7.3,7.4,61],[17180", {}, "not a table in JSON"),
        (b'{"results": [{"t": 1718064000000, "c": 7.4}]}', {}, "cells are nested"),
        (CLEAN, {"encoding": "klingon"}, "Unknown encoding"),
        (CLEAN, {"splits": True}, "one of adjust, keep"),
        (
            [f"{CLEAN[0]},note", *(f"{x}," + '"a' * (i == 9) for i, x in enumerate(CLEAN[1:]))],
            {},
            "not closed",
        ),
        (table(("2024-01-02", "110'30")), {}, "not a number"),
        (table(("2024-01-02", "995"), ("2024-01-03", "1.005")), {}, "--decimal"),
        (table(("24-Jan-02", 5), ("24-Jan-03", 5)), {}, "--date-order ymd"),
        (table(("2024-01-02 09:00-05:00", 5), ("2024-01-02 10:00", 5)), {}, "only some times"),
        (["Time (EET),open,high,low,close", "2024-01-02 09:00,5,5,5,5"], {}, "'EET'.*--timezone"),
        (["ts_recv,rtype,price,size", "2024-01-02,160,5.5,1"], {}, "rtype is 160"),
        (bytes(range(256)), {}, "not a DBN, Parquet, Feather, JSON or CSV file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(read, content, options, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        read(content, **options)


def test_each_kind_of_dirty_row_has_its_rule_and_its_count(read):
    dirt = {
        "an exact duplicate": [CLEAN[3]],
        "a different bar later for the same time": [CLEAN[-1].split(",")[0] + ",5,5,5,5,5"],
        "a missing or undefined price": ["2030-01-01,1,1,1,,1", "2030-01-02,null,null,null,null,"],
        "a price that is not positive": ["2030-01-03,1,1,0,1,1"],
        "a high below the low": ["2030-01-04,1,1,2,1,1"],
        "an open or close far outside its range": ["2030-01-05,1,1,1,100,1"],
        "a negative or undefined volume": ["2030-01-06,1,1,1,1,-1"],
        "no time": [",1,1,1,1,1"],
        "a line that is not a bar": [CLEAN[0], "Downloaded on 5 May 2030"],
    }
    with pytest.warns(LiquidJaxWarning, match="2 for a missing or undefined price"):
        bars = read([*CLEAN[:9], *(line for lines in dirt.values() for line in lines), *CLEAN[9:]])
    assert describe(bars)["dropped"] == {reason: len(lines) for reason, lines in dirt.items()}
    assert_same_bars(bars, BARS)


def test_an_adjusted_close_removes_a_split_and_without_one_it_is_refused():
    before = np.where(np.arange(400) < 250, 4, 1)
    split = FRAME.assign(
        **{name: FRAME[name] * before for name in PRICES}, volume=BARS.volume / before
    )
    adjusted = np.where(np.isin(np.arange(400), (0, 249, 250, 399)), np.nan, BARS.close)
    for name in ("Adj Close", "SIM.Adjusted"):
        assert_same_bars(market.read_bars(split.assign(**{name: adjusted})), BARS)
    with pytest.raises(LiquidJaxError, match="4-for-1 at 2024-11-07T10:00:00Z"):
        market.read_bars(split)


@pytest.mark.parametrize("column", ["contract", "symbol"])
def test_a_series_that_is_rolled_already_keeps_its_rolls(column):
    bars = market.read_bars(FRAME.assign(**{column: np.repeat(["ESZ4", "ESH5"], 200)}))
    assert (len(bars), np.flatnonzero(bars.is_roll).tolist()) == (400, [200])
    bars = market.read_bars(FRAME[:6].assign(**{column: np.repeat(["ESZ4", "ESH5", "ESM5"], 2)}))
    assert (len(bars), np.flatnonzero(bars.is_roll).tolist()) == (6, [2, 4])


def test_a_bomb_is_refused_before_memory_fills(read):
    bomb = zstandard.compress(bytes(10**8)) * 100
    tracemalloc.start()
    with pytest.raises(LiquidJaxError, match="limit of 1,500 MB"):
        read(bomb, max_mb=1500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7e8


def test_every_real_layout_equals_the_clean_file_or_is_refused_with_its_cause(data):
    files = [path for path in (data / "layouts").iterdir() if path.is_file()]
    assert len(files) == 9
    for path in files:
        assert_same_bars(market.read_bars(path), market.read_bars(data / "layouts/clean.csv"))
    causes = {
        "cut_download": "cut short",
        "cut_record": "cut short",
        "day_or_month_first": "both ways",
    }
    for path in (data / "layouts/refuse").iterdir():
        with pytest.raises(LiquidJaxError, match=causes.pop(path.name.partition(".")[0])):
            market.read_bars(path)
    assert not causes


def test_a_split_inside_a_longer_bar_is_refused_unless_it_is_cut_off(recwarn):
    split = FRAME.mul(np.where(np.arange(400) < 250, 4, 1), axis=0)
    market.read_bars(split, interval="1d", start="2024-11-08")
    assert not recwarn
    with pytest.raises(LiquidJaxError, match="4-for-1 at 2024-11-07T10:00:00Z"):
        market.read_bars(split, interval="1d")


def test_two_instruments_files_are_not_joined(tmp_path):
    FRAME.to_csv(tmp_path / "AAPL.csv")
    (2 * FRAME[300:]).to_csv(tmp_path / "MSFT.csv")
    with pytest.raises(LiquidJaxError, match="different prices for the same times"):
        market.read_bars(tmp_path, "AAPL")


def test_overlapping_trades_in_one_table_count_once_but_a_late_equal_trade_is_real():
    trades = pd.DataFrame({"price": FRAME["close"], "size": 1}).iloc[np.repeat(range(400), 2)]
    with pytest.warns(LiquidJaxWarning, match="200 for an exact duplicate"):
        bars = market.read_bars(pd.concat([trades[:500], trades[300:]]), interval="1h")
    assert (len(bars), set(bars.volume)) == (400, {2})
    assert market.read_bars(pd.concat([trades, trades[:1]])).volume.sum() == 801


@pytest.mark.parametrize(
    "write",
    [
        lambda table, path: table.to_feather(path / "bars.feather"),
        lambda table, path: table.to_json(path / "bars.json", orient="values", date_format="iso"),
        lambda table, path: table.to_json(path / "bars.json", date_format="iso", indent=2),
        lambda table, path: table.astype(str).to_json(path / "bars.json.gz", orient="records"),
        lambda table, path: table.to_json(
            path / "bars.jsonl", orient="records", lines=True, date_format="iso"
        ),
    ],
)
@pytest.mark.filterwarnings("error:::liquidjax")
def test_feather_and_json_are_read_alone_and_in_a_folder(tmp_path, write):
    write(FRAME.reset_index(), tmp_path)
    assert_same_bars(market.read_bars(*tmp_path.iterdir()), BARS)
    (tmp_path / "metadata.json").write_text('{"about": "the bars"}')
    assert_same_bars(market.read_bars(tmp_path), BARS)


def test_the_bars_keep_what_reading_warned_of():
    with pytest.warns(LiquidJaxWarning) as caught:
        bars = market.read_bars(pd.concat([FRAME, FRAME[:3], FRAME[:1].shift(-900, "D")]))
    assert len(caught) == 2
    assert list(bars[5:].warnings) == [str(warning.message) for warning in caught]
    assert not market.read_bars(FRAME).warnings
