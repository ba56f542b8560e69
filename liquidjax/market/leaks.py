"""Looks for own columns and other markets that seem to know the future."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float64

from liquidjax.errors import warn
from liquidjax.market import other_markets
from liquidjax.market.bars import Bars, own_column
from liquidjax.market.other_markets import Market
from liquidjax.market.returns import Series, future_return, tradable_return
from liquidjax.market.targets import Target
from liquidjax.market.times import DAY, MONDAY, iso

_SPANS = (1, 2, 5, 10, 22)
_THEIR_MOVES = ("return", *(f"return_{window}" for window in (2, 5, 10, 22, 66)))
_MOST_ROWS = 10_000
# Bid-ask bounce alone can give a past return a correlation of almost a half with the next one.
_WITH_RETURNS, _WITH_TARGET = 0.5, 0.99
_WITH_TRADABLE_RETURNS = 0.4  # Neither bounce nor a later close shows in these.
_STANDARD_ERRORS = 5


class Outcome(NamedTuple):
    """What came after each bar, over how many bars, and how well an honest input may follow it."""

    values: Series
    span: int
    limit: float


def warn_of_leaks(bars: Bars, train: slice, columns: Sequence[str], target: Target) -> None:
    """Ranks each column, and each other market's latest returns, against what came after.

    A column's change from the bar before finds a later price, whose level says little of any one
    return.
    """
    bars = bars[max(train.start, train.stop - _MOST_ROWS) : train.stop]

    def returns(measure: Callable[[Bars, int], Series], limit: float) -> dict[str, Outcome]:
        return {
            f"the return over the next {span} bars" if span > 1 else "the next return": Outcome(
                measure(bars, span), span, limit
            )
            for span in (*_SPANS, target.horizon)
        }

    if columns:
        outcomes = returns(future_return, _WITH_RETURNS)
        if not target.is_traded:  # Such a target may well be nearly known, but not entirely.
            outcomes["the target"] = Outcome(target.actual(bars), 0, _WITH_TARGET)
        find = _finder(outcomes)
        for name in columns:
            column = own_column(bars, name)
            if sign := find({"it": column, "its change": np.diff(column, prepend=np.nan)}):
                warn(
                    f"The column {name!r} seems to know the future: {sign}. Each value must be"
                    " known by its bar's close."
                )
    for other in bars.also:
        _warn_of_early_days(other)
        table = dict(zip(other_markets.NAMES, other_markets.features(other, bars).T, strict=True))
        find = _finder(returns(tradable_return, _WITH_TRADABLE_RETURNS))
        if sign := find({f"its {name}": table[name] for name in _THEIR_MOVES}):
            warn(
                f"The other market {Market.of(other).name!r} seems to know the future: {sign}."
                " In both files, each time must be its bar's start, in the right zone."
            )


def _warn_of_early_days(other: Bars) -> None:
    """A date that is read in an eastern zone ends while western markets are still open."""
    zone, last = other.options.get("timezone"), other.time[-1]
    if zone and other.interval >= DAY and (last - MONDAY) % DAY >= DAY / 2:
        warn(
            f"The days of {Market.of(other).name!r} were read in {zone}, so each counts as closed"
            f" at {iso(last)[11:16]} UTC. If that market trades later, it leaks the future: save it"
            " with `liquidjax convert` first, without --timezone."
        )


def _finder(outcomes: Mapping[str, Outcome]) -> Callable[[Mapping[str, np.ndarray]], str | None]:
    """For the forms of one input, it describes the strongest sign of a leak, if there is any."""
    values, spans, limits = zip(*outcomes.values(), strict=True)
    futures = _ranks(np.column_stack(values))

    def find(forms: Mapping[str, np.ndarray]) -> str | None:
        correlations, counts = _correlate(_ranks(np.column_stack(list(forms.values()))), futures)
        chance = _STANDARD_ERRORS * np.sqrt(np.maximum(spans, 1) / np.maximum(counts, 1))
        suspects = np.abs(correlations) * (np.abs(correlations) > np.maximum(limits, chance))
        if not suspects.any():
            return None
        form, outcome = np.unravel_index(suspects.argmax(), suspects.shape)
        return (
            f"{list(forms)[form]} has a rank correlation of {correlations[form, outcome]:.2f} with"
            f" {list(outcomes)[outcome]}"
        )

    return find


def _ranks(table: Float64[np.ndarray, "rows k"]) -> Float64[np.ndarray, "rows k"]:
    ranks = pd.DataFrame(table).rank()
    return (ranks - ranks.mean()).to_numpy()


def _correlate(
    a: Float64[np.ndarray, "rows j"], b: Float64[np.ndarray, "rows k"]
) -> tuple[Float64[np.ndarray, "j k"], Float64[np.ndarray, "j k"]]:
    """Each pair of centred columns' correlation where both are known, and in how many rows."""
    has_a, has_b = (1.0 - np.isnan(table) for table in (a, b))
    a, b = np.nan_to_num(a), np.nan_to_num(b)
    scale = np.sqrt(((a**2).T @ has_b) * (has_a.T @ b**2))
    return np.divide(a.T @ b, scale, out=np.zeros_like(scale), where=scale > 0), has_a.T @ has_b
