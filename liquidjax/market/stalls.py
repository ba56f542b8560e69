"""Tells another market whose bars have stopped coming from one that is only shut."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64, Shaped

from liquidjax.market.bars import Bars
from liquidjax.market.times import DAY, nanoseconds

_HOURS = 24
_HOUR = nanoseconds(DAY) // _HOURS
_WEEK = 7 * nanoseconds(DAY)


class Pauses(NamedTuple):
    """When a market has paused so far. Times are in nanoseconds.

    Attributes:
        longest: For each hour of the day in UTC, the longest step from a bar in it to the next.
        shut_after: The time of a bar after which the user has said that the market is shut.
    """

    longest: Int64[np.ndarray, " hours"]
    shut_after: int | None = None

    @classmethod
    def of(cls, other: Bars) -> "Pauses":
        return cls(np.zeros(_HOURS, np.int64)).including(other.time)

    @classmethod
    def unknown(cls) -> "Pauses":
        """Of a market that may close at any hour."""
        return cls(np.full(_HOURS, nanoseconds(DAY)))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Pauses":
        return cls(np.array(stored["longest"], np.int64), stored["shut_after"])

    def to_json(self) -> dict[str, Any]:
        return {"longest": self.longest.tolist(), "shut_after": self.shut_after}

    def including(self, times: Shaped[np.ndarray, " bars"]) -> "Pauses":
        longest, starts = self.longest.copy(), times.view(np.int64)
        np.maximum.at(longest, starts[:-1] // _HOUR % _HOURS, starts[1:] - starts[:-1])
        return self._replace(longest=longest)

    def has_stalled(self, other: Bars, bars: Bars) -> bool:
        """Whether the last of `other` is too old at the close of the last of `bars`.

        A weekend or a holiday begins as a night does. So a market that stops at an hour at which
        it has closed before may rest for a week, and one that stops in mid-session may not.
        """
        if not len(other) or (last := other.time.item(-1)) == self.shut_after:
            return False
        interval = nanoseconds(other.interval)
        since = last + interval
        if (silence := bars.time.item(-1) + nanoseconds(bars.interval) - since) <= _HOUR:
            return False
        hours = last // _HOUR + np.arange(-1, 2)  # A change of the clocks moves the close by one.
        step = max(interval, int(self.longest[hours % _HOURS].max()))
        if step - interval >= _HOUR:
            return silence > max(2 * step, _WEEK)
        return min(silence, _time_traded(bars, since)) > max(4 * step, _HOUR)


def _time_traded(bars: Bars, since: int) -> int:
    """Without their own pauses, in which both markets may have been shut."""
    count = len(bars) - int(bars.time.view(np.int64).searchsorted(since))
    return count * nanoseconds(bars.interval) + max(0, bars.time.item(0) - since)
