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
