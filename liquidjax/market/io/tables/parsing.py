"""From a sheet's cells to rows."""

import collections
import itertools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import PRICES
from liquidjax.market.io import dbn
from liquidjax.market.io.naming import Span, name_rows, number_for
from liquidjax.market.io.options import Options
from liquidjax.market.io.rows import TRADES, Rows, concatenate
from liquidjax.market.io.tables import columns, headerless
from liquidjax.market.io.tables.clocks import with_clock
from liquidjax.market.io.tables.columns import Found
from liquidjax.market.io.tables.numbers import parse_numbers
from liquidjax.market.io.tables.sheet import Sheet
from liquidjax.market.io.tables.stamps import parse_times
from liquidjax.market.io.tables.strings import distinct, is_text, matches
from liquidjax.market.io.tables.zones import Times, in_stated_zone

# A figure, with no word in it longer than a currency's code.
_PRICE = r"^\W*\d[^A-Za-z]*([A-Za-z]{1,3}[^A-Za-z]+)*[A-Za-z]{0,3}$"
_EVENT = r"\d.*[A-Za-z]{4}|[A-Za-z]{4}.*\d"  # Such as "0.24 Dividend" or "4:1 Stock Split".


def read_table(sheet: Sheet, options: Options, symbology: Sequence[Span]) -> Rows:
    if sheet.tickers:
        tickers = dict.fromkeys(filter(None, sheet.tickers))
        return concatenate([read_table(_for_ticker(sheet, t), options, ()) for t in tickers])
    chosen = columns.parse_choices(options.columns)
    is_guess = sheet.names is None and not set(PRICES) <= set(chosen)
    names = headerless.guess_names(sheet) if is_guess else sheet.names or [""] * len(sheet.columns)
    found = columns.candidates(names, chosen)
    if "time" not in found and not any(0 in places for places in found.values()):
        found["time"] = [0]  # An index is often saved without its name.
    columns.check(sheet.source, names, found)
    are_trades = columns.are_trades(names, found)
    sheet, skipped = _without_other_lines(sheet, found)
    cells = {role: sheet.columns[places[0]] for role, places in found.items()}
    labels = {role: "".join(columns.words(names[places[0]])) for role, places in found.items()}

    label = " ".join(names[found[role][0]] for role in ("time", "clock") if role in found)
    times = _read_times(sheet.source, cells, label, options)
    frame, found = _read_figures(sheet, found, options)
    frame["time"] = times
    if is_guess:
        headerless.check_prices(sheet.source, frame)
    if is_guess and "volume" in found and "volume" not in chosen:
        places = headerless.find_volume(sheet, frame, found["volume"][0])
        if places != found["volume"]:
            frame, found = _read_figures(sheet, found | {"volume": places}, options)
            frame["time"] = times
    has_ids = labels.get("contract") == "instrumentid"
    if has_ids or labels["time"] in ("tsevent", "tsrecv"):
        frame = _from_fixed_point(frame)
    frame = _identify(frame, cells, has_ids, symbology)
    if frame["time"].is_monotonic_decreasing and not frame["time"].is_monotonic_increasing:
        frame = frame[::-1]  # Sorting would leave trades that share a time in reverse.
    if not frame["volume"].any() and len(frame) and len(names) > len(found) - ("volume" in found):
        warn(
            f"No volume was found in {sheet.source}, so it is zero. --columns can name its column."
        )
    types = cells["rtype"].filter(~np.isnat(times)) if "rtype" in cells else None  # Not a total's.
    interval = _stated_interval(sheet.source, types)
    return Rows(
        frame,
        TRADES if are_trades else interval,
        +collections.Counter({"a line that is not a bar": sheet.skipped + skipped}),
        states_rolls="contract" in found and not has_ids,
        has_ids=has_ids,
        columns=(columns.describe(sheet.names, found),),
    )


def _for_ticker(sheet: Sheet, ticker: str) -> Sheet:
    assert sheet.names is not None
    assert sheet.tickers is not None
    own = [i for i, theirs in enumerate(sheet.tickers) if theirs in ("", ticker)]
    symbol = pa.repeat(ticker, len(sheet.columns[0]))
    names, cells = [sheet.names[i] for i in own], [sheet.columns[i] for i in own]
    return Sheet(sheet.source, [*names, "symbol (header row)"], [*cells, symbol])


def _without_other_lines(sheet: Sheet, found: Found) -> tuple[Sheet, int]:
    """Leaves out blank rows, and counts out footers, repeated headers, dividends and the like."""
    prices = [sheet.columns[found[name][0]] for name in PRICES if name in found]
    if not all(map(is_text, prices)):
        return sheet, 0

    time = pc.cast(sheet.columns[found["time"][0]], pa.large_string())
    doubtful = np.flatnonzero(~matches(prices[-1], _PRICE))
    cells = [price.take(doubtful) for price in prices]
    is_priced = np.any([matches(cell, _PRICE) for cell in cells], axis=0)
    is_dated = matches(time.take(doubtful), r"^\W*\d[\d\W]{4}|^\w+ \d+,? \d+")
    is_event = np.any([matches(cell, _EVENT) for cell in cells], axis=0)
    other = doubtful[~is_priced & (~is_dated | (is_event & (len(doubtful) < len(time))))]
    if not len(other):
        return sheet, 0
    _check_later_headers(sheet.source, [price.take(other).to_pylist() for price in prices])
    is_kept = np.ones(len(time), bool)
    is_kept[other] = False
    written = np.any([matches(c.take(other), r"\w") for c in (time, *prices)], axis=0)
    return sheet._replace(columns=[c.filter(is_kept) for c in sheet.columns]), int(written.sum())


def _check_later_headers(source: str, prices: list[list[str | None]]) -> None:
    """Files that were joined end to end must have their prices in the same places."""
    for row in itertools.islice(dict.fromkeys(zip(*prices, strict=True)), 100):
        found = columns.candidates([cell or "" for cell in row], {})
        if sum(found.get(name, [i]) != [i] for i, name in enumerate(PRICES)) >= 2:
            raise DataError(
                f"{source} repeats its header with the columns in another order. Save each part as"
                " a file of its own, and give their folder."
            )


def _read_times(source: str, cells: dict[str, pa.Array], label: str, options: Options) -> Times:
    def parse(options: Options) -> Times:
        if "clock" not in cells:
            return parse_times(source, cells["time"], options)
        whole = with_clock(source, cells["time"], cells["clock"], options)
        return parse_times(source, whole, options)

    zones = cells["zone"].unique().to_pylist() if "zone" in cells else []
    return in_stated_zone(source, label + "".join(f" ({zone})" for zone in zones), options, parse)


def _read_figures(sheet: Sheet, found: Found, options: Options) -> tuple[pd.DataFrame, Found]:
    """Prices and volume; and `found`, with the one volume column that was taken."""
    cells = {role: sheet.columns[found[role][0]] for role in (*PRICES, "adjusted") if role in found}
    volumes = {"volume" + " " * n: place for n, place in enumerate(found.get("volume", ()))}
    cells |= {name: sheet.columns[place] for name, place in volumes.items()}
    figures = parse_numbers(sheet.source, cells, options.decimal)
    amounts = {place: figures.pop(name) for name, place in volumes.items()}
    amounts = {place: np.where(np.isnan(v), 0, v) for place, v in amounts.items()}
    frame = pd.DataFrame(dict.fromkeys(PRICES, figures["close"]) | figures | {"volume": 0.0})
    found = {role: places for role, places in found.items() if role != "volume"}
    if not amounts:
        return frame, found
    # MetaTrader has a column of real volume that is all zeros, beside one that counts ticks.
    place = max(amounts, key=lambda place: bool(amounts[place].any()))
    return frame.assign(volume=amounts[place]), found | {"volume": [place]}


def _from_fixed_point(frame: pd.DataFrame) -> pd.DataFrame:
    """Databento exports prices as decimals, or as whole numbers of 1e-9."""
    prices = frame[list(PRICES)]
    if not (prices % 1 > 0).any(axis=None) and frame["close"].abs().median() >= 1e6:
        prices = prices / dbn.PRICE_SCALE
    return frame.assign(**prices.where(prices < 9.2e9))  # The largest number means undefined.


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
        numbers = [number_for(_plain(label)) for label in values.categories]
        return np.array(numbers, np.int64)[values.codes]

    symbol = labels("symbol")
    contract = numbered(labels("contract") if "contract" in cells else symbol)
    frame = frame.assign(contract=contract, publisher=numbered(labels("publisher")))
    if has_ids and not any(symbol.categories):
        return name_rows(frame, symbology)
    return frame.assign(symbol=symbol)


def _plain(code: str) -> str:
    """A whole number gains a point once its column has been through floats."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", code)


def _stated_interval(source: str, types: pa.Array | None) -> np.timedelta64 | None:
    kinds = (
        [] if types is None else [_plain(str(kind).strip()) for kind in types.unique().to_pylist()]
    )
    stated = {dbn.INTERVALS.get(int(kind)) for kind in kinds if kind.isdecimal()}
    if len(stated) > 1 or None in stated:
        raise DataError(
            f"{source} is not one kind of bars or trades: its rtype is {', '.join(kinds)}."
        )
    return next(iter(stated), None)
