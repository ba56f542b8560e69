"""Trades and quotes become the bars that pandas makes of them."""

import databento_dbn as dbn
import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market.bars import PRICES
from tests.market.io.common import BARS, FRAME, assert_bars_of, assert_same, make_ticks
from tests.market.io.records import header

pytestmark = pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning")
TICKS = make_ticks()
MIDDLE = (TICKS["bid"] + TICKS["ask"]) / 2


def lines(frame, **options):
    return frame.to_csv(**options).splitlines()


@pytest.mark.parametrize(
    "names",
    [
        ("price", "amount"),
        ("Price", "Volume"),
        ("Last", "Last Size"),
        ("trade_price", "Shares"),
        ("px", "sz"),
        ("LTP", "LTQ"),
        ("成交价", "成交量"),
    ],
)
def test_trades_under_any_usual_names(read, names):
    bars = read(table := lines(TICKS[["price", "size"]].set_axis(names, axis=1)))
    assert_bars_of(bars, TICKS["price"], TICKS["size"])
    assert_same(read(table, columns=bars.columns), bars)


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S.%f", "%Y-%m-%dT%H:%M:%S.%fZ"])
@pytest.mark.parametrize("layout", ["price size", "price bid ask size", "bid ask", "ask bid size"])
def test_ticks_with_or_without_a_header(read, layout, form, has_header):
    table = TICKS[layout.split()].rename(columns={} if "price" in layout else {"size": "bid size"})
    bars = read(text := lines(table, header=has_header, date_format=form))
    assert_bars_of(bars, *((TICKS["price"], TICKS["size"]) if "price" in layout else [MIDDLE]))
    assert_same(read(text, columns=bars.columns), bars)


@pytest.mark.parametrize(("form", "digits"), [("%Y%m%d %H%M%S%f", 3), ("%Y%m%d %H%M%S %f0", 0)])
def test_fractions_of_a_second_that_have_no_point(read, form, digits):
    stamps = [stamp[: len(stamp) - digits] for stamp in TICKS.index.strftime(form)]
    assert_bars_of(read(lines(TICKS[["bid", "ask"]].set_axis(stamps), header=False)), MIDDLE)


def test_a_trades_id_is_not_taken_for_its_time(read):
    table = TICKS[["price", "size"]].assign(
        worth=TICKS["price"] * TICKS["size"], time=TICKS.index.as_unit("ms").asi8, maker=True
    )
    text = lines(table.set_axis(3_000_000_000 + np.arange(len(table))), header=False)
    assert_bars_of(read(text), TICKS["price"], TICKS["size"])


def test_a_time_of_an_unknown_name_is_found_after_the_id(read):
    table = TICKS[["price", "size"]].reset_index(names="created_time").rename_axis("trade_id")
    assert_bars_of(read(lines(table)), TICKS["price"], TICKS["size"])


def test_without_a_header_a_size_after_each_side_is_no_trades(read):
    bars = read(lines(TICKS[["bid", "size", "ask", "size"]], header=False))
    assert_bars_of(bars, MIDDLE)


@pytest.mark.parametrize("cell", ["", "NaN", "#DIV/0!"])
def test_without_a_header_a_faulty_first_tick_is_counted_out(read, cell):
    first, *rest = lines(TICKS[["price", "size"]], header=False)
    with pytest.warns(LiquidJaxWarning, match="left out of .*: 1 for"):
        bars = read([f"{first.partition(',')[0]},{cell},5", *rest])
    assert_bars_of(bars, TICKS["price"][1:], TICKS["size"][1:])


@pytest.mark.parametrize("mark", [",", ".", " "])
def test_an_epoch_whose_digits_are_grouped(read, mark):
    stamps = [f"{stamp:,}".replace(",", mark) for stamp in TICKS.index.as_unit("ms").asi8]
    table = TICKS[["price", "size"]].set_axis(stamps)
    assert_bars_of(read(lines(table, sep=";", header=False)), TICKS["price"], TICKS["size"])


def test_ticks_without_times_of_day_are_refused_with_advice_that_works(read):
    table = TICKS[["price", "size"]].set_axis([TICKS.index.date, TICKS.index.time])
    with pytest.raises(LiquidJaxError, match=r"--columns clock=2.*--interval 1d"):
        read(text := lines(table.rename_axis(["date", "uhr"])))
    assert_bars_of(read(text, columns="clock=2"), TICKS["price"], TICKS["size"])
    assert_bars_of(read(text, interval="1d"), TICKS["price"], TICKS["size"], "1D")


def test_a_size_before_the_price_is_refused_with_advice_that_works(read):
    with pytest.raises(LiquidJaxError, match="for trades, time,volume,price"):
        read(text := lines(TICKS[["size", "price"]], header=False))
    assert_bars_of(read(text, columns="time,volume,price"), TICKS["price"], TICKS["size"])


def test_a_side_that_has_not_changed_may_be_blank(read):
    sides = TICKS[["bid", "ask"]]
    table = sides.mask(sides == sides.shift()).assign(last=None, volume=None)
    assert_bars_of(read(lines(table.rename(columns="<{}>".format), sep="\t")), MIDDLE)


@pytest.mark.parametrize("unit", ["ms", "s", "min"])
def test_ticks_in_the_columns_of_bars(unit):
    ticks = TICKS.set_axis(TICKS.index.floor(unit))
    table = pd.DataFrame(dict.fromkeys(PRICES, ticks["price"]) | {"volume": ticks["size"]})
    for each in (table, table[::-1], table.assign(open=0, high=ticks["ask"], low=ticks["bid"])):
        assert_bars_of(market.read_bars(each), ticks["price"], ticks["size"])


def test_flat_bars_stay_bars_and_closes_alone_are_no_ticks():
    flat = FRAME.assign(**dict.fromkeys(PRICES, FRAME["close"]))
    assert market.read_bars(flat).interval == BARS.interval
    seconds = flat.set_axis(pd.date_range("2024-01-02", periods=400, freq="5s"))
    assert len(market.read_bars(seconds.drop(seconds.index[7]))) == 399
    for closes in (FRAME, FRAME.shift(59, "s")):
        with pytest.raises(LiquidJaxError, match="no column for open, high, low"):
            market.read_bars(closes[["close", "volume"]])


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("order", [("Bid", "Ask"), ("Ask", "Bid")])
def test_bars_of_bid_and_ask_give_their_middle_and_no_volume(read, order, has_header):
    sides = {"Bid": FRAME - 0.25, "Ask": FRAME + 0.25}
    table = pd.concat([sides[s].rename(columns=str.title).add_prefix(s) for s in order], axis=1)
    bars = read(lines(table, header=has_header))
    np.testing.assert_allclose([getattr(bars, name) for name in PRICES], FRAME[list(PRICES)].T)
    assert not bars.volume.any()


@pytest.mark.parametrize("name", ["{side}{price}", "{side}_{price[0]}"])
def test_other_spellings_of_bid_and_ask_bars(name):
    table = {
        name.format(side=side, price=price): FRAME[price] + shift
        for side, shift in (("bid", -0.25), ("ask", 0.25))
        for price in PRICES
    }
    bars = market.read_bars(pd.DataFrame(table))
    np.testing.assert_allclose([getattr(bars, name) for name in PRICES], FRAME[list(PRICES)].T)


def record(schema, time, tick):
    price, bid, ask = (round(1e9 * tick[name]) for name in ("price", "bid", "ask"))
    common = {"publisher_id": 1, "instrument_id": 7, "ts_event": time - 9, "ts_recv": time}
    common |= {"price": price, "size": int(tick["size"]), "side": dbn.Side.BID}
    rtype = dbn.RType.from_schema(dbn.Schema(schema))
    action = dbn.Action.TRADE if schema.startswith("t") else dbn.Action.ADD
    level = {"bid_px": bid, "ask_px": ask, "bid_sz": 70, "ask_sz": 80}
    if schema in ("cmbp-1", "tcbbo"):
        return dbn.CMBP1Msg(
            rtype, **common, action=action, levels=dbn.ConsolidatedBidAskPair(**level)
        )
    if schema.startswith("cbbo"):
        return dbn.CBBOMsg(rtype, **common, levels=dbn.ConsolidatedBidAskPair(**level))
    if schema.startswith("bbo"):
        return dbn.BBOMsg(rtype, **common, levels=dbn.BidAskPair(**level))
    if schema == "mbp-10":
        levels = [dbn.BidAskPair(**level)] + [dbn.BidAskPair(bid_px=1, ask_px=2)] * 9
        return dbn.MBP10Msg(**common, action=action, depth=0, levels=levels)
    return dbn.MBP1Msg(**common, action=action, depth=0, levels=dbn.BidAskPair(**level))


def encoded(schema, ticks=TICKS):
    records = (bytes(record(schema, time.value, tick)) for time, tick in ticks.iterrows())
    return header([("ZZ", 7, "2024-05-14", "2024-05-15")], schema) + b"".join(records)


@pytest.mark.parametrize(
    "schema", ["tbbo", "tcbbo", "mbp-1", "mbp-10", "cmbp-1", "bbo-1s", "bbo-1m", "cbbo-1s"]
)
def test_databentos_quotes_and_their_exports(read, tmp_path, schema):
    databento = pytest.importorskip("databento")
    bars = read(content := encoded(schema))
    assert_bars_of(bars, *((TICKS["price"], TICKS["size"]) if schema[0] == "t" else [MIDDLE]))
    store = databento.DBNStore.from_bytes(content)
    for pretty in (True, False):
        store.to_csv(path := tmp_path / f"{pretty}.csv", pretty_px=pretty, pretty_ts=pretty)
        assert_same(market.read_bars(path), bars)


def test_a_quote_with_an_empty_side_is_left_out(read):
    with pytest.warns(LiquidJaxWarning, match="1 for a missing or undefined price"):
        bars = read(encoded("mbp-1", TICKS.assign(bid=np.r_[0, TICKS["bid"][1:]])))
    assert_bars_of(bars, MIDDLE[1:])


def test_trades_and_quotes_are_not_mixed(tmp_path):
    for schema in ("tbbo", "mbp-1"):
        (tmp_path / f"{schema}.dbn").write_bytes(encoded(schema, TICKS[:9]))
    with pytest.raises(LiquidJaxError, match="mix quotes and trades"):
        market.read_bars(tmp_path)


@pytest.mark.parametrize("names", [("Total Volume", "Last Size"), ("volume", "last_quantity")])
def test_a_trades_size_outranks_the_days_total(names):
    sizes = dict(zip(names, (TICKS["size"].cumsum(), TICKS["size"]), strict=True))
    bars = market.read_bars(TICKS[["price"]].assign(**sizes))
    assert_bars_of(bars, TICKS["price"], TICKS["size"])


def test_a_running_total_alone_gives_each_trades_size():
    ticks = TICKS.set_axis(TICKS.index + pd.to_timedelta(np.arange(300) // 150, "D"))
    totals = ticks["size"].groupby(ticks.index.date).cumsum()
    with pytest.warns(LiquidJaxWarning, match="running total"):
        bars = market.read_bars(ticks[["price"]].assign(volume=totals))
    assert_bars_of(bars, ticks["price"], ticks["size"] * (np.arange(300) > 0))


def test_a_sale_may_have_a_negative_size():
    signed = TICKS["size"] * np.where(TICKS["price"] == TICKS["bid"], -1, 1)
    bars = market.read_bars(TICKS[["price"]].assign(amount=signed))
    assert_bars_of(bars, TICKS["price"], TICKS["size"])


def test_ticks_with_their_quote_for_a_high_and_a_low():
    ticks = TICKS.set_axis(TICKS.index.floor("s"))
    columns = ticks[["price", "ask", "bid", "price", "size"]]
    bars = market.read_bars(columns.set_axis([*PRICES, "volume"], axis=1))
    assert_bars_of(bars, ticks["price"], ticks["size"])


def test_a_price_that_is_polled_each_hour_is_no_tick():
    late = pd.to_timedelta(np.random.default_rng(0).integers(0, 4, 400), "s")
    table = FRAME.assign(**dict.fromkeys(PRICES, FRAME["close"])).set_axis(FRAME.index + late)
    assert market.read_bars(table).interval == BARS.interval
