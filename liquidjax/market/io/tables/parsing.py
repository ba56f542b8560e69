"""From a sheet's cells to rows."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import PRICES
from liquidjax.market.io import dbn
from liquidjax.market.io.csv_writer import FORMULA
from liquidjax.market.io.files import stem
from liquidjax.market.io.naming import Span, name_rows, number_for
from liquidjax.market.io.options import Options
from liquidjax.market.io.rows import NOT_THE_SHARE, TRADES, Rows, concatenate, middle
from liquidjax.market.io.tables import columns, headerless, own_columns
from liquidjax.market.io.tables.clocks import with_clock
from liquidjax.market.io.tables.columns import Found
from liquidjax.market.io.tables.numbers import parse_numbers
from liquidjax.market.io.tables.sheet import Sheet, with_tuples_split
from liquidjax.market.io.tables.stamps import parse_times
from liquidjax.market.io.tables.strings import distinct, is_text, matches
from liquidjax.market.io.tables.zones import Times, in_stated_zone
from liquidjax.market.returns import Series
from liquidjax.market.times import DAY, MONDAY, SECOND

# A figure, with no word in it longer than a currency's code.
_PRICE = r"^\W*\d[^A-Za-z]*([A-Za-z]{1,3}[^A-Za-z]+)*[A-Za-z]{0,3}$"
_EVENT = r"\d.*[A-Za-z]{4}|[A-Za-z]{4}.*\d"  # Such as "0.24 Dividend" or "4:1 Stock Split".
_RATIO = r"(?i)^\s*(?P<new>\d*\.?\d+)(?:[- ]*(?:[:/]|for)[- ]*(?P<old>\d*\.?\d+))?\s*$"
# India's NSE lists a share as EQ, or at times as one of the others, beside its blocks and bonds.
_SERIES_RANKS = {"EQ": 0, "BE": 1, "BZ": 1, "SM": 1, "ST": 1}


def read_table(sheet: Sheet, options: Options, symbology: Sequence[Span]) -> Rows:
    if (sheet := with_tuples_split(sheet)).tickers:
        tickers = dict.fromkeys(filter(None, sheet.tickers))
        return concatenate([read_table(_for_ticker(sheet, t), options, ()) for t in tickers])
    chosen = columns.parse_choices(options.columns)
    is_guess = sheet.names is None and not (set(PRICES) <= set(chosen) or "price" in chosen)
    names = sheet.names or [""] * len(sheet.columns)
    names = headerless.guess_names(sheet, options.decimal) if is_guess else names
    if columns.FILE_NAME in chosen.values() and columns.FILE_NAME not in map(str.lower, names):
        names, name = [*names, columns.FILE_NAME], stem(sheet.source)
        sheet = sheet._replace(columns=[*sheet.columns, pa.repeat(name, len(sheet.columns[0]))])
    names = own_columns.hidden(names, options.extra, chosen)
    found = _find_columns(sheet, names, chosen, is_guess)
    sheet, skipped = _without_other_lines(sheet, found)

    times = read_times(sheet, names, found, options)
    # Rows from the end on have no say even in which column is the volume.
    if options.end is not None and 0 < (is_late := times >= options.end).sum() < len(times):
        sheet, times = sheet.keep(~is_late), times[~is_late]
    if "adjusted" not in chosen:
        found = own_columns.without_false_adjusted(sheet, found, times, options)
    are_ticks = not columns.has_range(found)
    if are_ticks and "price" not in chosen:
        _check_tick_times(sheet, names, found, times, is_guess)
    if are_ticks and (options.interval is None or options.interval % DAY):
        _check_times_of_day(sheet.source, times)
    cells = _cells(sheet, found)
    frame, found = _read_figures(sheet, found, options)
    frame["time"] = times
    if "split" in cells:
        frame["split"] = _split_ratios(cells["split"])
    if "real_jump" in cells:
        frame["real_jump"] = matches(cells["real_jump"].cast(pa.large_string()), "(?i)^(1|true)")
    if is_guess and not are_ticks:
        headerless.check_prices(sheet.source, frame)
        if "volume" in found and "volume" not in chosen:
            frame, found = _without_average_prices(sheet, frame, found, options)
    labels = {role: "".join(columns.words(names[places[0]])) for role, places in found.items()}
    has_ids = labels.get("contract") == "instrumentid"
    if has_ids or labels["time"] in ("tsevent", "tsrecv"):
        frame = _from_fixed_point(frame)
    if sheet.files is not None:
        frame["file"] = sheet.files
    if len((own := own_columns.read(sheet, found, are_ticks, options)).columns):
        frame = pd.concat([frame, own], axis=1)
    frame = _identify(frame, cells, has_ids, symbology)
    if frame["time"].is_monotonic_decreasing and not frame["time"].is_monotonic_increasing:
        frame = frame[::-1]  # Sorting would leave trades that share a time in reverse.
    has_others = len(names) > len(found) - ("volume" in found) and "interval" not in found
    if has_others and len(frame) and not frame["volume"].any() and "close+" not in found:
        warn(
            f"No volume was found in {sheet.source}, so it is zero. --columns can name its column."
        )
    interval = _stated_interval(sheet.source, cells, times)
    return Rows(
        frame,
        TRADES if are_ticks else interval,
        +collections.Counter({"a line that is not a bar": sheet.skipped + skipped}),
        states_rolls="contract" in found and not has_ids,
        has_ids=has_ids,
        are_quotes=are_ticks and "close+" in found,
        columns=(columns.describe(sheet.names and names, found),),
    )


def _find_columns(
    sheet: Sheet, names: list[str], chosen: Mapping[str, str | int], is_guess: bool
) -> Found:
    found = columns.candidates(names, chosen)
    if "rtype" in found:
        _check_record_types(sheet.source, sheet.columns[found["rtype"][0]])
    if "time" not in found:
        found["time"] = columns.likely_time(names, found)
    if is_guess and columns.has_range(found) and not set(PRICES) <= set(found):
        raise headerless.unknown_order(sheet.source)
    columns.check(sheet.source, names, found, may_be_ticks=True)
    quotes = None if columns.has_range(found) else columns.as_quotes(names, found)
    if quotes and "close+" not in found and not {"price", "close"} & set(chosen):
        return found if _holds_trades(_cells(sheet, found)) else quotes
    return found


def _check_record_types(source: str, column: pa.Array) -> None:
    """Definitions, statistics and the like have prices too, but state another type of record."""
    labels = map(_plain, distinct(column)[0].to_pylist())
    kinds = {int(label) for label in labels if label.isdecimal()}
    if kinds and kinds.isdisjoint([*dbn.INTERVALS, dbn.OLD_BAR]):
        raise dbn.OtherSchemaError(
            f"{source} holds no bars, trades or quotes: its rtype is {min(kinds)}."
        )


def _holds_trades(cells: Mapping[str, pa.Array]) -> bool:
    """Of a table with quotes too. Databento's price is an order's, unless its action is T."""
    if "rtype" in cells:
        return "action" in cells and set(distinct(cells["action"])[0].to_pylist()) <= {"T", ""}
    return bool(matches(distinct(cells["close"])[0], "[1-9]").any())


def _check_tick_times(
    sheet: Sheet, names: list[str], found: Found, times: Times, is_guess: bool
) -> None:
    """One price a row, always at the same second of the minute, is a series of closes."""
    known = times[~np.isnat(times)]
    seconds = (known - MONDAY) % (60 * SECOND)
    if (seconds == seconds[:1]).all():
        if is_guess:
            raise headerless.unknown_order(sheet.source)
        columns.check(sheet.source, names, found, columns.are_plainly_ticks(names, found))


def _check_times_of_day(source: str, times: Times) -> None:
    known = times[~np.isnat(times)]
    if (known[1:] == known[:-1]).sum() >= 10 and not ((known - MONDAY) % DAY).any():
        raise DataError(
            f"The ticks in {source} have dates, and no times of day. Name their column, as in"
            " --columns clock=2, or make daily bars with --interval 1d."
        )


def _cells(sheet: Sheet, found: Found) -> dict[str, pa.Array]:
    return {role: sheet.columns[places[0]] for role, places in found.items()}


def _without_average_prices(
    sheet: Sheet, frame: pd.DataFrame, found: Found, options: Options
) -> tuple[pd.DataFrame, Found]:
    """Without a header, the volume comes one column later in rows that have an average price."""
    place = found["volume"][0]
    if not (is_price := headerless.find_average_prices(sheet, frame, place)).any():
        return frame, found
    following = [place + 1] if place + 1 < len(sheet.columns) else []
    other, others = _read_figures(sheet, found | {"volume": following}, options)
    frame = frame.assign(volume=np.where(is_price, other["volume"], frame["volume"]))
    return frame, others if is_price.all() else found


def _for_ticker(sheet: Sheet, ticker: str) -> Sheet:
    assert sheet.names is not None
    assert sheet.tickers is not None
    own = [i for i, theirs in enumerate(sheet.tickers) if theirs in ("", ticker)]
    symbol = pa.repeat(ticker, len(sheet.columns[0]))
    names, cells = [sheet.names[i] for i in own], [sheet.columns[i] for i in own]
    return Sheet(sheet.source, [*names, "symbol (header row)"], [*cells, symbol], files=sheet.files)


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
    return sheet.keep(is_kept), int(written.sum())


def _check_later_headers(source: str, prices: list[list[str | None]]) -> None:
    """Files that were joined end to end must have their prices in the same places."""
    for row in itertools.islice(dict.fromkeys(zip(*prices, strict=True)), 100):
        found = columns.candidates([cell or "" for cell in row], {})
        if sum(found.get(name, [i]) != [i] for i, name in enumerate(PRICES)) >= 2:
            raise DataError(
                f"{source} repeats its header with the columns in another order. Save each part as"
                " a file of its own, and give their folder."
            )


def read_times(sheet: Sheet, names: Sequence[str], found: Found, options: Options) -> Times:
    source, cells = sheet.source, _cells(sheet, found)
    label = " ".join(names[found[role][0]] for role in ("time", "clock") if role in found)

    def parse(options: Options) -> Times:
        if "clock" not in cells:
            return parse_times(source, cells["time"], options)
        whole = with_clock(source, cells["time"], cells["clock"], options)
        return parse_times(source, whole, options)

    zones = cells["zone"].unique().to_pylist() if "zone" in cells else []
    return in_stated_zone(source, label + "".join(f" ({zone})" for zone in zones), options, parse)


def _read_figures(sheet: Sheet, found: Found, options: Options) -> tuple[pd.DataFrame, Found]:
    """Prices and volume; and `found`, with the one volume column that was taken."""
    roles = (*PRICES, *(f"{name}+" for name in (*PRICES, "volume")), "adjusted", "roll_gap")
    cells = {role: sheet.columns[found[role][0]] for role in roles if role in found}
    volumes = {"volume" + " " * n: place for n, place in enumerate(found.get("volume", ()))}
    cells |= {name: sheet.columns[place] for name, place in volumes.items()}
    figures = parse_numbers(sheet.source, cells, options.decimal)
    amounts = {place: figures.pop(name) for name, place in volumes.items()}
    half = np.nan_to_num(figures.pop("volume+", 0.0))
    amounts = {place: np.where(np.isnan(v), 0, v) + half for place, v in amounts.items()}
    # MetaTrader leaves out a side that has not changed, where Databento means that there is none.
    is_carried = not columns.has_range(found) and not {"symbol", "contract"} & set(found)
    for name in (name for name in PRICES if f"{name}+" in figures):
        sides = pd.DataFrame({"bid": figures[name], "ask": figures.pop(f"{name}+")})
        figures[name] = middle(*(sides.ffill() if is_carried else sides).to_numpy().T)
    figures = dict.fromkeys(PRICES, figures["close"]) | figures
    frame = pd.DataFrame(figures | {"volume": 0.0}, copy=False)
    found = {role: places for role, places in found.items() if role != "volume"}
    if not amounts:
        return frame, found
    # MetaTrader has a column of real volume that is all zeros, beside one that counts ticks.
    filled = [place for place in amounts if (amounts[place] > 0).any()]
    for place in filled[:-1]:
        if _is_turnover(
            amounts[place], [amounts[p] for p in filled if p != place], figures["close"]
        ):
            filled.remove(place)
    place = (filled or list(amounts))[0]
    return frame.assign(volume=amounts[place]), found | {"volume": [place]}


def _split_ratios(column: pa.Array) -> Series:
    """From 4, 0,25, 4:1, 4/1 or 4-for-1. Other text, such as "train", is NaN."""
    texts, which = distinct(column)
    written = texts.to_pandas().str.replace(",", ".")
    sides = written.str.extract(_RATIO).astype(float)
    return (sides["new"] / sides["old"].fillna(1)).to_numpy()[which]


def _is_turnover(amount: Series, others: list[Series], closes: Series) -> bool:
    """Whether it is another column times the price, whatever it is called. At par, none shows."""
    is_telling = (amount > 0) & (np.abs(closes - 1) > 0.1)
    fits = (is_telling & np.isclose(amount, other * closes, rtol=0.05) for other in others)
    return any(2 * fit.sum() > (amount > 0).sum() for fit in fits)


def _from_fixed_point(frame: pd.DataFrame) -> pd.DataFrame:
    """Databento exports prices as decimals, or as whole numbers of 1e-9."""
    if not any((frame[name].abs() >= 1e6).any() for name in PRICES):
        return frame
    prices = frame[list(PRICES)]
    # The middle of a quote may end in a half.
    if frame["close"].abs().median() >= 1e6 and not (prices % 0.5 > 0).any(axis=None):
        prices = prices / dbn.PRICE_SCALE
    return frame.assign(**prices.where(prices < 9.2e9))  # The largest number means undefined.


def _identify(
    frame: pd.DataFrame, cells: dict[str, pa.Array], has_ids: bool, symbology: Sequence[Span]
) -> pd.DataFrame:
    """Adds `symbol`, `contract` and `publisher`, and the `rank` of a share's series."""

    def labels(role: str) -> pd.Categorical:
        if role not in cells:
            return pd.Categorical.from_codes(np.zeros(len(frame), np.int8), [""])
        texts, which = distinct(cells[role])
        texts = pc.utf8_trim(pc.utf8_trim_whitespace(texts), '"')
        names, name_of = distinct(pc.replace_substring_regex(texts, f"^'({FORMULA})", r"\1"))
        return pd.Categorical.from_codes(name_of[which], names.to_pylist())

    def numbered(values: pd.Categorical) -> np.ndarray:
        numbers = [number_for(_plain(label)) for label in values.categories]
        return np.array(numbers, np.int64).take(values.codes)

    symbol = labels("symbol")
    contract = numbered(labels("contract") if "contract" in cells else symbol)
    frame = frame.assign(contract=contract, publisher=numbered(labels("publisher")))
    if "series" in cells:
        series = labels("series")
        ranks = [_SERIES_RANKS.get(name.upper(), NOT_THE_SHARE) for name in series.categories]
        frame["rank"] = np.array(ranks, np.int8)[series.codes]
    if has_ids and not any(symbol.categories):
        return name_rows(frame, symbology)
    return frame.assign(symbol=symbol)


def _plain(code: str) -> str:
    """A whole number gains a point once its column has been through floats."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", code)


def _stated_interval(
    source: str, cells: Mapping[str, pa.Array], times: Times
) -> np.timedelta64 | None:
    def values(role: str) -> list[str]:
        stated = cells[role].filter(~np.isnat(times)).unique() if role in cells else pa.array([])
        return [_plain(str(value).strip()) for value in stated.to_pylist()]  # Not a total's.

    if len(seconds := values("interval")) == 1 and re.fullmatch(r"[1-9]\d{0,8}", seconds[0]):
        return int(seconds[0]) * SECOND
    kinds = {int(kind) for kind in values("rtype") if kind.isdecimal()} - {dbn.OLD_BAR}
    stated = {dbn.INTERVALS.get(kind) for kind in kinds}
    if len(stated) > 1 or None in stated:
        listed = ", ".join(values("rtype"))
        raise DataError(f"{source} is not one kind of bars or ticks: its rtype is {listed}.")
    return next(iter(stated), None)
