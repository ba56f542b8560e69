"""One series from contracts side by side, and the real move over a break at which it rolls."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float64

from liquidjax.errors import warn
from liquidjax.market.bars import Bars
from liquidjax.market.io.cleaning import OFF_EXCHANGE
from liquidjax.market.io.rows import Rows
from liquidjax.market.returns import BPS
from liquidjax.market.times import DAY, SECOND, iso

_HOUR = 3600 * SECOND
_BREAK = 4 * _HOUR  # It is longer than the daily pause of a market that trades around the clock.


def follow_volume(rows: Rows, by: str, start: np.datetime64 | None) -> Rows:
    """Keeps, each UTC day, the contract that traded most on the last earlier day with bars.

    That day is the only thing before `start` that has a say.
    """
    days = rows.frame["time"].dt.floor("D").to_numpy()
    if start is not None and (is_earlier := days + DAY <= start).any():
        is_needed = days >= days[is_earlier].max()
        rows, days = rows.keep(is_needed), days[is_needed]
    codes = pd.factorize(rows.frame[by], sort=True)[0]
    frame = rows.frame.assign(day=days, code=codes)
    if _is_rolled(frame):
        return rows
    once = frame if rows.are_trades else frame.drop_duplicates(["time", "code", "publisher"])
    volumes = once.groupby(["day", "code"])["volume"]
    volume = (volumes.size() if rows.are_quotes else volumes.sum()).unstack()
    leader: pd.Series = volume.idxmax(axis=1)
    leader = leader.shift().fillna(leader)  # The first day has only its own volume to go by.
    follows = codes == leader[frame["day"]].to_numpy()
    rows = rows.replace(rows.frame.assign(roll_gap=_gaps(frame, follows)))
    if start is not None:
        is_wanted = frame["time"].to_numpy() >= start
        rows, follows = rows.keep(is_wanted), follows[is_wanted]
    return rows.drop(~follows, "a contract that was not the most traded")


def _is_rolled(frame: pd.DataFrame) -> bool:
    """Whether one contract follows another. If a name comes back, by at most one roll a day."""
    lives = frame.groupby("code")["time"].agg(["min", "max"]).sort_values("min")
    if (lives["min"].to_numpy()[1:] > lives["max"].to_numpy()[:-1]).all():
        return True
    order = np.argsort(frame["time"].to_numpy(), kind="stable")
    codes, days = (frame[name].to_numpy()[order] for name in ("code", "day"))
    changed = days[1:][codes[1:] != codes[:-1]]
    return not (changed[1:] == changed[:-1]).any()


def _gaps(frame: pd.DataFrame, follows: Bool[np.ndarray, " rows"]) -> Float64[np.ndarray, " rows"]:
    """At a roll after a break, the new contract's own move since the old one's last row."""
    times, codes, opens, closes = (frame[n].to_numpy() for n in ("time", "code", "open", "close"))
    order = np.flatnonzero((opens > 0) & (closes > 0) & ~frame["publisher"].isin(OFF_EXCHANGE))
    order = order[np.argsort(times[order], kind="stable")]
    kept, ordered, gaps = order[follows[order]], times[order], np.full(len(frame), np.nan)
    for at in np.flatnonzero((np.diff(codes[kept]) != 0) & (np.diff(times[kept]) >= _BREAK)):
        old, new = kept[at : at + 2]
        near = order[slice(*ordered.searchsorted([times[old] - _HOUR, times[old]], "right"))]
        if len(own := near[codes[near] == codes[new]]):
            gaps[new] = BPS * np.log(opens[new] / closes[own[-1]])
    return gaps


def known_gaps(frame: pd.DataFrame) -> dict[int, float]:
    """As `Bars.roll_gaps` holds them."""
    if "roll_gap" not in frame:
        return {}
    known = frame[1:][np.isfinite(frame["roll_gap"].to_numpy()[1:])]
    return dict(zip(known["time"].to_numpy().tolist(), known["roll_gap"].tolist(), strict=True))


def warn_of_lost_gaps(bars: Bars) -> None:
    rolls = np.flatnonzero(bars.is_roll)
    after_break = rolls[bars.time[rolls] - bars.time[rolls - 1] - bars.interval >= _BREAK]
    lost = [time for time in bars.time[after_break] if time.item() not in bars.roll_gaps]
    if lost and bars.interval < DAY:
        warn(
            f"At {len(lost):,} of the rolls, first {iso(lost[0])}, the market had been closed. The"
            " real overnight move there cannot be told from the step between the contracts, and"
            " counts as zero. Data with the contracts side by side keeps it."
        )
