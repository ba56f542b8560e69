"""The trading rules: when a position may be held, how large it is, and what trading it costs."""

import dataclasses
import re
import zoneinfo
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int64, Shaped

from liquidjax.errors import NON_NEGATIVE, POSITIVE, ConfigError, warn
from liquidjax.keys import key
from liquidjax.market.bars import Bars, bars_per_year
from liquidjax.market.returns import BPS, Series, close_to_close, root_mean_square
from liquidjax.market.times import DAY, SECOND, describe_interval
from liquidjax.market.universe.members import Universe

MOST_LEVERAGE = 5.0
_CLOSED = np.iinfo(np.int64).min  # In place of a session's number.
RECENT_BARS = 66
_WINTER_TIMES = {"EST": "America/New_York", "MST": "America/Denver"}
_CLOCK = r"\s*([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)\s*"

Times = Shaped[np.ndarray, " bars"]


@dataclasses.dataclass(frozen=True)
class Rules:
    """The `backtest` keys of a config. A decision under them needs no later bar.

    Attributes:
        bars_per_year: What makes a bar's volatility an annual one. `for_bars` sets it.
    """

    cost_bps: float = key(
        1.0, "The cost of changing the position by 1, in basis points", NON_NEGATIVE
    )
    cost_points: float = key(0.0, "A further cost, in points of the price", NON_NEGATIVE)
    session: str | None = key(None, "When a position may be held, as in 09:30-16:00")
    timezone: str = key("UTC", "The zone of the session, and of the report's hours")
    long_only: bool = key(False, "Whether a short position becomes flat")
    volatility_target: float | None = key(
        None, "The annual volatility of a whole position: 0.1 is 10%", POSITIVE | {"below": 2}
    )
    portfolio: str = key(
        "each",
        "How a universe is traded. `each` trades every instrument by the thresholds, at equal risk."
        " `long_short` trades the forecasts' ranks, with no net exposure",
        choices=("each", "long_short"),
    )
    bars_per_year: float | None = None

    def __post_init__(self) -> None:
        if self.session is not None:
            _parse_session(self.session)
        if self.trades_ranks and self.long_only:
            raise ConfigError("Set backtest.long_only or backtest.portfolio=long_short, not both.")
        try:
            zoneinfo.ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise ConfigError(
                f"backtest.timezone is {self.timezone!r}, which is no time zone. Name it as in"
                " America/New_York."
            ) from None
        if self.timezone in _WINTER_TIMES:
            raise ConfigError(
                f"backtest.timezone is {self.timezone!r}, which is winter time all year. Name it as"
                f" {_WINTER_TIMES[self.timezone]}, which follows daylight saving."
            )

    @property
    def trades_ranks(self) -> bool:
        return self.portfolio == "long_short"

    def for_bars(self, bars: Universe) -> "Rules":
        """Refuses rules under which none of these bars could be traded."""
        if self.trades_ranks and len(bars) < 2:
            raise ConfigError(
                "backtest.portfolio=long_short ranks instruments, and there is only one. Give"
                " several with --universe."
            )
        if self.trades_ranks and len(bars.time) == sum(map(len, bars)):
            raise ConfigError(
                "backtest.portfolio=long_short ranks the bars that start together, and no two of"
                " these do. Give bars that close together one time."
            )
        if not self.in_session(bars.time, bars.interval).any():
            raise ConfigError(
                f"None of these {describe_interval(bars.interval)} bars lies wholly within"
                f" backtest.session, {self.session} {self.timezone}. Check backtest.timezone, or"
                " give shorter bars."
            )
        zone = bars.options.get("timezone", "UTC")
        if self.session is not None and self.timezone == "UTC" != zone:
            warn(
                f"The bars were read in {zone}, but backtest.session, {self.session}, is in UTC."
                " If that is not meant, set backtest.timezone too."
            )
        if self.volatility_target is None:
            return self
        return dataclasses.replace(
            self, bars_per_year=float(np.median([*map(bars_per_year, bars)]))
        )

    def beyond_cost(self) -> dict[str, Any]:
        """The rules that are set, other than `cost_bps`, ready for JSON."""
        usual = vars(Rules(self.cost_bps))
        return {name: value for name, value in vars(self).items() if value != usual[name]}

    def in_session(self, starts: Times, interval: np.timedelta64) -> Bool[np.ndarray, " bars"]:
        """Whether each bar lies wholly within one day's session."""
        if self.session is None:
            return np.ones(len(starts), bool)
        opening, length = _parse_session(self.session)

        def number(times: Times) -> Int64[np.ndarray, " bars"]:
            local = pd.DatetimeIndex(times, tz="UTC").tz_convert(self.timezone).tz_localize(None)
            day, elapsed = np.divmod(local.to_numpy() - np.datetime64(0, "ns") - opening, DAY)
            return np.where(elapsed < length, day, _CLOSED)

        first, last = number(starts), number(starts + interval - np.timedelta64(1, "ns"))
        return (first == last) & (first != _CLOSED)

    def sizes(self, bars: Bars, rows: slice = slice(None)) -> Series:
        """How large a whole position is at each close: zero if the next bar is not in session."""
        sizes = self.in_session(bars.time[rows] + bars.interval, bars.interval).astype(float)
        if self.volatility_target is None:
            return sizes
        assert self.bars_per_year is not None
        wanted = BPS * self.volatility_target / np.sqrt(self.bars_per_year)
        recent = root_mean_square(close_to_close(bars), RECENT_BARS)
        recent[:RECENT_BARS] = np.inf
        return sizes * wanted / np.maximum(recent[rows], wanted / MOST_LEVERAGE)

    def allowed(self, asked: Series, sizes: Series) -> Series:
        """The positions to hold, from those that the forecasts asked for."""
        return (np.maximum(asked, 0) if self.long_only else asked) * sizes + 0.0


def _parse_session(text: str) -> tuple[np.timedelta64, np.timedelta64]:
    """When it opens on the local clock, and how long it lasts. It may pass midnight."""
    match = re.fullmatch(f"{_CLOCK}[-–]{_CLOCK}", text)
    if match:
        opening, closing = (60 * int(match[i]) + int(match[i + 1]) for i in (1, 3))
    if not match or opening == closing:
        raise ConfigError(
            "backtest.session must be two different times of day, as in 09:30-16:00 or"
            f" 18:00-17:00; got {text!r}. Its zone goes in backtest.timezone."
        )
    minute = 60 * SECOND
    return opening * minute, (closing - opening) * minute % DAY or DAY
