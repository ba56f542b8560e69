"""Looks for own columns that seem to know the future."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float64

from liquidjax.errors import warn
from liquidjax.market.bars import Bars, own_column
from liquidjax.market.returns import future_return
from liquidjax.market.targets import Target

_SPANS = (1, 2, 5, 10, 22)
_MOST_ROWS = 10_000
# Bid-ask bounce alone can give a past return a correlation of almost a half with the next one.
_WITH_RETURNS, _WITH_TARGET = 0.5, 0.99
_STANDARD_ERRORS = 5


def warn_of_leaks(bars: Bars, train: slice, columns: Sequence[str], target: Target) -> None:
    """Ranks each column, and its change from the bar before, against what came after.

    The change finds a later price, whose level says little of any one return.
    """
    if not columns:
        return
    bars = bars[max(train.start, train.stop - _MOST_ROWS) : train.stop]
    outcomes = {
        f"the return over the next {span} bars" if span > 1 else "the next return": (
            future_return(bars, span),
            span,
            _WITH_RETURNS,
        )
        for span in (*_SPANS, target.horizon)
    }
    if not target.is_traded:  # Such a target may well be nearly known, but not entirely.
        outcomes["the target"] = (target.actual(bars), 0, _WITH_TARGET)
    values, spans, limits = zip(*outcomes.values(), strict=True)
    futures = _ranks(np.column_stack(values))
    for name in columns:
        column = own_column(bars, name)
        forms = _ranks(np.column_stack([column, np.diff(column, prepend=np.nan)]))
        correlations, counts = _correlate(forms, futures)
        chance = _STANDARD_ERRORS * np.sqrt(np.maximum(spans, 1) / np.maximum(counts, 1))
        suspects = np.abs(correlations) * (np.abs(correlations) > np.maximum(limits, chance))
        if suspects.any():
            form, outcome = np.unravel_index(suspects.argmax(), suspects.shape)
            warn(
                f"The column {name!r} seems to know the future: {('it', 'its change')[form]} has a"
                f" rank correlation of {correlations[form, outcome]:.2f} with"
                f" {list(outcomes)[outcome]}. Each value must be known by its bar's close."
            )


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
