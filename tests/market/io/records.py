"""DBN as Databento's own encoder writes it."""

import datetime
import types

import databento_dbn as dbn
import pandas as pd


def nanoseconds(time):
    return pd.Timestamp(time).value


def header(spans=(), schema="ohlcv-1d", stype_in="raw_symbol", **options):
    mappings = {}
    for symbol, id_, *ends in spans:
        start, end = map(datetime.date.fromisoformat, ends)
        span = types.SimpleNamespace(start_date=start, end_date=end, symbol=str(id_))
        mappings.setdefault(symbol, []).append(span)
    return dbn.Metadata(
        "TEST",
        0,
        stype_in and dbn.SType(stype_in),
        dbn.SType("instrument_id"),
        schema and dbn.Schema(schema),
        mappings=[types.SimpleNamespace(raw_symbol=s, intervals=i) for s, i in mappings.items()],
        **options,
    ).encode()


def bar(time, id_, price, volume=1, publisher=1, rtype=35):
    prices = [int(1e9 * p) for p in (price, price + 1, price - 1, price)]
    return bytes(dbn.OHLCVMsg(rtype, publisher, id_, nanoseconds(time), *prices, volume))


def fixed(price):
    return round(1e9 * price)


def mapping(symbol, id_, sent=0, name=None):
    kinds, never = map(dbn.SType, ("continuous", "raw_symbol")), dbn.UNDEF_TIMESTAMP
    names = next(kinds), symbol, next(kinds), name or f"C{id_}"
    return dbn.SymbolMappingMsg(0, int(id_), int(sent), *names, never, never)


def trade(time, id_, price, size=1, publisher=1):
    codes = dbn.Action.TRADE, dbn.Side.NONE, 0
    return dbn.TradeMsg(publisher, int(id_), int(time), fixed(price), int(size), *codes, int(time))


def ohlcv(time, id_, prices, volume, publisher=1, rtype=33):
    return dbn.OHLCVMsg(rtype, publisher, int(id_), int(time), *map(fixed, prices), int(volume))


def as_live(bars, schema="ohlcv-1m"):
    """One-minute bars as a feed would send them. A third have nothing in their last second."""
    records, times = [], bars.time.astype(int)
    for row, (time, id_, volume) in enumerate(zip(times, bars.contract, bars.volume, strict=True)):
        if not row or id_ != bars.contract[row - 1]:
            records.append(mapping(bars.symbol, id_, time))
        prices = [getattr(bars, name)[row] for name in ("open", "high", "low", "close")]
        seconds = (0, 7, 30, 59 if row % 3 else 41)
        for second, price, size in zip(seconds, prices, (0, 0, volume, 0), strict=True):
            if schema == "trades":
                records.append(trade(time + second * 10**9, id_, price, size))
            elif schema == "ohlcv-1s":
                records.append(ohlcv(time + second * 10**9, id_, [price] * 4, size, rtype=32))
        if schema == "ohlcv-1m":
            records.append(ohlcv(time, id_, prices, volume))
    return records
