"""From a sheet's cells to rows."""

import collections
import re
import zlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import PRICES
from liquidjax.market.readers import columns, dbn
from liquidjax.market.readers.clocks import with_clock
from liquidjax.market.readers.naming import Span, name_rows
from liquidjax.market.readers.numbers import parse_numbers
from liquidjax.market.readers.options import Options
from liquidjax.market.readers.rows import TRADES, Rows, concatenate
from liquidjax.market.readers.sheet import Sheet
from liquidjax.market.readers.stamps import parse_times
from liquidjax.market.readers.strings import distinct, is_text, matches
from liquidjax.market.readers.zones import with_stated_zone


def read_table(sheet: Sheet, options: Options, symbology: Sequence[Span]) -> Rows:
    if sheet.tickers:
        tickers = dict.fromkeys(filter(None, sheet.tickers))
        return concatenate([read_table(_for_ticker(sheet, t), options, ()) for t in tickers])
    chosen = columns.parse_choices(options.columns)
    is_guess = sheet.names is None and not set(PRICES) <= set(chosen)
    names = _guess_names(sheet) if is_guess else sheet.names or [""] * len(sheet.columns)
    found = columns.candidates(names, chosen)
    if "time" not in found and not any(0 in places for places in found.values()):
        found["time"] = [0]  # An index is often saved without its name.
    columns.check(sheet.source, names, found)
    are_trades = columns.are_trades(names, found)
    sheet, skipped = _without_other_lines(sheet, found)
    cells = {role: sheet.columns[places[0]] for role, places in found.items()}

    frame = _read_figures(sheet, found, options)
    zones = cells["zone"].unique().to_pylist() if "zone" in cells else []
    label = names[found["time"][0]] + "".join(f" ({zone})" for zone in zones)
    options = with_stated_zone(sheet.source, label, options)
    if "clock" in cells:
        cells["time"] = with_clock(sheet.source, cells["time"], cells["clock"], options)
    frame["time"] = parse_times(sheet.source, cells["time"], options)
    if is_guess:
        _check_guess(sheet.source, frame)
    labels = {role: "".join(columns.words(names[places[0]])) for role, places in found.items()}
    has_ids = labels.get("contract") == "instrumentid"
    if has_ids or labels["time"] in ("tsevent", "tsrecv"):
        frame = _from_fixed_point(frame)
    frame = _identify(frame, cells, has_ids, symbology)
    if frame["time"].is_monotonic_decreasing and frame["time"].nunique() > 1:
        frame = frame[::-1]  # Sorting would leave trades that share a time in reverse.
    if not frame["volume"].any() and len(frame) and len(names) > len(found) - ("volume" in found):
        warn(
            f"No volume was found in {sheet.source}, so it is zero. --columns can name its column."
        )
    interval = _stated_interval(sheet.source, cells.get("rtype"))
    interval = TRADES if are_trades else interval
    dropped = collections.Counter({"a line that is not a bar": skipped})
    return Rows(frame, interval, +dropped, states_rolls="contract" in found and not has_ids)


def _for_ticker(sheet: Sheet, ticker: str) -> Sheet:
    assert sheet.names is not None
    assert sheet.tickers is not None
    own = [i for i, theirs in enumerate(sheet.tickers) if theirs in ("", ticker)]
    symbol = pa.repeat(ticker, len(sheet.columns[0]))
    names, cells = [sheet.names[i] for i in own], [sheet.columns[i] for i in own]
    return Sheet(sheet.source, [*names, "symbol"], [*cells, symbol])


def _guess_names(sheet: Sheet) -> list[str]:
    """Without a header: perhaps a symbol, a time in one column or two, then the usual five."""
    first = pd.Series(
        [str(column[0]).strip() for column in sheet.columns if len(column)], dtype=str
    )
    names = ["symbol"] * int(first[:1].str.match(r"[A-Za-z^][^\s,]*$").sum())
    start = " ".join(first[len(names) : len(names) + 2])
    has_room = len(first) >= len(names) + 7
    is_split = bool(
        re.search(r" \d\d?:\d\d[^ ]*( [AP]M)?$", start)
        or (has_room and re.fullmatch(r"\d{8} \d{1,6}", start))
    )
    names += ["date", *["time"] * int(is_split), *PRICES, "volume"]
    return (names + [""] * len(sheet.columns))[: len(sheet.columns)]


def _check_guess(source: str, frame: pd.DataFrame) -> None:
    bars = frame.sort_values("time")
    opens, highs, lows, closes = (bars[name] for name in PRICES)
    is_within = (lows <= np.minimum(opens, closes)) & (np.maximum(opens, closes) <= highs)
    is_swapped = (opens - closes.shift()).abs().median() > 2 * (
        closes - opens.shift()
    ).abs().median()
    if is_within.mean() < 0.9 or is_swapped:
        raise DataError(
            f"{source} has no header, and its columns are not time, open, high, low, close."
            " List them in order with --columns, as in --columns time,low,high,open,close,volume."
        )


def _without_other_lines(sheet: Sheet, found: dict[str, list[int]]) -> tuple[Sheet, int]:
    """Leaves out blank rows, and counts out footers, repeated headers and the like."""
    prices = [sheet.columns[found[name][0]] for name in PRICES if name in found]
    if not all(map(is_text, prices)):
        return sheet, 0

    time = pc.cast(sheet.columns[found["time"][0]], pa.large_string())
    doubtful = np.flatnonzero(~matches(prices[-1], r"^\W*\d"))
    priced = np.any([matches(p.take(doubtful), r"^\W*\d") for p in prices], axis=0)
    other = doubtful[~priced & ~matches(time.take(doubtful), r"^\W*\d[\d\W]{4}|^\w+ \d+,? \d+")]
    if not len(other):
        return sheet, 0
    is_kept = np.ones(len(time), bool)
    is_kept[other] = False
    written = np.any([matches(c.take(other), r"\w") for c in (time, *prices)], axis=0)
    return sheet._replace(columns=[c.filter(is_kept) for c in sheet.columns]), int(written.sum())


def _read_figures(sheet: Sheet, found: dict[str, list[int]], options: Options) -> pd.DataFrame:
    cells = {role: sheet.columns[found[role][0]] for role in (*PRICES, "adjusted") if role in found}
    volumes = {"volume" + " " * n: sheet.columns[i] for n, i in enumerate(found.get("volume", ()))}
    figures = parse_numbers(sheet.source, cells | volumes, options.decimal)
    # MetaTrader has a column of real volume that is all zeros, beside one that counts ticks.
    amounts = [np.where(np.isnan(v), 0, v) for v in map(figures.pop, volumes)]
    volume = next((amount for amount in amounts if amount.any()), 0.0)
    return pd.DataFrame(dict.fromkeys(PRICES, figures["close"]) | figures | {"volume": volume})


def _from_fixed_point(frame: pd.DataFrame) -> pd.DataFrame:
    """Databento exports prices as decimals, or as whole numbers of 1e-9."""
    prices = frame[list(PRICES)]
    if (prices % 1 > 0).any(axis=None) or not frame["close"].abs().median() >= 1e6:
        return frame
    return frame.assign(**prices.where(prices < 9.2e18) / dbn.PRICE_SCALE)


def _identify(
    frame: pd.DataFrame, cells: dict[str, pa.Array], has_ids: bool, symbology: Sequence[Span]
) -> pd.DataFrame:
    """Adds `symbol`, `contract` and `publisher`."""

    def labels(role: str) -> pd.Categorical:
        if role not in cells:
            return pd.Categorical.from_codes(np.zeros(len(frame), np.int8), [""])
        texts, which = distinct(cells[role])
        names, name_of = distinct(pc.utf8_trim(pc.utf8_trim_whitespace(texts), '"'))
        return pd.Categorical.from_codes(name_of[which], names.to_pylist())

    def numbered(values: pd.Categorical) -> np.ndarray:
        """A number for each label that is the same in every file."""
        numbers = [
            int(v) % 2**32 if v.isdecimal() else zlib.crc32(v.encode()) for v in values.categories
        ]
        return np.array(numbers, np.int64)[values.codes]

    symbol = labels("symbol")
    contract = numbered(labels("contract") if "contract" in cells else symbol)
    frame = frame.assign(contract=contract, publisher=numbered(labels("publisher")))
    if has_ids and not any(symbol.categories):
        return name_rows(frame, symbology)
    return frame.assign(symbol=symbol)


def _stated_interval(source: str, types: pa.Array | None) -> np.timedelta64 | None:
    kinds = [] if types is None else [str(kind).strip() for kind in types.unique().to_pylist()]
    stated = {dbn.INTERVALS.get(int(kind)) for kind in kinds if kind.isdecimal()}
    if len(stated) > 1 or None in stated:
        raise DataError(
            f"{source} is not one kind of bars or trades: its rtype is {', '.join(kinds)}."
        )
    return next(iter(stated), None)
