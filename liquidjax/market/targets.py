"""The kinds of target: what each forecasts, on what scale it is learnt, and how it is scored."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Float64

from liquidjax.errors import DataError
from liquidjax.market import linear
from liquidjax.market.bars import Bars, own_column
from liquidjax.market.features import WARM_UP
from liquidjax.market.inputs import known_values
from liquidjax.market.returns import Series, close_to_close, future_return, lead
from liquidjax.market.scoring import scorecard
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.universe.panel import Panel
from liquidjax.market.windows import EVERY_BAR, EveryBar, Value

_RECENT_BARS = 66
_HAR_WINDOWS = (5, 22, 66)


class Frame(NamedTuple):
    """At each bar, the forecast that an output of zero stands for, and the size of one unit."""

    origin: Series
    unit: Series

    def scale(self, values: Series) -> Series:
        return (values - self.origin) / self.unit

    def restore(self, outputs: Series, rows: slice | np.ndarray) -> Series:
        return self.origin[rows] + outputs * self.unit[rows]


class Claim(NamedTuple):
    """What is to be scored at some rows, with the target's `references` at the same rows."""

    forecast: Series
    position: Series
    references: Mapping[str, Series]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target(abc.ABC):
    """What is forecast, `horizon` bars ahead. A model's file keeps every field, as JSON.

    Attributes:
        floor_bps: Thin markets often do not move at all, so no volatility counts as less.
        clip: Bounds the scaled target that is learnt, unless it is zero. A target is divided by
            recent volatility, so a gap after a flat spell would outweigh all other bars together.
    """

    kind: ClassVar[str]
    is_traded: ClassVar[bool] = False

    horizon: int
    floor_bps: float = 0.0
    clip: float = 0.0

    @abc.abstractmethod
    def actual(self, bars: Bars) -> Series:
        """What came true after each bar; NaN where that is not yet known."""

    @abc.abstractmethod
    def origin_and_unit(self, recent: Value) -> tuple[Value, Value]:
        """A `Frame`'s, from `recent` volatility, against which any two markets are alike."""

    @abc.abstractmethod
    def score(self, panel: Panel, claim: Claim, rules: Rules) -> Scorecard: ...

    def fit(self, train: Panel) -> Self:
        """With all that it takes from the training rows."""
        return self.fit_references(train)

    def fit_references(self, train: Panel) -> Self:
        """With its `references` fitted on these rows, and its scale left as it is."""
        return self

    def references(self, bars: Bars, rows: slice) -> dict[str, Series]:
        """The simple forecasts that it is judged against. R² is against "mean", or else zero."""
        return {}

    def check_known(self, parts: Iterable[Panel]) -> None:  # noqa: B027
        """Refuses bars that leave any of the `parts` nothing to learn from or score."""

    def describe(self) -> dict[str, Any]:
        """As a summary has it."""
        return {"kind": self.kind, "horizon": self.horizon}

    def learnt(self, bars: Bars) -> Series:
        """`actual`, as a network is trained on it."""
        scaled = self.frame(bars).scale(self.actual(bars))
        return scaled.clip(-self.clip, self.clip) if self.clip else scaled

    def frame(self, bars: Bars) -> Frame:
        parts = self.origin_and_unit(self.volatility(bars))
        return Frame(*(np.broadcast_to(part, len(bars)) for part in parts))

    def volatility(self, bars: Bars, window: int = _RECENT_BARS, at: EveryBar = EVERY_BAR) -> Value:
        """The root mean square of the last `window` returns, in basis points."""
        mean_square = at.sum(close_to_close(bars) ** 2, window) / window
        return at.maximum(at.math.sqrt(mean_square), self.floor_bps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Return(Target):
    """The log return over the horizon, in basis points."""

    kind, is_traded = "return", True

    def actual(self, bars: Bars) -> Series:
        return future_return(bars, self.horizon)

    def origin_and_unit(self, recent: Value) -> tuple[Value, Value]:
        return 0.0, recent * math.sqrt(self.horizon)

    def score(self, panel: Panel, claim: Claim, rules: Rules) -> Scorecard:
        return scorecard.score_returns(panel, *claim[:2], self.horizon, rules)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Volatility(Target):
    """The log of the volatility of the horizon's bars.

    Attributes:
        weights: Of HAR: least squares on the log volatility of the last 5, 22 and 66 returns.
        mean: The target's, over the rows that HAR was fitted on.
        means: In a universe, each instrument's own. Telling a calm one from a wild one takes no
            skill, so R² is against these, and HAR reverts to them.
    """

    kind = "volatility"

    weights: Sequence[float] = ()
    mean: float = 0.0
    means: Mapping[str, float] | None = None

    def actual(self, bars: Bars) -> Series:
        return lead(np.log(self.volatility(bars, self.horizon)), self.horizon)

    def origin_and_unit(self, recent: Value) -> tuple[Value, Value]:
        # Exporting gives it a traced array, which NumPy's own functions would refuse.
        library = recent.__array_namespace__() if hasattr(recent, "at") else np
        return library.log(recent), 1.0

    def fit_references(self, train: Panel) -> Self:
        actual, means = train.gather(self.actual), None
        if len(train.universe) > 1:
            long = ((bars, rows) for bars, rows in train if rows.stop - rows.start >= WARM_UP)
            means = {
                bars.symbol or "": float(self.actual(bars)[rows].mean()) for bars, rows in long
            }
        fitted = dataclasses.replace(self, mean=float(actual.mean()), means=means)
        excess = train.gather(fitted._usual) - fitted.mean
        memories = train.gather(self._memories) - excess[:, None]
        weights = linear.fit_ridge(memories, actual - excess, [0.0])[:, 0]
        return dataclasses.replace(fitted, weights=weights.tolist())

    def references(self, bars: Bars, rows: slice) -> dict[str, Series]:
        excess = (usual := self._usual(bars)[rows]) - self.mean
        har = linear.predict(self._memories(bars)[rows] - excess[:, None], np.asarray(self.weights))
        return {"mean": usual, "har": har + excess}

    def score(self, panel: Panel, claim: Claim, rules: Rules) -> Scorecard:
        actual, (forecast, _, references) = panel.gather(self.actual), claim
        rivals = references["har"], references["mean"]
        return scorecard.score_volatility(panel, forecast, actual, self.horizon, *rivals)

    def _usual(self, bars: Bars) -> Series:
        """The instrument's training mean or, if training hardly saw it, its mean so far."""
        if self.means is None or bars.symbol in self.means:
            return np.full(len(bars), (self.means or {}).get(bars.symbol or "", self.mean))
        past = np.log(self.volatility(bars, self.horizon))
        return np.cumsum(past) / np.arange(1, len(bars) + 1)

    def _memories(self, bars: Bars) -> Float64[np.ndarray, "bars 3"]:
        return np.log(np.column_stack([self.volatility(bars, window) for window in _HAR_WINDOWS]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Column(Target):
    """A column of the user's own, as it stands, with its mean and spread in training."""

    kind = "column"

    name: str
    mean: float = 0.0
    spread: float = 1.0

    def actual(self, bars: Bars) -> Series:
        return own_column(bars, self.name)

    def origin_and_unit(self, recent: Value) -> tuple[Value, Value]:
        return self.mean, self.spread

    def learnt(self, bars: Bars) -> Series:
        return self.frame(bars).scale(self.actual(bars))

    def fit(self, train: Panel) -> Self:
        values = known_values(train, self.name)
        if values.min() == values.max():
            raise DataError(f"target.column, {self.name!r}, never varies in the training bars.")
        return dataclasses.replace(self, mean=float(values.mean()), spread=float(values.std()))

    def references(self, bars: Bars, rows: slice) -> dict[str, Series]:
        return {"mean": np.full(rows.stop - rows.start, self.mean)}

    def check_known(self, parts: Iterable[Panel]) -> None:
        for panel in parts:
            known_values(panel, self.name)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"column": self.name}

    def score(self, panel: Panel, claim: Claim, rules: Rules) -> Scorecard:
        self.check_known([panel])
        given = claim.forecast, panel.gather(self.actual), self.horizon, claim.references["mean"]
        return scorecard.score_column(panel, *given, self.name)


TARGETS: dict[str, type[Target]] = {target.kind: target for target in (Return, Volatility, Column)}
KINDS = [kind for kind in TARGETS if kind != Column.kind]  # That one is asked for by its name.


def volatility_floor(train: Panel, horizon: int) -> float:
    """A target's `floor_bps`. It comes from the moves that even a thin market does make."""
    moves = np.abs(train.gather(close_to_close))
    if not moves.any():
        raise DataError("The price never moves in the training bars: there is nothing to learn.")
    return float(np.quantile(moves[moves > 0], 0.1) / 2 / np.sqrt(horizon))
