"""The kinds of target: what each forecasts, on what scale it is learnt, and how it is scored."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Float64

from liquidjax.errors import DataError
from liquidjax.market.bars import Bars, own_column
from liquidjax.market.baselines import garch
from liquidjax.market.baselines.garch import Garches
from liquidjax.market.baselines.har import Har
from liquidjax.market.forecast_columns import (
    FORECAST,
    REALISED,
    VOLATILITY,
    Forecasts,
    Values,
    named,
    of_contender,
    quantile_name,
)
from liquidjax.market.inputs import known_values
from liquidjax.market.returns import Series, close_to_close, future_return, lead, root_mean_square
from liquidjax.market.scoring import scorecard
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.universe.panel import Panel
from liquidjax.market.windows import EVERY_BAR, EveryBar, Value

_RECENT_BARS = 66
_LEAST_CAP, _MOST_SWAY = 50.0, 0.01
_WEAK_HAR = (
    "this model was stored beside a HAR that knows neither the clock nor the range. To judge it"
    " against today's, give its forecasts to `liquidjax score`"
)

Rival = Callable[[Bars, slice], Forecasts]


class Frame(NamedTuple):
    """At each bar, the forecast that an output of zero stands for, and the size of one unit."""

    origin: Series
    unit: Series

    def scale(self, values: Series) -> Series:
        return (values - self.origin) / self.unit

    def restore(self, outputs: Values, rows: slice | np.ndarray) -> Values:
        return (self.origin[rows] + outputs.T * self.unit[rows]).T


class Claim(NamedTuple):
    """What is to be scored at some rows, with the target's `references` at the same rows."""

    forecasts: Forecasts
    position: Series
    references: Mapping[str, Series]

    @property
    def forecast(self) -> Series:
        return self.forecasts[FORECAST]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target(abc.ABC):
    """What is forecast, `horizon` bars ahead. A model's file keeps every field, as JSON.

    Attributes:
        floor_bps: Thin markets often do not move at all, so no volatility counts as less.
        levels: Those of its quantiles, if it is forecast as some.
        clip: Bounds the scaled target that is learnt, unless it is zero. A target is divided by
            recent volatility, so a gap after a flat spell would outweigh all other bars together.
    """

    kind: ClassVar[str]
    is_traded: ClassVar[bool] = False
    is_risk: ClassVar[bool] = False  # Then it has a `garch`.

    horizon: int
    floor_bps: float = 0.0
    levels: Sequence[float] = ()
    clip: float = 0.0

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Target":
        fields = dict(stored)
        if fields.get("har"):
            fields["har"] = Har(**fields["har"])
        return TARGETS[fields.pop("kind")](**fields)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **dataclasses.asdict(self)}

    @abc.abstractmethod
    def actual(self, bars: Bars) -> Series:
        """What came true after each bar; NaN where that is not yet known."""

    @abc.abstractmethod
    def origin_and_unit(self, recent: Value) -> tuple[Value, Value]:
        """A `Frame`'s, from `recent` volatility, against which any two markets are alike."""

    @abc.abstractmethod
    def score(self, panel: Panel, claim: Claim, rules: Rules) -> Scorecard: ...

    def forecasts(self, outputs: Float64[np.ndarray, "*rows outputs"], recent: Value) -> Forecasts:
        """A model's outputs in the target's own units, given the `recent` volatility."""
        origin, unit = self.origin_and_unit(recent)
        names = map(quantile_name, self.levels) if self.levels else [FORECAST]
        return {name: origin + outputs[..., k] * unit for k, name in enumerate(names)}

    def calibrated(self, known: Sequence[Panel], forecast: Callable[[], Series]) -> Self:
        """With all that its `forecasts` take from a model's `forecast` of the `known` rows."""
        return self

    def garch(self, fits: Garches, known: Panel) -> Rival:
        """The forecasts of GARCH, which was fitted on the `known` rows."""
        raise NotImplementedError(f"GARCH does not forecast the {self.kind}.")

    def fit(self, train: Panel) -> Self:
        """With all that it takes from the training rows."""
        return self.fit_references(train)

    def fit_references(self, train: Panel) -> Self:
        """With its `references` fitted on these rows, and its scale left as it is."""
        return self

    def references(self, bars: Bars, rows: slice) -> dict[str, Series]:
        """The simple forecasts that it is judged against, as `forecast_columns.named` has them.

        R² is against "mean", or else zero, and D² is against "history".
        """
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
        return scorecard.score_returns(panel, claim.forecast, claim.position, self.horizon, rules)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Volatility(Target):
    """The log of the volatility of the horizon's bars, and beside it the volatility in bps.

    The exponential of a mean log is too low to size by. So `volatility_bps` is a multiple of it,
    whose square was an unbiased forecast of the variance on the bars before the holdout.

    Attributes:
        factor: That multiple. Without one there is no `volatility_bps`.
        har_factor: HAR's own.
    """

    kind, is_risk = "volatility", True

    har: Har | None = None
    factor: float | None = None
    har_factor: float | None = None

    def actual(self, bars: Bars) -> Series:
        return lead(np.log(self.volatility(bars, self.horizon)), self.horizon)

    def origin_and_unit(self, recent: Value) -> tuple[Value, Value]:
        return _library(recent).log(recent), 1.0

    def forecasts(self, outputs: Float64[np.ndarray, "*rows outputs"], recent: Value) -> Forecasts:
        return _with_volatility(super().forecasts(outputs, recent)[FORECAST], self.factor)

    def realised(self, bars: Bars) -> Series:
        """The volatility itself, in basis points. Only its log needs the floor."""
        return lead(root_mean_square(close_to_close(bars), self.horizon), self.horizon)

    def calibrated(self, known: Sequence[Panel], forecast: Callable[[], Series]) -> Self:
        """No single bad price may move the variance by more than about a hundredth."""
        realised = np.concatenate([panel.outcomes(self.realised, self.horizon) for panel in known])
        ratios = (realised / np.exp(forecast())) ** 2
        most = max(_LEAST_CAP, _MOST_SWAY * len(ratios) / self.horizon)
        factor = float(np.sqrt(np.nanmean(ratios.clip(max=most))))
        return dataclasses.replace(self, factor=factor or 1.0)

    def garch(self, fits: Garches, known: Panel) -> Rival:
        def volatility(bars: Bars) -> Series:
            return (fit := fits.of(bars)).volatility_bps(fit.next_variances(bars), self.horizon)

        errors = known.outcomes(self.actual, self.horizon) - np.log(known.gather(volatility))
        bias = float(np.nanmean(errors))
        return lambda bars, rows: _with_volatility(
            np.log(volatility(bars)[rows]) + bias, math.exp(-bias)
        )

    def fit_references(self, train: Panel) -> Self:
        har = Har.fit(train, self.horizon, self.floor_bps)
        factor = self.calibrated([train], lambda: train.each(har.forecast)).factor
        return dataclasses.replace(self, har=har, har_factor=factor)

    def references(self, bars: Bars, rows: slice) -> dict[str, Series]:
        assert self.har is not None
        har = _with_volatility(self.har.forecast(bars, rows), self.har_factor)
        return {"mean": self.har.usual(bars)[rows], **named("har", har)}

    def score(self, panel: Panel, claim: Claim, rules: Rules) -> Scorecard:
        outcomes, rivals = {"actual": panel.outcomes(self.actual, self.horizon)}, claim.references
        if VOLATILITY in claim.forecasts:
            outcomes[REALISED] = panel.gather(self.realised)
        card = scorecard.score_volatility(
            panel, claim.forecasts | outcomes, self.horizon, rivals["har"], rivals["mean"]
        )
        is_weak = self.har is not None and not self.har.clock
        return card.without_verdict(_WEAK_HAR) if is_weak and card.verdict["skill"] else card


def _with_volatility(log_volatility: Value, factor: float | None) -> Forecasts:
    if factor is None:
        return {FORECAST: log_volatility}
    usual = _library(log_volatility).exp(log_volatility)
    return {FORECAST: log_volatility, VOLATILITY: factor * usual}


def _library(values: Value) -> Any:
    """Exporting gives a traced array, which NumPy's own functions would refuse."""
    return values.__array_namespace__() if hasattr(values, "at") else np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantiles(Return):
    """Quantiles of the log return over the horizon, in basis points.

    Attributes:
        multiples: Each reference's quantiles in training, in units of its own volatility. That of
            "history" is the recent one, and that of "har" is HAR's forecast.
    """

    kind, is_traded, is_risk = "quantiles", False, True

    har: Har | None = None
    multiples: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)

    def learnt(self, bars: Bars) -> Series:
        """A clip would cut the very tails that are estimated."""
        return self.frame(bars).scale(self.actual(bars))

    def garch(self, fits: Garches, known: Panel) -> Rival:
        def quantiles(bars: Bars, rows: slice) -> Forecasts:
            variances = (fit := fits.of(bars)).next_variances(bars)[rows]
            return self._by_name(fit.quantiles_bps(variances, self.horizon, self.levels))

        return quantiles

    def fit_references(self, train: Panel) -> Self:
        fitted = dataclasses.replace(self, har=Har.fit(train, self.horizon, self.floor_bps))
        actual, units = train.outcomes(self.actual, self.horizon), train.each_named(fitted._units)
        multiples = {n: np.nanquantile(actual / units[n], self.levels).tolist() for n in units}
        return dataclasses.replace(fitted, multiples=multiples)

    def references(self, bars: Bars, rows: slice) -> dict[str, Series]:
        found: dict[str, Series] = {}
        for name, unit in self._units(bars, rows).items():
            found |= named(name, self._by_name(np.outer(unit, self.multiples[name])))
        return found

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"quantiles": list(self.levels)}

    def score(self, panel: Panel, claim: Claim, rules: Rules) -> Scorecard:
        columns = claim.forecasts | {"actual": panel.outcomes(self.actual, self.horizon)}
        har, history = (of_contender(n, claim.references) for n in ("har", "history"))
        return scorecard.score_quantiles(panel, columns, self.horizon, har, history)

    def _units(self, bars: Bars, rows: slice) -> dict[str, Series]:
        assert self.har is not None
        return {
            "history": self.volatility(bars)[rows],
            "har": np.exp(self.har.forecast(bars, rows)),
        }

    def _by_name(self, quantiles: Values) -> Forecasts:
        return dict(zip(map(quantile_name, self.levels), quantiles.T, strict=True))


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


_CLASSES = Return, Volatility, Quantiles, Column
TARGETS: dict[str, type[Target]] = {target.kind: target for target in _CLASSES}
KINDS = [kind for kind in TARGETS if kind != Column.kind]  # That one is asked for by its name.


def fitted(target: Target, train: Panel) -> Target:
    """With its floor, and all else that it takes from the training rows."""
    return dataclasses.replace(target, floor_bps=volatility_floor(train, target.horizon)).fit(train)


def fit_garch(target: Target, known: Panel) -> Callable[[Bars, slice], dict[str, Series]]:
    """GARCH's columns at any rows. There are none unless it suits the target, and is installed."""
    if not target.is_risk or garch.why_unavailable():
        return lambda bars, rows: {}
    rival = target.garch(Garches(known), known)
    return lambda bars, rows: named("garch", rival(bars, rows))


def volatility_floor(train: Panel, horizon: int) -> float:
    """A target's `floor_bps`. It comes from the moves that even a thin market does make."""
    moves = np.abs(train.gather(close_to_close))
    if not moves.any():
        raise DataError("The price never moves in the training bars: there is nothing to learn.")
    return float(np.quantile(moves[moves > 0], 0.1) / 2 / np.sqrt(horizon))
