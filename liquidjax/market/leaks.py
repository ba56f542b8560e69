"""Looks for own columns and other markets that seem to know the future.

An input is suspect if its ranks follow what came later more closely than an honest one's could.
That is tested on every bar, against the next few bars' return. It is tested too on the first bar
of each hour, day or other period, against the rest of that period: a figure of a whole period that
was merged onto its bars says little of any one of them, but nearly all of their sum. An
indicator over several periods shows the unfinished one once the earlier ones are taken out of it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float64, Int64
from scipy import special

from liquidjax.errors import warn
from liquidjax.market import other_markets
from liquidjax.market.bars import Bars, own_column
from liquidjax.market.other_markets import Market
from liquidjax.market.returns import Series, close_to_close, future_return, tradable_return
from liquidjax.market.targets import Target
from liquidjax.market.times import DAY, MONDAY, describe_interval, iso, to_interval
from liquidjax.market.universe import closing
from liquidjax.market.universe.members import Universe

_SPANS = (1, 2, 5, 10, 22)
_PERIODS = tuple(map(to_interval, ("1m", "5m", "15m", "30m", "1h", "2h", "4h", "1d", "1w")))
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_THEIR_MOVES = ("return", *(f"return_{window}" for window in (2, 5, 10, 22, 66)))
_MOST_ROWS, _MOST_PERIODS, _FEWEST = 10_000, 400, 10
_MOST_MEMBERS = 16
_MOST_LAGS, _PERIODS_FOR_A_LAG = 30, 5
_WITH_RETURNS = 0.5
_WITH_TRADABLE_RETURNS = 0.4  # Neither bounce nor a later close shows in these.
_WITH_SIZES = 0.99  # Volatility or volume may well be nearly known, but not entirely.
_CHANCE = 2e-7  # So small, since each of a hundred columns takes some hundreds of tests.
_REMEDIES = {
    "the column": "Each value must be known by its bar's close, which `market.find_leaks` checks.",
    "the other": "In both files, each time must be its bar's start, in the right zone.",
    "the market": "Give each bar the time at which it starts, or set features.market_wide=False.",
}

RowNumbers = Int64[np.ndarray, " rows"]
Views = Mapping[str, np.ndarray]  # Ways to look at one input, by name.


class Outcome(NamedTuple):
    """What came after some rows, and how well an honest input may follow it.

    `overlap` is the number of rows that share any one move.
    """

    name: str
    values: Float64[np.ndarray, " rows"]
    limit: float
    overlap: int = 1


class CalendarUnit(NamedTuple):
    """A unit of the calendar, and the first row of each one that has bars."""

    name: str
    starts: RowNumbers


def suspect_inputs(
    data: Bars | Universe, columns: Sequence[str], target: Target, market_wide: bool = False
) -> list[str]:
    """For each own column, other market or the `market_wide` inputs, why it seems to leak.

    A column is made alike for all of a universe's members, so only the longest few are tested.
    """
    universe, found = Universe.of(data), dict[str, str]()
    if market_wide and (sign := closing.sign_of_unlike_closes(universe.market)):
        found[""] = f"the market-wide inputs seem to know the future: {sign}"
    if not columns and not universe.also:
        return list(found.values())
    for bars in sorted(universe, key=len, reverse=True)[:_MOST_MEMBERS]:
        whose = "" if universe.is_lone else f"for {bars.symbol}, "
        for name, sign in _signs(bars, columns, target).items():
            if sign:
                found.setdefault(name, f"{name} seems to know the future: {whose}{sign}")
    return list(found.values())


def _signs(bars: Bars, columns: Sequence[str], target: Target) -> dict[str, str | None]:
    past, signs = _past(bars), {}
    recent = np.arange(len(bars))[-_MOST_ROWS:]
    if columns:
        outcomes = _returns(bars, recent, future_return, _WITH_RETURNS, target.horizon)
        if not target.is_traded:
            outcomes.append(Outcome("the target", target.actual(bars)[recent], _WITH_SIZES))
        tests = [_Test(recent, outcomes, past), *_tests_by_period(bars, past)]
        for name in columns:
            forms = _forms(own_column(bars, name), bars)
            found = (test.sign_in(forms) for test in tests)
            signs[f"the column {name!r}"] = next(filter(None, found), None)
    for other in bars.also:
        outcomes = _returns(bars, recent, tradable_return, _WITH_TRADABLE_RETURNS, target.horizon)
        table = dict(zip(other_markets.NAMES, other_markets.features(other, bars).T, strict=True))
        moves = {f"its {name}": table[name] for name in _THEIR_MOVES}
        subject = f"the other market {Market.of(other).name!r}"
        signs[subject] = _Test(recent, outcomes, past).sign_in(moves)
    return signs


def warn_of_leaks(
    universe: Universe, columns: Sequence[str], target: Target, market_wide: bool = False
) -> list[str]:
    """Warns of the `suspect_inputs`, and returns them."""
    suspects = suspect_inputs(universe, columns, target, market_wide)
    for suspect in suspects:
        remedy = next(text for start, text in _REMEDIES.items() if suspect.startswith(start))
        warn(f"{suspect[0].upper()}{suspect[1:]}. {remedy}")
    for other in universe.also:
        _warn_of_early_days(other)
    return suspects


def _warn_of_early_days(other: Bars) -> None:
    """A date that is read in an eastern zone ends while western markets are still open."""
    zone, last = other.options.get("timezone"), other.time[-1]
    if zone and other.interval >= DAY and (last - MONDAY) % DAY >= DAY / 2:
        warn(
            f"The days of {Market.of(other).name!r} were read in {zone}, so each counts as closed"
            f" at {iso(last)[11:16]} UTC. If that market trades later, it leaks the future: save it"
            " with `liquidjax convert` first, without --timezone."
        )


def _forms(column: Series, bars: Bars) -> Views:
    """A later price shows only in its change, or beside the close. Its level says little."""
    return {
        "it": column,
        "its change": np.diff(column, prepend=np.nan),
        "its ratio to the close": column / bars.close,
    }


def _past(bars: Bars) -> Float64[np.ndarray, "bars k"]:
    """Inputs that are surely honest, and that foretell much in a market that bounces or reverts."""
    level = np.cumsum(close_to_close(bars))
    trends = (level - pd.Series(level).rolling(n, min_periods=1).mean() for n in (2, 22, 198, 1000))
    return np.column_stack([level, *trends, bars.high / bars.low, bars.volume])


def _returns(
    bars: Bars, rows: RowNumbers, measure: Callable[[Bars, int], Series], limit: float, horizon: int
) -> list[Outcome]:
    names = {n: f"the return over the next {n} bars" for n in (*_SPANS, horizon)}
    names[1] = "the next return"
    return [Outcome(name, measure(bars, span)[rows], limit, span) for span, name in names.items()]


def _periods(bars: Bars) -> Iterator[CalendarUnit]:
    """Each comes at several offsets, since a user's hours and days may begin anywhere."""

    def starts(numbers: np.ndarray) -> RowNumbers:
        return np.flatnonzero(np.diff(numbers)) + 1

    for length in (length for length in _PERIODS if length > bars.interval):
        parts, name = 24 if length == DAY else 4, f"{describe_interval(length)} period"
        time = bars.time[bars.time.searchsorted(bars.time[-1] - 10 * _MOST_PERIODS * length) :]
        for offset in np.arange(parts) * (length // parts):
            yield CalendarUnit(
                name, len(bars) - len(time) + starts((time - MONDAY - offset) // length)
            )
    months = bars.time.astype("datetime64[M]").astype(np.int64)
    for name, count in _MONTHS.items():
        yield CalendarUnit(name, starts(months // count))


def _tests_by_period(bars: Bars, past: Float64[np.ndarray, "bars k"]) -> Iterator["_Test"]:
    level, seen = np.cumsum(close_to_close(bars)), set()
    for name, starts in _periods(bars):
        starts = starts[-_MOST_PERIODS - 1 :]
        has_rest = np.diff(starts) > 1
        if has_rest.sum() < _FEWEST or starts.tobytes() in seen:
            continue
        seen.add(starts.tobytes())
        outcomes = [
            Outcome(f"{what.format(name)}, at its first bar", values[has_rest], limit)
            for what, values, limit, _ in _of_whole_periods(bars, level, starts)
        ]
        yield _Test(starts[:-1][has_rest], outcomes, past, _moves_before(level, starts)[has_rest])


def _moves_before(level: Series, starts: RowNumbers) -> Float64[np.ndarray, "periods k"]:
    """A constant, and the moves to each period's first close from the ends of earlier periods."""
    now, ends = level[starts[:-1]], pd.Series(level[starts[:-1] - 1])
    lags = range(min(_MOST_LAGS, len(now) // _PERIODS_FOR_A_LAG))
    return np.column_stack([np.ones(len(now)), *(now - ends.shift(lag) for lag in lags)])


def _of_whole_periods(bars: Bars, level: Series, starts: RowNumbers) -> list[Outcome]:
    """For each period but the last. `level` is the log price, without the steps at rolls."""
    first, last = starts[:-1], starts[1:] - 1

    def over_each(combine: np.ufunc, values: Series) -> Float64[np.ndarray, " periods"]:
        return combine.reduceat(values[: starts[-1]], first)

    mean = over_each(np.add, level) / np.diff(starts)
    high, low = over_each(np.maximum, bars.high), over_each(np.minimum, bars.low)
    return [
        Outcome("the return over the rest of the {}", level[last] - level[first], _WITH_RETURNS),
        Outcome("the move to the whole {}'s mean", mean - level[first], _WITH_RETURNS),
        Outcome("the move to the whole {}'s high", high / bars.close[first], _WITH_SIZES),
        Outcome("the move to the whole {}'s low", low / bars.close[first], _WITH_SIZES),
        Outcome("the whole {}'s range", high / low, _WITH_SIZES),
        Outcome("the whole {}'s range in points", high - low, _WITH_SIZES),
        Outcome("the whole {}'s volume", over_each(np.add, bars.volume), _WITH_SIZES),
    ]


class _Test:
    """Compares an input at some rows with their outcomes.

    What the `past` alone foretells of an outcome raises its limit, by that share of the way to 1.
    Each form is also tested without the part of it that the `earlier` moves explain.
    """

    def __init__(
        self,
        rows: RowNumbers,
        outcomes: Sequence[Outcome],
        past: Float64[np.ndarray, "bars k"],
        earlier: Float64[np.ndarray, "rows j"] | None = None,
    ) -> None:
        self._earlier = earlier
        self._rows, self._names = rows, [outcome.name for outcome in outcomes]
        self._ranks = _ranks(np.column_stack([outcome.values for outcome in outcomes]))
        self._overlaps = np.array([outcome.overlap for outcome in outcomes])
        honest = np.abs(_correlate(_ranks(past[rows]), self._ranks)[0]).max(axis=0)
        limits = np.array([outcome.limit for outcome in outcomes])
        self._limits = limits + (1 - limits) * honest + 1e-9

    def sign_in(self, forms: Views) -> str | None:
        """Describes the strongest sign of a leak, if there is any."""
        table = np.column_stack([form[self._rows] for form in forms.values()])
        names = list(forms)
        if self._earlier is not None:
            table = np.column_stack([table, _unexplained(table, self._earlier)])
            names += [f"{name}, less what earlier prices explain," for name in forms]
        correlations, counts = _correlate(_ranks(table), self._ranks)
        limits = np.maximum(self._limits, _by_chance(counts / self._overlaps))
        is_suspect = np.abs(correlations) > limits
        if not is_suspect.any():
            return None
        form, outcome = np.unravel_index(np.argmax(np.abs(correlations) * is_suspect), counts.shape)
        return (
            f"{names[form]} has a rank correlation of {correlations[form, outcome]:.2f} with"
            f" {self._names[outcome]}"
        )


def _unexplained(
    table: Float64[np.ndarray, "rows k"], causes: Float64[np.ndarray, "rows j"]
) -> Float64[np.ndarray, "rows k"]:
    """What least squares leaves of each column. NaN at a gap, or if too few rows have none."""
    rest, known = np.full(table.shape, np.nan), np.isfinite(np.c_[table, causes]).all(axis=1)
    if known.sum() >= 2 * causes.shape[1]:
        table, causes = table[known], causes[known]
        left = table - causes @ np.linalg.lstsq(causes, table, rcond=None)[0]
        is_rounding = np.abs(left).max(axis=0) <= 1e-9 * np.abs(table).max(axis=0)
        rest[known] = np.where(is_rounding, np.nan, left)
    return rest


def _by_chance(counts: Float64[np.ndarray, "j k"]) -> Float64[np.ndarray, "j k"]:
    """The largest correlation that chance gives in so many independent rows, by Student's t."""
    freedom = np.maximum(counts, _FEWEST) - 2
    t = -special.stdtrit(freedom, _CHANCE)
    return np.where(counts < _FEWEST, np.inf, t / np.sqrt(freedom + t**2))


def _ranks(table: Float64[np.ndarray, "rows k"]) -> Float64[np.ndarray, "rows k"]:
    ranks = pd.DataFrame(table).rank().to_numpy()
    return ranks - (np.count_nonzero(~np.isnan(ranks), axis=0) + 1) / 2


def _correlate(
    a: Float64[np.ndarray, "rows j"], b: Float64[np.ndarray, "rows k"]
) -> tuple[Float64[np.ndarray, "j k"], Float64[np.ndarray, "j k"]]:
    """Each pair of centred columns' correlation where both are known, and in how many rows."""
    has_a, has_b = (1.0 - np.isnan(table) for table in (a, b))
    a, b = np.nan_to_num(a), np.nan_to_num(b)
    scale = np.sqrt(((a**2).T @ has_b) * (has_a.T @ b**2))
    return np.divide(a.T @ b, scale, out=np.zeros_like(scale), where=scale > 0), has_a.T @ has_b
