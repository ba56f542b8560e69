"""Stock splits: removed where a column states them, and refused where they are only suspected."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float64

from liquidjax.errors import DataError
from liquidjax.market.bars import PRICES
from liquidjax.market.io.outliers import find_spikes
from liquidjax.market.returns import Series
from liquidjax.market.times import DAY, iso

_WILD = 1.5
_RATIOS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
_NEAR = 0.05  # To a usual ratio, in logs.
LARGEST_MOVE = 1.8  # A greater jump is doubted at any ratio: a 2-for-1 may come with a 10% move.
_LEAST_STEP = 1 / 0.85  # A smaller one may be a day's move, or a dividend.
_MOST_LISTED = 10
# A day of news trades at least this many times the usual volume, over this many times the range.
_HEAVY, _WIDE, _USUAL_DAYS = 3.0, 1.5, 20
_LARGEST_SPIN_OFF = 2

REMEDY = (
    "Give --splits adjust to take such jumps out, or --splits keep if they are real moves. If only"
    " some are splits, add a column `split` with their ratios, and keep the rest."
)


class Jump(NamedTuple):
    """A jump that may be a split, and whether it seems one by its size and its day's trading."""

    text: str
    seems_split: bool


def apply_adjusted_close(frame: pd.DataFrame) -> pd.DataFrame:
    """Scales each bar so that it closes at its adjusted close. `frame` is in time order."""
    if "adjusted" not in frame:
        return frame
    factor = (frame["adjusted"] / frame["close"]).where(frame["adjusted"] > 0)
    factor = factor.mask(_is_wild(frame["close"], factor))
    # Across a gap in the column, take whichever neighbour's factor keeps the price in line.
    before, after = factor.ffill(), factor.bfill()
    level = (frame["close"] * factor).ffill()
    misses = [np.abs(np.log(frame["close"] * side / level)) for side in (before, after)]
    factor = before.mask(misses[1] < misses[0], after).fillna(after).fillna(1)
    # A factor that comes straight back mends a bad close, and leaves the number of shares alone.
    lasting = factor.mask(find_spikes(np.log(factor.to_numpy()), _WILD)).ffill()
    step = (lasting / lasting.shift(-1)).fillna(1)
    splits = step.where(_is_split(frame, step), 1)  # A dividend leaves volume alone.
    shares = splits[::-1].cumprod()[::-1]
    prices = {name: frame[name] * factor for name in PRICES}
    return frame.assign(**prices, volume=frame["volume"] / shares)


def _is_split(frame: pd.DataFrame, step: pd.Series) -> pd.Series:
    """Whether the adjusted close's step after each row is a stated split, or has a round ratio."""
    ratio = np.maximum(step, 1 / step)
    if "split" in frame:
        is_split = _stated(frame).shift(-1, fill_value=1) != 1
    else:
        misses = [np.abs(np.round(ratio * shares) / (ratio * shares) - 1) for shares in (3, 4, 10)]
        is_split = np.min(misses, axis=0) < 0.01
    # No dividend raises the price, and hardly any takes half of it.
    return (ratio > _LEAST_STEP) & (is_split | (step > 1) | (ratio > 2))


def _is_wild(closes: pd.Series, factor: pd.Series) -> Bool[np.ndarray, " rows"]:
    """A split's factor takes a jump out of the price. A wild one puts a jump in, and goes back."""
    is_wild = factor.notna().to_numpy(copy=True)
    if is_wild.sum() < 3:
        return np.zeros_like(is_wild)
    raw, scale = (np.log(values.to_numpy()[is_wild]) for values in (closes, factor))
    is_odd = find_spikes(scale, _WILD) & find_spikes(raw + scale, _WILD)
    for end, neighbour in ((0, 1), (-1, -2)):  # There, it has no room to go back.
        jump = min(abs(values[end] - values[neighbour]) for values in (scale, raw + scale))
        is_odd[end] = jump > np.log(_WILD) and not is_odd[neighbour]
    is_wild[is_wild] = is_odd
    return is_wild


def looks_like_split(ratios: Float64[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """Whether each open, as a share of the close before it, is a split's or too far for a move."""
    is_suspect = (ratios > 1.4) | (ratios < 1 / 1.4)
    large = ratios[is_suspect]
    is_suspect[is_suspect] = are_usual(large) | (large > LARGEST_MOVE) | (large < 1 / LARGEST_MOVE)
    return is_suspect


def are_usual(ratios: Float64[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    return np.abs(np.abs(np.log(ratios[:, None])) - np.log(_RATIOS)).min(axis=1) < _NEAR


def nearest_splits(ratios: Float64[np.ndarray, " rows"]) -> Float64[np.ndarray, " rows"]:
    """New shares for each old one, in the usual split that explains each such ratio.

    Where none does, the whole jump is taken for the split, and so counts as no move.
    """
    usual = np.r_[_RATIOS, 1 / _RATIOS]
    nearest = usual[np.abs(np.log(ratios[:, None] * usual)).argmin(axis=1)]
    return np.where(are_usual(ratios), nearest, 1 / ratios)


def find_suspects(columns: Any) -> Bool[np.ndarray, " rows"]:
    """The rows, of a frame or of `vars(bars)`, that open with what looks like a split."""
    return looks_like_split(_gaps(columns))


def remove_splits(source: str, frame: pd.DataFrame, choice: str | None) -> pd.DataFrame:
    """Of rows as they were read, in time order, since a longer bar could hide the jump inside it.

    `choice` settles the jumps that no column explains.
    """
    if "split" in frame:
        frame = _back_adjusted(frame, _still_in_prices(frame))
    is_suspect = _find_unsettled(frame)
    if choice == "keep" or not is_suspect.any():
        return frame
    ratios = np.ones(len(frame))
    ratios[is_suspect] = nearest_splits(_gaps(frame)[is_suspect])
    if choice is None:
        texts = [jump.text for jump in find_jumps(frame)]
        more = f", and {len(texts) - _MOST_LISTED:,} more" if len(texts) > _MOST_LISTED else ""
        listed = ", ".join(texts[:_MOST_LISTED]) + more
        raise DataError(f"The price in {source} jumps as at a split: {listed}. {REMEDY}")
    return _back_adjusted(frame, ratios)


def find_jumps(frame: pd.DataFrame, is_delisted: bool = False) -> list[Jump]:
    """Those that no column explains.

    A split changes the price on an ordinary day, by a round ratio. A crash comes with heavy trading
    and a wide range, and a spin-off takes off any share of the price. No instrument splits on the
    day that it is delisted.
    """
    times, opens, closes = (frame[name].to_numpy() for name in ("time", "open", "close"))
    rows, jumps = np.flatnonzero(_find_unsettled(frame)), []
    gaps = _gaps(frame)[rows]
    is_round = are_usual(gaps) | (np.abs(np.log(gaps)) > np.log(_LARGEST_SPIN_OFF))
    for at, ratio, has_its_size in zip(rows, nearest_splits(gaps), is_round, strict=True):
        text = (
            f"{round(max(ratio, 1), 2):g}-for-{round(max(1 / ratio, 1), 2):g}"
            f" at {iso(times[at])} (from {closes[at - 1]:g} to {opens[at]:g})"
        )
        is_real = (is_delisted and at == len(frame) - 1) or _is_news(frame, int(at), ratio)
        jumps.append(Jump(text, bool(has_its_size and not is_real)))
    return jumps


def _find_unsettled(frame: pd.DataFrame) -> Bool[np.ndarray, " rows"]:
    is_suspect = find_suspects(frame)
    return is_suspect & (frame["real_jump"].to_numpy() != 1) if "real_jump" in frame else is_suspect


def _is_news(frame: pd.DataFrame, at: int, ratio: float) -> bool:
    """Whether the day from that row on is unlike those before it, as a split's is not.

    A split into `ratio` shares multiplies the volume too, unless the vendor has adjusted it.
    """
    days = (frame["time"] - frame["time"].iloc[at]) // DAY
    by_day = frame[days <= 0].groupby(days)
    volume = by_day["volume"].sum()
    ranges = np.log(by_day["high"].max() / by_day["low"].min())
    measures = (volume, _HEAVY * max(ratio, 1)), (ranges, _WIDE)
    return all(
        values.iloc[-1] > times * values.iloc[-_USUAL_DAYS - 1 : -1].median()
        for values, times in measures
    )


def _gaps(columns: Any) -> Series:
    """Each open as a share of the close before it. At a roll, that is 1."""
    opens, closes, contracts = (np.asarray(columns[name]) for name in ("open", "close", "contract"))
    gaps = np.ones(len(opens))
    np.divide(opens[1:], closes[:-1], out=gaps[1:], where=contracts[1:] == contracts[:-1])
    return gaps


def _stated(frame: pd.DataFrame) -> pd.Series:
    """Each row's ratio, or 1. A ratio that a day's later bars repeat is the same split."""
    ratios = frame["split"].where(np.isfinite(frame["split"]) & (frame["split"] > 0), 1)
    return ratios.where(ratios != ratios.shift(), 1)


def _still_in_prices(frame: pd.DataFrame) -> Series:
    """New shares for each old one, of the stated splits that have not been taken out already.

    The gap in the price shows which those are, and which way round the ratio is written.
    """
    ratios = _stated(frame).to_numpy(copy=True)
    at = np.flatnonzero(ratios[1:] != 1) + 1
    sizes, falls = np.log(ratios[at]), np.nan_to_num(-np.log(_gaps(frame)[at]))
    # A small split is lost in the day's move, so it goes the way of them all.
    overall = falls @ sizes / (sizes @ sizes) if len(at) and "adjusted" not in frame else 0
    shown = np.where(np.abs(sizes) > np.log(_LEAST_STEP), falls / sizes, overall)
    ratios[0] = 1
    ratios[at] **= shown.round().clip(-1, 1)
    return ratios


def _back_adjusted(frame: pd.DataFrame, ratios: Series) -> pd.DataFrame:
    """In the shares of the last row, each row's split having multiplied them by its ratio."""
    later = np.r_[ratios[:0:-1].cumprod()[::-1], 1]
    prices = {name: frame[name] / later for name in PRICES}
    return frame.assign(**prices, volume=frame["volume"] * later)
