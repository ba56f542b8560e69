"""Vendors' names for things, odd values, and refusals that name their cause."""

import csv
import io
import re
import warnings
import zipfile
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market.bars import PRICES, describe
from tests.market.io.common import BARS, CLEAN, FRAME, TIMES, assert_same_bars

pytestmark = pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning")
UNSIZED = FRAME[list(PRICES)]


@pytest.mark.parametrize(("folder", "count"), [("more-layouts", 21), ("faults", 6)])
def test_each_kind_of_export_gives_its_known_bars_or_its_refusal(data, folder, count):
    warnings.simplefilter("ignore", LiquidJaxWarning)
    with (data / folder / "expected.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) >= count
    for row in rows:
        path, interval = data / folder / row["file"], row["interval"] or None
        if row["bars"] == "refuse":
            with pytest.raises(LiquidJaxError, match=row["last_close"]):
                market.read_bars(path)
            continue
        found = describe(bars := market.read_bars(path, interval=interval))
        assert (found["bars"], found["first_time"]) == (int(row["bars"]), row["first_time"] + "Z")
        expected = [float(row["last_close"]), float(row["volume"])]
        assert [found["last_close"], bars.volume.sum()] == pytest.approx(expected, rel=1e-9), row


@pytest.mark.parametrize(
    "names",
    [("Up", "Down"), ("UpVolume", "DownVolume"), ("UpVol", "DnVol"), ("buy_vol", "sell_vol")],
)
def test_halves_of_the_volume_are_added(names):
    half = FRAME["volume"] // 3
    table = UNSIZED.assign(**dict(zip(names, (half, FRAME["volume"] - half), strict=True)))
    assert_same_bars(bars := market.read_bars(table), BARS)
    assert_same_bars(market.read_bars(table, columns=bars.columns), BARS)


@pytest.mark.parametrize(
    "other",
    [
        "Deliverable Volume",
        "Volume Weighted Avg Price",
        "Turnover",
        "volume_usd",
        "AskVolume",
        "Volume (USD)",
        "Volume ($)",
        "Volume [Turnover]",
        "Rel Volume",
        "Volume %",
    ],
)
def test_volume_is_the_traded_quantity_or_nothing(other):
    table = UNSIZED.assign(**{other: 7})
    with pytest.warns(LiquidJaxWarning, match="No volume"):
        assert not market.read_bars(table).volume.any()
    for name in ("TTL_TRD_QNTY", "Total Traded Quantity", "TtlTradgVol", "Volume BTC"):
        assert_same_bars(market.read_bars(table.assign(**{name: BARS.volume})), BARS)


@pytest.mark.parametrize(
    ("turnover", "quantity"),
    [
        ("Volume (USD)", "Volume (BTC)"),
        ("Volume EUR", "Volume BTC"),
        ("Volume TRY", "Volume USDT"),
        ("volume_to", "Traded Volume"),
    ],
)
def test_of_two_volumes_the_turnover_is_told_by_its_numbers(turnover, quantity):
    columns = {turnover: BARS.volume * BARS.open, quantity: BARS.volume}
    for order in (columns, dict(reversed(columns.items()))):
        assert_same_bars(market.read_bars(UNSIZED.assign(**order)), BARS)


@pytest.mark.parametrize("ticker", ["BTC-USD", "DN", "UP"])
def test_a_ticker_in_every_name_does_not_disqualify_the_volume(ticker):
    assert_same_bars(market.read_bars(FRAME.add_prefix(f"{ticker}.")), BARS)


def test_minus_one_means_no_volume():
    has_none = np.arange(400) % 3 == 0
    bars = market.read_bars(FRAME.assign(volume=np.where(has_none, -1, BARS.volume)))
    np.testing.assert_array_equal(bars.volume, np.where(has_none, 0, BARS.volume))


@pytest.mark.parametrize("rows", [slice(398, 400), slice(0, 30), slice(100, 200)])
def test_without_a_header_an_average_price_in_some_rows_is_not_volume(read, rows):
    lines = [f"{line},7," for line in CLEAN[1:]]
    for i in range(400)[rows]:
        *bar, volume = CLEAN[i + 1].split(",")
        lines[i] = ",".join([*bar, f"{(BARS.high[i] + BARS.low[i]) / 2:.3f}", volume, "7"])
    layouts = [lines, [line.replace(",7,", ",7,0") for line in lines]]
    for each in layouts[: 1 + (rows.start < 398)]:
        with pytest.warns(LiquidJaxWarning, match=f"range in {rows.stop - rows.start} rows"):
            assert_same_bars(read(each), BARS)


@pytest.mark.parametrize("rows", [[0], [1], [200], [200, 201], [200, 202], [398], [399]])
@pytest.mark.parametrize("ratio", [3000, 0.01])
def test_a_wild_adjusted_close_rescales_nothing(rows, ratio):
    adjusted = BARS.close.copy()
    adjusted[rows] *= ratio
    assert_same_bars(market.read_bars(FRAME.assign(adj_close=adjusted)), BARS)


def test_a_bad_bar_that_its_adjusted_close_mends_keeps_its_volume():
    table = FRAME.assign(adj_close=BARS.close)
    table.loc[TIMES[200], list(PRICES)] *= 128
    assert_same_bars(market.read_bars(table), BARS)


@pytest.mark.parametrize("at", [1, 399])
def test_a_split_beside_either_end_is_still_removed(at):
    ratio = np.where(np.arange(400) < at, 4, 1)
    split = UNSIZED.mul(ratio, axis=0).assign(volume=BARS.volume / ratio, adj_close=BARS.close)
    assert_same_bars(market.read_bars(split), BARS)


@pytest.mark.parametrize("rows", [[200], [200, 201], [200, 202]])
@pytest.mark.parametrize(
    ("names", "ratio"), [(PRICES, 100), (PRICES, 0.1), (["high"], 100), (["low", "close"], 0.01)]
)
def test_a_bar_that_comes_straight_back_is_a_bad_tick_and_no_split(rows, names, ratio):
    table = FRAME.copy()
    table.loc[TIMES[rows], list(names)] *= ratio
    with pytest.warns(LiquidJaxWarning, match=f"{len(rows)} for a bad tick"):
        assert_same_bars(market.read_bars(table), BARS[np.delete(np.arange(400), rows)])


@pytest.mark.parametrize(
    ("rows", "years", "flag"), [(slice(3), -9, "start"), (slice(397, None), 9, "end")]
)
def test_stray_bars_get_a_warning_whose_advice_leaves_them_out(rows, years, flag):
    is_stray = np.isin(np.arange(400), np.arange(400)[rows])
    table = FRAME.set_axis(TIMES.where(~is_stray, TIMES + pd.DateOffset(years=years)))
    with pytest.warns(LiquidJaxWarning, match="3 stray bars") as caught:
        assert len(market.read_bars(table)) == 400
    time = re.search(rf"--{flag} (\S+)", str(caught[0].message))[1]
    assert_same_bars(market.read_bars(table, **{flag: time}), BARS[~is_stray])


@pytest.mark.parametrize("below", [1, 2, 90])
def test_prices_that_cross_zero_are_refused_with_advice_that_works(below):
    lows = np.sort(BARS.low[1:])
    table = FRAME.assign(**(UNSIZED - (lows[below - 1] + 0.001)))
    table = table[table["low"].gt(0).argmax() :]
    with pytest.raises(LiquidJaxError, match="need positive prices") as refusal:
        market.read_bars(table)
    if advice := re.search(r"--end (\S+)", str(refusal.value)):
        assert len(market.read_bars(table, end=advice[1])) == table["low"].lt(0).argmax()
    assert advice or table["low"].lt(0).argmax() < 2


def test_a_placeholder_below_zero_is_only_left_out():
    table = FRAME.copy()
    table.iloc[[5, 6, 90], :4] = -999
    with pytest.warns(LiquidJaxWarning, match="3 for a price that is not positive"):
        assert len(market.read_bars(table)) == 397


def test_of_a_days_series_the_share_is_taken():
    share = FRAME.assign(SERIES=np.where(np.arange(400) < 300, "EQ", "BE"))
    table = pd.concat(
        [(2 * FRAME).assign(SERIES="N1"), share, (3 * FRAME[::9]).assign(SERIES="BL")]
    )
    with pytest.warns(LiquidJaxWarning, match="445 for another series"):
        assert_same_bars(market.read_bars(table), BARS)


def test_a_bond_does_not_stand_in_on_a_day_without_the_share():
    table = pd.concat([FRAME.drop(TIMES[9]).assign(SERIES="EQ"), (3 * FRAME).assign(SERIES="N1")])
    with pytest.warns(LiquidJaxWarning, match="400 for another series"):
        assert_same_bars(market.read_bars(table), BARS[np.delete(np.arange(400), 9)])


@pytest.mark.parametrize(
    "names",
    [
        ("FDAX 202412", "FDAX 202503"),
        ("FGBL Dec24", "FGBL Mar25"),
        ("ES 12-24", "ES 03-25"),
        ("VX Z4", "VX F5"),
        ("@ESZ24", "@ESH25"),
    ],
)
def test_brokers_names_of_contracts_roll(names):
    old = FRAME.assign(volume=np.where(np.arange(400) < 240, 9, 1), symbol=names[0])
    with pytest.warns(LiquidJaxWarning, match="400 for a contract that was not the most traded"):
        bars = market.read_bars(pd.concat([old, FRAME.assign(volume=5, symbol=names[1])]))
    assert np.flatnonzero(bars.is_roll).tolist() == [264]


@pytest.mark.parametrize("swap", [False, True])
def test_names_that_were_flattened_to_tuples(read, swap):
    both = pd.concat({"LOW": FRAME, "OTHER": 2 * FRAME}, axis=1)
    both = (both.swaplevel(axis=1) if swap else both).reset_index()
    both.columns = both.columns.to_flat_index()
    assert_same_bars(read(both.to_csv(index=False).splitlines(), symbol="LOW"), BARS)
    assert_same_bars(market.read_bars(both, "LOW"), BARS)


@pytest.mark.parametrize("name", ["Date", "Time", "DateTime", "Datum"])
def test_one_name_over_a_date_and_a_clock(read, name):
    rows = [line.replace(" ", ",").replace("+00:00", "") for line in CLEAN[1:]]
    assert_same_bars(read([CLEAN[0].replace("time", name), *rows]), BARS)
    counts = (TIMES.tz_localize(None) - pd.Timestamp("1899-12-30")).days
    rows = [f"{count}{row[10:]}" for count, row in zip(counts, rows, strict=True)]
    assert_same_bars(read([CLEAN[0].replace("time", name), *rows]), BARS)


def test_without_a_header_a_faulty_first_bar_is_only_left_out(read):
    time, _, *rest = CLEAN[1].split(",")
    with pytest.warns(LiquidJaxWarning, match="1 for a missing"):
        assert_same_bars(read([",".join([time, "NaN", *rest]), *CLEAN[2:]]), BARS[1:])


def test_a_difference_of_two_prices_is_neither():
    table = FRAME.rename(columns={name: f"{name} price" for name in PRICES})
    assert_same_bars(market.read_bars(table.assign(**{"Spread High-Low": 1})), BARS)


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        ("日期,时间,开盘价,最高价,最低价,收盘价,成交量(手),成交额", "utf-8"),
        ("日期,时间,开盘价,最高价,最低价,收盘价,成交量(手),成交额", "gbk"),
        ("日期,時間,開盤,最高,最低,收盤,成交量,金額", "utf-8"),
    ],
)
def test_chinese_names_and_dates(read, names, encoding):
    table = FRAME.assign(turnover=7).set_axis(TIMES.strftime("%Y年%m月%d日,%H:%M"))
    text = names + "\n" + table.to_csv(header=False).replace('"', "")
    assert_same_bars(read(text.encode(encoding)), BARS)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Größe", "cp1252"),
        ("Cotação", "cp1252"),
        ("Открытие", "cp1251"),
        ("始値", "shift_jis"),
        ("Открытие", "utf-16-le"),
        ("Открытие", "utf-16-be"),
    ],
)
def test_the_encoding_settles_a_garbled_name(read, name, encoding):
    content = "\n".join([CLEAN[0].replace("open", name), *CLEAN[1:], ""]).encode(encoding)
    with pytest.raises(LiquidJaxError, match="--encoding"):
        read(content, columns={"open": name})
    assert_same_bars(bars := read(content, columns={"open": name}, encoding=encoding), BARS)
    assert bars.options["encoding"] == encoding


@pytest.mark.parametrize("encoding", [None, "cp1251", "gbk"])
@pytest.mark.parametrize("symbol", ["€", "Größe", "日経225", "Сбер"])
def test_valid_utf_8_is_never_misread(read, symbol, encoding):
    content = FRAME[:30].assign(symbol=symbol).to_csv().encode()
    assert read(content, encoding=encoding).symbol == symbol


@pytest.mark.parametrize("name", ["PÄÄTÖS", "Eröffnung", "Préparé à Zürich", "Opening in £"])
def test_windows_text_is_not_taken_for_chinese(read, name):
    text = "\n".join([CLEAN[0].replace("open", name), *CLEAN[1:], ""])
    assert_same_bars(read(text.encode("cp1252"), columns={"open": name}), BARS)


@pytest.mark.parametrize("ending", ["\n", "\n\n"])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Määrä", "cp1252"),
        ("Müller", "cp850"),
        ("Šťastný", "cp1250"),
        ("トヨタ自動車、株式", "shift_jis"),
        ("台積電", "big5"),
        ("Сбербанк", "cp1251"),
        ("Сбербанк", "utf-16"),
    ],
)
def test_a_name_in_any_code_page_does_not_stop_the_bars(read, name, encoding, ending):
    text = "\n".join([f"{CLEAN[0]},name", *(f"{line},{name}" for line in CLEAN[1:31])]) + ending
    assert_same_bars(read(text.encode(encoding)), BARS[:30])


def test_utf_8_is_preferred_and_a_stray_last_byte_is_harmless(read):
    text = "\n".join([CLEAN[0].replace("open", "€"), *CLEAN[1:], ""])
    assert_same_bars(read(text.encode(), columns={"open": "€"}), BARS)
    assert_same_bars(read("\n".join([*CLEAN, ""]).encode("utf-16") + b"\x1a"), BARS)


def workbook(sheets, merged=()):
    """The least that Excel opens. A time is a count of days in the style of a date."""

    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>'
        if isinstance(value, pd.Timestamp):
            return f'<c s="1"><v>{value.value / 86_400e9 + 25_569!r}</v></c>'
        return f"<c><v>{value}</v></c>"

    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    listed = [f'<sheet name="{n}" sheetId="{i}" r:id="r{i}"/>' for i, n in enumerate(sheets, 1)]
    link = '<Relationship Id="r{}" Type="' + office + '/{}" Target="{}"/>'
    links = [link.format(i, "worksheet", f"worksheets/{i}.xml") for i in range(1, len(sheets) + 1)]
    root = link.format(0, "officeDocument", "xl/workbook.xml")
    book, styles = f"<sheets>{''.join(listed)}</sheets>", '<xf numFmtId="0"/><xf numFmtId="22"/>'
    parts = {
        "_rels/.rels": f"<Relationships>{root}</Relationships>",
        "xl/workbook.xml": f'<workbook xmlns:r="{office}">{book}</workbook>',
        "xl/_rels/workbook.xml.rels": f"<Relationships>{''.join(links)}</Relationships>",
        "xl/styles.xml": f"<styleSheet><cellXfs>{styles}</cellXfs></styleSheet>",
    }
    for i, rows in enumerate(sheets.values(), 1):
        body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
        ranges = "".join(f'<mergeCell ref="{cells}"/>' for cells in merged)
        body = f"<sheetData>{body}</sheetData><mergeCells>{ranges}</mergeCells>"
        parts[f"xl/worksheets/{i}.xml"] = f"<worksheet>{body}</worksheet>"
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return packed.getvalue()


def cells(frame):
    return [["Hourly bars"], ["Date", *frame], *frame.itertuples()]


def test_a_workbook_is_read_past_its_title_and_its_notes(read):
    assert_same_bars(read(workbook({"Notes": [["From a broker"]], "Bars": cells(FRAME)})), BARS)
    with pytest.raises(LiquidJaxError, match="Notes holds no table"):
        read(workbook({"Notes": [["From a broker"]]}))
    with pytest.raises(LiquidJaxError, match="damaged workbook"):
        read(workbook({"Bars": cells(FRAME)}).replace(b"worksheets/1", b"worksheets/2", 1))


def test_a_merged_cell_counts_in_each_row_that_it_covers(read):
    table = FRAME.assign(symbol=["AAA", *[""] * 199, "BBB", *[""] * 199])
    content = workbook({"Bars": cells(table)}, merged=["A1:G1", "G3:G202", "G203:G402", "J9:K9"])
    assert_same_bars(read(content, symbol="BBB"), BARS[200:])


def test_names_that_are_merged_across_their_tickers(read):
    names = [cell for name in FRAME for cell in (name, "")]
    rows = pd.concat([FRAME, 2 * FRAME], axis=1)[list(FRAME)].itertuples()
    sheet = [["Price", *names], ["Ticker", *["AAA", "BBB"] * 5], *rows]
    content = workbook({"Bars": sheet}, merged=["B1:C1", "D1:E1", "F1:G1", "H1:I1", "J1:K1"])
    assert_same_bars(read(content, symbol="AAA"), BARS)
    assert read(content, symbol="BBB").close.tolist() == (2 * BARS.close).tolist()


def test_a_sheet_for_each_instrument_is_refused_with_advice_that_works(read):
    content = workbook({"AAA": cells(FRAME), "BBB": cells(2 * FRAME)})
    with pytest.raises(LiquidJaxError, match="--columns symbol=filename"):
        read(content)
    assert_same_bars(read(content, columns="symbol=filename", symbol="AAA"), BARS)


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("row", [3, 300])
def test_a_huge_cell_is_told_the_limit(read, quote, row):
    notes = [f"{quote}{'x' * 3_000_000}{quote}" if i == row else "n" for i in range(401)]
    with pytest.raises(LiquidJaxError, match=f"line {row + 1}: .* limit of 65,536"):
        read([f"{line},{note}" for line, note in zip(CLEAN, notes, strict=True)])


def test_a_very_wide_table_is_told_the_limit(read):
    names = "".join(f",column{i}" for i in range(20_000))
    with pytest.raises(LiquidJaxError, match=r"line 1: .* limit of 65,536"):
        read([CLEAN[0] + names, *(line + ",1" * 20_000 for line in CLEAN[1:3])])
