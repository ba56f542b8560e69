"""From a long table, a file of many symbols or a folder of files to a universe."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, check_number, keeping_warnings, warn
from liquidjax.market.bars import Bars, replace_unchecked
from liquidjax.market.features import WARM_UP
from liquidjax.market.io import adjusting, reading, sources, symbols
from liquidjax.market.io.adjusting import Jump
from liquidjax.market.io.options import Options
from liquidjax.market.io.reading import Request, Source
from liquidjax.market.io.rows import Rows
from liquidjax.market.times import DAY, iso
from liquidjax.market.universe.absences import leaves
from liquidjax.market.universe.members import Universe, by_symbol, listing, unknown_symbol
from liquidjax.terminal import printable

ALL = "all"
_LONGEST_HOLIDAY = 7 * DAY


def read_universe(
    source: str | os.PathLike | pd.DataFrame,
    symbols: str | Sequence[str] | None = None,
    *,
    min_bars: int = WARM_UP + 1,
    progress: bool = True,
    **options: Any,
) -> Universe:
    """Reads many instruments' bars. Each is cleaned and rolled as `read_bars` does it.

    Among many instruments some have really crashed. So unless `splits` is given, jumps are kept as
    real moves if none of them has a split's round ratio on a day of ordinary trading. If any has,
    the prices are refused, and the error names every jump.

    Args:
        source: As for `read_bars`: a table with a column of symbols, a Databento file of many
            symbols or products, or a folder with a file for each, which is named after it.
        symbols: Which instruments, as a list or as "A,B,C". Default: all.
        min_bars: An instrument with fewer bars is left out, and named in a warning. The default
            is the least that gives a forecast.
        progress: Whether to report on standard error while many files are read.
        **options: Keywords of `read_bars`, such as `start`, `interval`, `extra` and `also`.

    Returns:
        The instruments, in the order of their symbols.

    Examples:
        >>> prices = dict.fromkeys(["open", "high", "low", "close"], np.linspace(90, 110, 300))
        >>> bars = pd.DataFrame(prices | {"date": pd.bdate_range("2020-01-01", periods=300)})
        >>> table = pd.concat([bars.assign(ticker="AAA"), bars.assign(ticker="BBB")])
        >>> market.read_universe(table).symbols
        ['AAA', 'BBB']
    """
    check_number("min_bars", min_bars, whole=True, at_least=1)
    wanted, request = _as_names(symbols), Request.of(**options)
    request = request._replace(options=dataclasses.replace(request.options, names_files=True))
    with keeping_warnings() as heard:
        universe = _read(reading.read_rows(source, request, progress), wanted, request, min_bars)
    recorded = {"universe": ",".join(wanted) or ALL} | request.recorded
    return dataclasses.replace(universe, options=recorded, warnings=tuple(heard))


def read_data(source: Any, universe: str | None = None, **options: Any) -> Bars | Universe:
    """As the flags ask: a `universe` and perhaps one `symbol` in it, or else one instrument."""
    if universe is None:
        return reading.read_bars(source, **options)
    symbol = options.pop("symbol", None)
    found = read_universe(source, universe, **options)
    return found if symbol is None else found.only(symbol)


def _as_names(given: str | Sequence[str] | None) -> list[str]:
    if given is None or (isinstance(given, str) and given == ALL):
        return []
    names = (str(name).strip() for name in (given.split(",") if isinstance(given, str) else given))
    if not (found := list(dict.fromkeys(filter(None, names)))):
        raise DataError(f"The universe names no symbol. Give {ALL}, or a list as in A,B,C.")
    return found


def _read(source: Source, wanted: Sequence[str], request: Request, min_bars: int) -> Universe:
    rows = source.rows.drop(source.rows.frame["time"].isna().to_numpy(), "no time")
    if (is_blank := (reading.checked(source.name, rows).frame["symbol"] == "").to_numpy()).all():
        raise DataError(
            f"No column of {source.name} says whose each row is. Name it, as in --columns"
            " symbol=Name."
        )
    rows = rows.drop(is_blank, "no symbol")
    places = _places(rows, wanted)
    # Jumps are kept at first, so that those of all the instruments can be judged together.
    options = dataclasses.replace(request.options, splits=request.options.splits or "keep")
    jumps: dict[str, list[Jump]] = {}
    end = rows.frame["time"].to_numpy().max()
    end = end if options.end is None else min(end, options.end)

    def read(symbol: str) -> Bars | None:
        frame = rows.frame.iloc[places[symbol]]
        own = dataclasses.replace(rows, frame=frame, dropped=collections.Counter())
        try:
            fine, name = reading.one_series(source.name, own, symbol, options)
            bars = reading.as_bars(source, fine, name, request)
        except DataError:
            if _count_wanted(frame, options) < min_bars:  # It would be left out in any case.
                return None
            raise
        if len(bars) >= min_bars:
            reading.warn_of_oddities(bars)
            if not request.options.splits:
                is_delisted = bool(end - bars.time[-1] > bars.interval + _LONGEST_HOLIDAY)
                jumps[symbol] = adjusting.find_jumps(fine.frame, is_delisted)
        return replace_unchecked(bars, options={"symbol": symbol} | request.recorded)

    times = rows.frame[["time"]]
    present = [
        name for name in places if wanted or _count_wanted(times.iloc[places[name]], options)
    ]
    if not present:
        raise reading.nothing_between(rows)
    found = by_symbol(present, read)
    members = [bars for bars in found.values() if bars and len(bars) >= min_bars]
    short = {name: bars for name, bars in found.items() if not bars or len(bars) < min_bars}
    _report_short(short, min_bars, are_all=not members)
    _settle(source.name, jumps)
    dropped = sum((collections.Counter(bars.dropped) for bars in members), rows.dropped)
    reading.warn_of_dropped(source.name, dropped)
    universe = Universe(members, source.path, dropped=dict(dropped))
    sources.warn_of_degraded(source.degraded, universe.time)
    _warn_of_absences(universe)
    # A few bars may not show their interval.
    young = [replace_unchecked(b, interval=universe.interval) for b in short.values() if b]
    return dataclasses.replace(universe, too_short=young)


def _places(rows: Rows, wanted: Sequence[str]) -> dict[str, np.ndarray]:
    """Each instrument's rows, in the order in which they were read."""
    by_name = rows.frame.groupby("symbol", observed=True).indices
    chosen = found = symbols.instruments(rows)
    if wanted:
        known = {name: [name] for name in by_name} | found
        names = [f"{name}.FUT" if name not in known else name for name in wanted]
        for given, name in zip(wanted, names, strict=True):
            if name not in known:
                raise unknown_symbol(given, list(found))
        chosen = {name: known[name] for name in names}
    return {
        symbol: np.sort(np.concatenate([by_name[name] for name in own]))
        for symbol, own in chosen.items()
    }


def _count_wanted(frame: pd.DataFrame, options: Options) -> int:
    times = frame["time"].to_numpy()
    times = times if options.start is None else times[times >= options.start]
    return len(times if options.end is None else times[times < options.end])


def _report_short(short: Mapping[str, Bars | None], min_bars: int, are_all: bool) -> None:
    names = [f"{symbol} ({len(bars)})" if bars else symbol for symbol, bars in short.items()]
    if are_all:
        raise DataError(
            f"No instrument has the {min_bars:,} bars that are needed: {listing(names)}. The"
            f" first {WARM_UP} only warm up, so include earlier bars, or give shorter ones."
        )
    if names:
        warn(f"Left out, with fewer than {min_bars:,} bars: {listing(names, len(names))}.")


def _warn_of_absences(universe: Universe) -> None:
    """The bars cannot show whether an instrument was suspended, or was sold and bought back."""
    absences = ((bars, bars.time[leaves(universe, bars)][:-1]) for bars in universe)
    if found := [f"{bars.symbol} after {iso(times[0])}" for bars, times in absences if len(times)]:
        warn(
            f"These have no bars for over a month, while others do: {listing(found)}. Each counts"
            " as having left: its position is closed at its last price, and the move until it"
            " comes back is neither earned nor forecast."
        )


def _settle(source: str, jumps: Mapping[str, Sequence[Jump]]) -> None:
    """Prices that are not adjusted show some split plainly, and then any jump may be one."""

    def listed(seems_split: bool) -> str:
        own = ((name, j) for name in jumps for j in jumps[name] if j.seems_split == seems_split)
        return "; ".join(f"{printable(name)} {jump.text}" for name, jump in own)

    splits, moves = listed(True), listed(False)
    if splits:
        others = f" These may be real moves: {moves}." if moves else ""
        raise DataError(
            f"Prices in {source} jump as at a split: {splits}.{others} {adjusting.REMEDY}"
        )
    if moves:
        warn(
            "These jumps are kept as real moves, since each came with heavy trading or a delisting,"
            f" or has no split's ratio: {moves}. If they are splits, give --splits adjust."
        )
