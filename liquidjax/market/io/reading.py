"""From a path or a DataFrame to one instrument's bars."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, keeping_warnings, warn
from liquidjax.market.bars import COLUMNS, Bars, as_markets, in_time, replace_unchecked
from liquidjax.market.io import adjusting, cleaning, intervals, outliers, rolls, sources, symbols
from liquidjax.market.io.options import MAX_BARS, MAX_MB, Allowance, Options
from liquidjax.market.io.rows import OWN, Rows
from liquidjax.market.io.tables import sheet
from liquidjax.market.io.tables.columns import parse_choices
from liquidjax.market.io.tables.dates import Calendar
from liquidjax.market.io.tables.parsing import read_table
from liquidjax.market.times import abbreviate, iso, to_interval, to_time
from liquidjax.store.paths import local_path


def read_bars(
    source: str | os.PathLike | pd.DataFrame,
    symbol: str | None = None,
    *,
    start: Any = None,
    end: Any = None,
    interval: Any = None,
    timezone: str | None = None,
    date_order: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    splits: str | None = None,
    columns: str | Mapping[str, str | int] | None = None,
    extra: Sequence[str] | None = None,
    also: Sequence[Bars] = (),
    max_bars: int = MAX_BARS,
    max_mb: float = MAX_MB,
    progress: bool = True,
) -> Bars:
    """Reads one instrument's bars. Rows that are left out are counted in a warning.

    Args:
        source: A DBN, CSV, Parquet, Feather, JSON or Excel file, perhaps compressed; a folder or
            zip; or a DataFrame.
        symbol: Which instrument, where there are several. A futures product ("ES" or "ES.FUT")
            gives one series that follows the most traded contract.
        start: Keep bars from this time on. Without a zone it is UTC.
        end: Use only the rows before this time. A longer bar that it cuts through is left out.
        interval: Make bars of this length, such as "5m", "1h" or "1d". For ticks, "1m" by default.
        timezone: The zone of the file's times that have none, such as "America/New_York".
        date_order: "dmy", "mdy" or "ymd", where the dates read more than one way.
        decimal: "point" or "comma", where the numbers read both ways.
        encoding: Of text that is not UTF-8, such as "cp1251" or "shift_jis".
        splits: For jumps that look like splits, and that no column explains: "adjust" takes them
            out of the prices, and "keep" counts them as returns. Otherwise they are refused.
        columns: Names, or positions from 1, by role: `{"time": "Datum", "close": 5}`. The roles are
            time, clock (a separate time of day), open, high, low, close, price (a tick's), volume,
            adjusted, split, symbol and contract.
        extra: The further columns to keep, by name. By default, all that hold numbers, unless the
            rows are ticks. A longer bar takes each one's last known value.
        also: Other markets' bars, whose features are further inputs of a model.
        max_bars: Refuse more rows than this, of all symbols together.
        max_mb: Refuse more megabytes than this, decompressed.
        progress: Whether to report on standard error while many files are read.

    Returns:
        The bars, in time order.

    Examples:
        >>> market.write_dbn(market.simulate(1000).bars, "bars.dbn.zst")
        >>> len(market.read_bars("bars.dbn.zst"))
        1000
    """
    request = Request.of(
        start=start,
        end=end,
        interval=interval,
        timezone=timezone,
        date_order=date_order,
        decimal=decimal,
        encoding=encoding,
        splits=splits,
        columns=columns,
        extra=extra,
        also=also,
        max_bars=max_bars,
        max_mb=max_mb,
    )
    symbol = None if symbol is None else str(symbol)
    with keeping_warnings() as heard:
        found = read_rows(source, request, progress)
        fine, name = one_series(found.name, found.rows, symbol, request.options)
        bars = as_bars(found, fine, name, request)
        warn_of_dropped(found.name, bars.dropped)
        warn_of_oddities(bars)
        sources.warn_of_degraded(found.degraded, fine.frame["time"].to_numpy())
    recorded = ({"symbol": symbol} if symbol else {}) | request.recorded
    return replace_unchecked(bars, options=recorded, warnings=tuple(heard))


class Request(NamedTuple):
    """The keywords of `read_bars`, checked. `recorded` has those that `Bars.options` keeps."""

    options: Options
    allowance: Allowance
    also: Sequence[Bars]
    recorded: dict[str, Any]

    @classmethod
    def of(
        cls,
        *,
        start: Any = None,
        end: Any = None,
        interval: Any = None,
        timezone: str | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        splits: str | None = None,
        columns: str | Mapping[str, str | int] | None = None,
        extra: Sequence[str] | None = None,
        also: Sequence[Bars] = (),
        max_bars: int = MAX_BARS,
        max_mb: float = MAX_MB,
    ) -> "Request":
        start, end = (None if time is None else to_time(time) for time in (start, end))
        interval = None if interval is None else to_interval(interval)
        extra = [extra] if isinstance(extra, str) else extra
        named = None if extra is None else tuple(map(str, extra))
        calendar, allowance = Calendar(date_order), Allowance(max_bars, max_mb)
        options = Options(
            calendar, timezone, decimal, columns, start, end, interval, named, encoding, splits
        )
        given = {
            "interval": None if interval is None else abbreviate(interval),
            "timezone": timezone,
            "date_order": date_order,
            "decimal": decimal,
            "encoding": encoding,
            "splits": splits,
            "columns": ",".join(f"{role}={name}" for role, name in parse_choices(columns).items()),
            "max_bars": int(max_bars) if max_bars > MAX_BARS else None,
            "max_mb": float(max_mb) if max_mb > MAX_MB else None,
        }
        recorded = {name: value for name, value in given.items() if value}
        return cls(options, allowance, as_markets(also), recorded)


class Source(NamedTuple):
    """All the rows of a file, a folder or a DataFrame, and the days that it marks as degraded."""

    name: str
    path: str | None
    rows: Rows
    degraded: list[str]


def read_rows(source: str | os.PathLike | pd.DataFrame, request: Request, progress: bool) -> Source:
    if isinstance(source, pd.DataFrame):
        request.allowance.spend_rows("The DataFrame", len(source))
        rows = read_table(sheet.from_dataframe("The DataFrame", source), request.options, ())
        found = Source("the DataFrame", None, rows, [])
    elif isinstance(source, str | os.PathLike):
        path = local_path(source)
        read = sources.read_path(path, request.options, request.allowance, progress)
        found = Source(str(path), str(path.absolute()), *read)
    else:
        raise DataError(f"Give a file, a folder or a DataFrame; got {type(source).__name__}.")
    if found.rows.frame.empty:
        raise DataError(f"There are no bars in {found.name}: it is empty after its header.")
    return found


def as_bars(source: Source, fine: Rows, symbol: str, request: Request) -> Bars:
    """From the rows that `one_series` gives, at the interval that was asked for."""
    rows = cleaning.drop_unpriced(intervals.at_interval(fine, request.options))
    if rows.frame.empty:
        raise nothing_between(fine)
    assert rows.interval is not None
    intervals.check_others_close_first(fine, rows.interval, request.also)
    last_row, last_bar = (each.frame["time"].iloc[-1] + each.interval for each in (fine, rows))
    return Bars(
        **{column: rows.frame[column].to_numpy(copy=True) for column in COLUMNS},
        interval=rows.interval,
        symbol=symbol or None,
        source=source.path,
        dropped=dict(rows.dropped),
        columns="; ".join(rows.columns) or None,
        roll_gaps=rolls.known_gaps(rows.frame),
        may_end_unfinished=bool(last_row < last_bar),
        extra=_own_columns(source.name, rows, request.options.extra or ()),
        also=request.also,
    )


def warn_of_dropped(name: str, dropped: Mapping[str, int]) -> None:
    if dropped:
        warn(f"Rows left out of {name}: {_counts(dropped)}.")


def warn_of_oddities(bars: Bars) -> None:
    intervals.warn_of_sunday_stubs(bars)
    outliers.warn_of_strays(bars)
    rolls.warn_of_lost_gaps(bars)


def one_series(name: str, rows: Rows, symbol: str | None, options: Options) -> tuple[Rows, str]:
    """Clean rows of one instrument. The cuts come first, so that no rule sees beyond them."""
    start, end = options.start, options.end
    rows = checked(name, rows.drop(rows.frame["time"].isna().to_numpy(), "no time"))
    whole = rows
    if end is not None:
        rows = rows.keep(rows.frame["time"].to_numpy() < end)
    if rows.frame.empty or (start is not None and rows.frame["time"].max() < start):
        raise nothing_between(whole)
    rows, symbol = symbols.choose(cleaning.drop_replayed_trades(rows), symbol, start)
    times = rows.frame["time"].to_numpy()
    start = intervals.first_needed(times, options)
    earlier = times[:0] if start is None else times[times < start]
    if start is not None and (rows := rows.keep(times >= start)).frame.empty:
        raise nothing_between(whole)
    if (ticks := intervals.recognise_ticks(rows)) is not rows:
        rows = cleaning.drop_replayed_trades(ticks)
    rows = checked(name, cleaning.clean(rows))
    rows = outliers.drop_bad_ticks(rows.replace(adjusting.apply_adjusted_close(rows.frame)))
    rows = rows.replace(adjusting.remove_splits(name, rows.frame, options.splits))
    if rows.interval is None:  # A file that states its interval, as ours do, ends in a real bar.
        rows = intervals.fold_last_row(intervals.with_own_interval(rows, earlier, options.interval))
    return rows, symbol


def _own_columns(source: str, rows: Rows, named: Sequence[str]) -> dict[str, np.ndarray]:
    for name in named:
        if OWN + name not in rows.frame:
            raise DataError(f"{source} has no column {name!r}. Own columns come from a table.")
    return {n.removeprefix(OWN): rows.frame[n].to_numpy(copy=True) for n in rows.own_columns}


def checked(name: str, rows: Rows) -> Rows:
    if rows.frame.empty:
        hint = f" If {rows.columns[0]} is wrong, use --columns." if rows.columns else ""
        raise DataError(
            f"No usable bar is left in {name}. Rows left out: {_counts(rows.dropped)}.{hint}"
        )
    return rows


def nothing_between(rows: Rows) -> DataError:
    first, last = (iso(time) for time in rows.frame["time"].agg(["min", "max"]).to_numpy())
    return DataError(
        f"No bar lies between --start and --end. The rows read run from {first} to {last}."
    )


def between(bars: Bars, start: Any, end: Any) -> Bars:
    """The bars from `start` and before `end`. Either may be None."""
    if start is None and end is None:
        return bars
    if not len(kept := in_time(bars, start, end)):
        raise DataError(f"No bar lies between --start and --end. There are {bars}.")
    return kept


def _counts(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{count:,} for {reason}" for reason, count in dropped.items())
