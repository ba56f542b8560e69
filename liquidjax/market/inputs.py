"""What a model reads at each bar: our features, the user's own columns, and other markets."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float32
from numpy.typing import ArrayLike

from liquidjax.errors import DataError, warn
from liquidjax.market import other_markets
from liquidjax.market.bars import Bars, count_closed, own_column
from liquidjax.market.features import FEATURE_NAMES, WARM_UP, compute_features, last_features
from liquidjax.market.other_markets import Market
from liquidjax.market.stalls import Pauses
from liquidjax.market.times import describe_interval, iso
from liquidjax.market.universe import market_wide
from liquidjax.market.universe.members import Universe
from liquidjax.market.universe.panel import Panel

_SHORT_SHARE = 0.01  # A change of the clocks shortens fewer bars than this.
_STALLED_SHARE = 0.01  # Files that were saved a little apart do no harm to training.
_ROWS_AT_ONCE = 2**12  # Writing a column across more rows would miss the processor's cache.


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A model's inputs, in this order.

    Attributes:
        builtin: Whether our 51 features are among them.
        columns: The user's own, by name.
        origins: Each column's median in training. It is taken off before the column is rounded to
            float32, which would otherwise lose small moves around a large level.
        markets: The other markets, as `Bars.also` must give them.
        market_wide: Whether the means over a universe are among them.
    """

    builtin: bool = True
    columns: tuple[str, ...] = ()
    origins: tuple[float, ...] = ()
    markets: tuple[Market, ...] = ()
    market_wide: bool = False

    @classmethod
    def fit(
        cls, train: Panel, columns: Sequence[str], builtin: bool, market_wide: bool = False
    ) -> "Inputs":
        """Refuses an input of which the training rows know nothing."""
        bars, rows = max(train, key=lambda part: part[0].time[part[1].stop - 1])
        if not (builtin or columns or bars.also):
            raise DataError(
                "features.builtin is False, so there is no input. Name some in features.columns,"
                " or give another market with --also."
            )
        origins = tuple(float(np.median(known_values(train, name))) for name in columns)
        for other in bars.also:
            if count_closed(other, bars[rows])[-1] <= WARM_UP:
                raise DataError(
                    f"The other market {Market.of(other).name!r} has {other}, but more than"
                    f" {WARM_UP} must have closed by {iso(bars.time[rows][-1])}, the last training"
                    " bar. Give it an earlier start."
                )
        train.universe.each(_check_others)
        return cls(builtin, tuple(columns), origins, tuple(map(Market.of, bars.also)), market_wide)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Inputs":
        markets = tuple(Market(**market) for market in stored["markets"])
        columns = tuple(stored["columns"]), tuple(stored["origins"])
        return cls(stored["builtin"], *columns, markets, stored["market_wide"])

    def to_json(self) -> dict[str, Any]:
        columns = {"columns": list(self.columns), "origins": list(self.origins)}
        others = {"markets": [m._asdict() for m in self.markets], "market_wide": self.market_wide}
        return {"builtin": self.builtin, **columns, **others}

    @property
    def names(self) -> list[str]:
        theirs = (f"{m.name}: {name}" for m in self.markets for name in other_markets.NAMES)
        means = market_wide.NAMES if self.market_wide else ()
        return [*FEATURE_NAMES[: self.builtin_count], *self.columns, *theirs, *means]

    @property
    def builtin_count(self) -> int:
        return len(FEATURE_NAMES) if self.builtin else 0

    def compute(
        self, bars: Bars, universe: Universe | None = None
    ) -> Float32[np.ndarray, "bars inputs"]:
        """Not yet scaled, and NaN where an input is not known. The bars are of that `universe`."""
        if self == BUILTIN:
            return compute_features(bars)
        table = np.empty((len(bars), len(self.names)), np.float32)
        builtin, own, theirs = np.split(
            table, np.cumsum([self.builtin_count, len(self.columns)]), axis=1
        )
        if self.builtin:
            builtin[:] = compute_features(bars)
        columns = [own_column(bars, name) for name in self.columns]
        with np.errstate(over="ignore"):  # Scaling clips what float32 cannot hold.
            for start in range(0, len(bars) if columns else 0, _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                own[rows] = np.column_stack([column[rows] for column in columns]) - self.origins
        width = len(other_markets.NAMES)
        for index, other in enumerate(bars.also):
            theirs[:, index * width : (index + 1) * width] = other_markets.features(other, bars)
        if self.market_wide:
            table[:, -len(market_wide.NAMES) :] = (universe or Universe.of(bars)).means.at(bars)
        return table

    def compute_last(self, bars: Bars, means: ArrayLike = ()) -> Float32[np.ndarray, " inputs"]:
        """The last row of `compute`, where all of the other markets' bars have closed by then.

        `means` are the market-wide inputs, if it has them.
        """
        if self == BUILTIN:
            return last_features(bars)
        builtin = last_features(bars) if self.builtin else np.zeros(0)
        own = np.subtract([own_column(bars, name)[-1] for name in self.columns], self.origins)
        theirs = [other_markets.last(other, bars) for other in bars.also]
        with np.errstate(over="ignore"):
            return np.concatenate([builtin, own, *theirs, means], dtype=np.float32)

    def check(self, universe: Universe) -> None:
        """Names an input that these bars lack, or that is not the model's."""
        self.check_markets(universe.also)
        universe.each(self._check_member)
        if self.market_wide and len(universe.market) < 2:
            raise DataError(
                "The model takes market-wide inputs, which one instrument cannot give. Give its"
                " whole universe, and choose one with --symbol (from Python, `universe.only`)."
            )

    def _check_member(self, bars: Bars) -> None:
        for name in self.columns:
            own_column(bars, name)
        for other in bars.also:
            _check_end(other, bars)

    def check_markets(self, others: Sequence[Bars]) -> None:
        wanted, given = [m.name for m in self.markets], [Market.of(o).name for o in others]
        if len(given) != len(wanted) or (given != wanted and sorted(given) == sorted(wanted)):
            raise DataError(
                f"The model's other markets are {_listing(wanted)}, and it was given"
                f" {_listing(given)}. Give the same ones with --also, in the same order."
            )
        for market, other in zip(self.markets, others, strict=True):
            if (interval := np.timedelta64(market.interval_ns, "ns")) != other.interval:
                raise DataError(
                    f"The model reads {describe_interval(interval)} bars of {market.name!r}, and"
                    f" was given {describe_interval(other.interval)} bars."
                )
            if not market.could_be(other):
                raise DataError(
                    f"The model was trained beside {market.name!r}, and was given {other.symbol!r}."
                    " If that is the same market, give it the old name: in its table's column of"
                    f" symbols, or by dataclasses.replace(bars, symbol={market.name!r})."
                )

    def warn_of_gaps(self, panel: Panel) -> None:
        """Of an input that is absent from much of the panel, which a model would not show."""
        self.warn_of_columns(panel)
        bars, rows = min(panel, key=lambda part: part[0].time[part[1].start])
        self.warn_of_markets(bars[rows])

    def warn_of_columns(self, panel: Panel) -> None:
        if empty := [name for name in self.columns if np.isnan(_values(panel, name)).all()]:
            warn(
                f"The bars from {panel} have no value of {_listing(empty)}, so the training mean"
                " stands in."
            )

    def warn_of_markets(self, bars: Bars) -> None:
        for market, other in zip(self.markets, bars.also, strict=True):
            if other.symbol and other.symbol != market.name:  # `check` has found that it may be.
                warn(f"{other.symbol!r} is taken for {market.name!r}, the model's other market.")
            closed = count_closed(other, bars)
            if cold := np.count_nonzero(closed <= WARM_UP):
                warn(
                    f"At {cold:,} of these {len(bars):,} bars, {market.name!r} has not yet had the"
                    f" {WARM_UP} bars that warm its features up, so their training means stand in."
                )


BUILTIN = Inputs()


def _check_others(bars: Bars) -> None:
    for other in bars.also:
        _check_closes(other, bars)
        _check_end(other, bars[: len(bars) - int(_STALLED_SHARE * len(bars))])


def _check_closes(other: Bars, bars: Bars) -> None:
    """A bar that the next one cuts short, as 10:00 does 09:30, closes sooner than we take it to."""
    by_next_open = other.time.searchsorted(bars.time[1:] - other.interval, "right")
    if not len(short := np.flatnonzero(count_closed(other, bars)[:-1] > by_next_open)):
        return
    fault = (
        f"{len(short):,} of these {describe_interval(bars.interval)} bars, first"
        f" {iso(bars.time[short[0]])}, are cut short by the next one. There the other market"
        f" {Market.of(other).name!r} would be seen after the order had filled."
    )
    if len(short) > _SHORT_SHARE * len(bars):
        raise DataError(f"{fault} Give bars whose times are at least one interval apart.")
    warn(fault)


def _check_end(other: Bars, bars: Bars) -> None:
    if len(bars) and Pauses.of(other).has_stalled(other, bars):
        end = iso(other.time[-1] + other.interval)
        raise DataError(
            f"The other market {Market.of(other).name!r} ends at {end}, long before these bars do."
            f" Give its newer bars, or stop there with --end {end}. If it is only shut, add a row"
            " to it, at its last price, for the time when it opens again."
        )


def known_values(panel: Panel, name: str) -> np.ndarray:
    """A column's values without its gaps, if that leaves any."""
    values = _values(panel, name)
    if not len(known := values[~np.isnan(values)]):
        raise DataError(
            f"The column {name!r} has no number from {panel}, which are bars that must train or"
            " score the model."
        )
    return known


def _values(panel: Panel, name: str) -> np.ndarray:
    return panel.gather(lambda bars: own_column(bars, name))


def _listing(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
