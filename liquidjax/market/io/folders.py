"""What the files of a folder say of each other: which period each holds, and whether they match."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.io.files import Entry, base_name, stem
from liquidjax.market.io.intervals import infer
from liquidjax.market.io.options import Options
from liquidjax.market.io.rows import Rows
from liquidjax.market.io.tables.columns import FILE_NAME
from liquidjax.market.times import DAY, YEAR, describe_interval

_DAY = r"([-_.]?)(0[1-9]|1[0-2])\2([0-3]\d)"
_DATE = re.compile(rf"(?<!\d)(19\d\d|20\d\d)(?:{_DAY}|-(0[1-9]|1[0-2]))(?!\d)")
_DATABENTO = re.compile(r".*-\d{8}\.(ohlcv-|trades|t?c?bbo|c?mbp-).*")
_ENOUGH = 10


class Span(NamedTuple):
    """The times that a file's name says it covers."""

    first: np.datetime64
    stop: np.datetime64

    def overlaps(self, start: np.datetime64 | None, end: np.datetime64 | None) -> bool:
        return bool((start is None or start < self.stop) and (end is None or self.first < end))


def named_periods(entries: Sequence[Entry]) -> dict[Entry, Span]:
    """For the files that are named after a day, a month or a range, the times that they may hold.

    They must be named alike, so that the few which are read can vouch for the others' names.
    """
    periods = {entry: period for entry in entries if (period := _named_period(entry.base))}
    if all(_DATABENTO.fullmatch(entry.base) for entry in periods):
        return periods
    if len({_DATE.sub("", entry.base) for entry in periods}) > 1:
        return {}
    # Others name a file after its first day or its last, and in their own time zone.
    named = sorted(set(periods.values()))
    neighbours = zip([named[0], *named], named, [*named[1:], named[-1]], strict=False)
    widened = {
        own: Span(min(own.first, before.stop) - DAY, max(own.stop, after.first) + DAY)
        for before, own, after in neighbours
    }
    return {entry: widened[period] for entry, period in periods.items()}


def _named_period(name: str) -> Span | None:
    try:
        dates = [
            np.datetime64(f"{year}-{month}-{day}" if day else f"{year}-{whole_month}")
            for year, _, month, day, whole_month in _DATE.findall(name)
        ]
    except ValueError:  # There is no such day, so the digits are something else.
        return None
    if not dates:
        return None
    return Span(min(dates).astype("datetime64[ns]"), (max(dates) + 1).astype("datetime64[ns]"))


def named_after_files(rows: Rows, names: Sequence[str]) -> Rows:
    """Gives the rows of each file that names no symbol the file's name, without any date.

    If that tells no files apart, as in AAPL/2024-01.csv, their folders' names are taken.
    """
    symbols, numbers = rows.frame["symbol"], rows.frame["file"].to_numpy()
    is_unnamed = np.bincount(numbers, symbols != "", len(names))[numbers] == 0
    if not is_unnamed.any():
        return rows
    stems = [_DATE.sub("", stem(name)) for name in names]
    # A number may be a symbol, so it is a year only if that is the year of the file's bars.
    spans = rows.frame.groupby("file")["time"].agg(["min", "median", "max"])
    for number, middle in spans["median"][spans["max"] - spans["min"] < YEAR + DAY].items():
        stems[number] = re.sub(rf"(?<!\d){middle.year}([-_.]?\d\d?)?(?!\d)", "", stems[number])
    stems = [name.strip("-_. ") for name in stems]
    if len(names) > 1 and (len(set(stems)) == 1 or not all(stems)):
        folders = [base_name(name.removesuffix(base_name(name))[:-1]) for name in names]
        stems = folders if len(set(folders)) > 1 or not all(stems) else stems
    named = np.where(is_unnamed, np.array(stems, object)[numbers], symbols.astype(object))
    return rows.replace(rows.frame.assign(symbol=pd.Categorical(named)))


def check_alike(rows: Rows, names: Sequence[str], options: Options) -> None:
    """Tables do not state their interval or symbol, so a folder could mix them unseen."""
    frame, times = rows.frame, rows.frame["time"].to_numpy()
    is_wanted = ~np.isnat(times)
    for cut, side in ((options.start, np.greater_equal), (options.end, np.less)):
        is_wanted &= cut is None or side(times, cut)
    frame = rows.keep(is_wanted).frame
    if not rows.are_trades and not rows.has_ids:
        _check_intervals(frame, names)
    if rows.states_rolls or rows.has_ids:
        return
    unnamed = frame["file"][(frame["symbol"] == "").to_numpy()].unique()
    stems = {
        re.sub(r"[\W\d_]", "", base_name(names[number]).partition(".")[0]): names[number]
        for number in unnamed
    }
    if frame["symbol"].nunique() == 1:
        _check_prices(frame, names, len(stems) > 1)
    if len(stems) > 1:
        first, second, *_ = stems.values()
        warn(f"{first} and {second} name no symbol, and are joined as one instrument's bars.")


def _check_intervals(frame: pd.DataFrame, names: Sequence[str]) -> None:
    numbers, steps = frame["file"].to_numpy(), {}
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    for number, times in zip(
        numbers[starts], np.split(frame["time"].to_numpy(), starts)[1:], strict=True
    ):
        if len(times) >= _ENOUGH and len(times := np.unique(times)) >= _ENOUGH:
            steps[names[number]] = np.diff(times).min(), times
    if not steps:
        return
    coarse = max(steps, key=lambda name: steps[name][0])
    if steps[coarse][0] < 4 * min(step for step, _ in steps.values()):
        return
    usual = {name: infer(times, None) for name, (_, times) in steps.items()}
    if steps[coarse][0] >= 4 * usual[fine := min(usual, key=usual.__getitem__)]:
        raise DataError(
            f"The files mix {describe_interval(usual[fine])} bars ({fine}) and"
            f" {describe_interval(usual[coarse])} bars ({coarse}). Give files of one kind."
        )


def _check_prices(frame: pd.DataFrame, names: Sequence[str], are_named_apart: bool) -> None:
    """Refuses files whose bars for the same times are too unlike for one to revise the other."""
    ordered = frame[["time", "file", "close", "volume"]].sort_values("time", kind="stable")
    times, numbers, closes, volumes = (ordered[name].to_numpy() for name in ordered)
    shared = np.flatnonzero((times[1:] == times[:-1]) & (numbers[1:] != numbers[:-1]))
    shared = shared[(closes[shared] > 0) & (closes[shared + 1] > 0)]
    if len(shared) < _ENOUGH:
        return
    apart = np.median(np.abs(closes[shared + 1] / closes[shared] - 1))
    less, more = np.sort([volumes[shared], volumes[shared + 1]], axis=0)
    # A new download may adjust the prices for a dividend, but it leaves the volumes alone.
    is_other_contract = apart > 0.0005 and np.mean(less < 0.8 * more) > 0.5
    is_most = apart > 0 and 2 * len(shared) > 0.5 * len(times)
    is_flat = frame["high"].equals(frame["low"])  # Two ticks may share a time.
    if (are_named_apart and apart > 0.02) or (not is_flat and (is_other_contract or is_most)):
        first, second = (names[number] for number in numbers[shared[0] : shared[0] + 2])
        raise DataError(
            f"{first} and {second} have different prices for the same times."
            f" If each is a contract of one future, --columns contract={FILE_NAME} rolls them. If"
            f" each is an instrument, --columns symbol={FILE_NAME} lets you choose one."
        )
