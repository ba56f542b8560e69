"""A market's model: a `swarm.Model`, with its inputs, its target and its trading rules."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from liquidjax.errors import RunError
from liquidjax.market import Bars, Universe, leaks
from liquidjax.market.bars import elapsed
from liquidjax.market.features import WARM_UP
from liquidjax.market.forecast_columns import FORECAST, Forecasts
from liquidjax.market.inputs import Inputs
from liquidjax.market.returns import Series
from liquidjax.market.scoring import portfolio
from liquidjax.market.scoring.portfolio import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.targets import Target
from liquidjax.market.times import iso, nanoseconds, to_time
from liquidjax.market.universe.layout import joined
from liquidjax.market.universe.panel import Panel
from liquidjax.store import exports, models, upgrade
from liquidjax.store.arrays import Stored
from liquidjax.swarm import Model, Scaling

_BARS_AT_ONCE, _MEMBERS_AT_ONCE = 4096, 16
_EXPORT_FORMATS = {np.float32: 1, np.float64: 2}  # By the precision of `features`.
_MOST_SPREADS = 2**14  # This far from zero, float32 rounds a column by a thousandth of its spread.


class Unrolled(NamedTuple):
    """The outputs at each of an instrument's bars after warm-up, and the state after the last."""

    outputs: Float[np.ndarray, "bars outputs"]
    state: Float[np.ndarray, " state"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ForecastModel(Model):
    """All that a forecast needs.

    Attributes:
        thresholds: None unless the target is traded.
        instruments: How many it was trained on.
        symbol: The one that it is for. A pooled model has none, unless it has that one's adapter.
        cut_off: The last bar given to the run, holdout included.
        last_seen: The last bar that trained or selected a network.
        skips_absences: Whether a universe's bars do, as they are read for it.
    """

    scaling: Scaling = dataclasses.field()  # It has no default here.
    inputs: Inputs
    target: Target
    rules: Rules
    thresholds: SignalThresholds | None
    sequence_length: int
    interval: np.timedelta64
    instruments: int
    symbol: str | None
    cut_off: np.datetime64
    last_seen: np.datetime64
    skips_absences: bool = True

    @property
    def horizon(self) -> int:
        return self.target.horizon

    @property
    def unscaled(self) -> Model:
        """The same networks, for inputs that are scaled already."""
        return Model(networks=self.networks, has_memory=self.has_memory, loss=self.loss)

    @property
    def columns(self) -> list[str]:
        """Those of its forecasts."""
        return list(self.target.forecasts(np.zeros(self.output_size), 1.0))

    @property
    def is_pooled(self) -> bool:
        return self.instruments > 1

    def forecast(self, panel: Panel) -> Forecasts:
        """At each of its rows, from all the member's bars before."""
        found = self.run([bars[: rows.stop] for bars, rows in panel], panel.universe)
        pairs = zip(found, panel.parts, strict=True)
        outputs = joined([own.outputs[part.rows.start - WARM_UP :] for own, part in pairs])
        return self.target.forecasts(outputs, panel.gather(self.target.volatility))

    def decide(self, panel: Panel) -> dict[str, Series]:
        """The forecasts and the `position` at each of its rows. That is NaN if it is not traded."""
        lead = panel.with_lead_in(self.horizon)
        forecasts, is_wanted = self.forecast(lead), lead.is_in(panel)
        position = np.full(len(panel), np.nan)
        if self.thresholds is not None:
            requests = portfolio.requests(forecasts[FORECAST], self.thresholds, self.rules)
            asked = lead.layout.rolling_mean(requests, self.horizon)[is_wanted]
            sizes = portfolio.sizes(panel, self.rules)
            position = portfolio.positions(asked, sizes, panel.layout, self.rules)
        return {name: own[is_wanted] for name, own in forecasts.items()} | {"position": position}

    def calibrated(self, known: Panel) -> "ForecastModel":
        """With all that its target takes from its forecasts of the `known` rows."""
        target = self.target.calibrated([known], lambda: self.forecast(known)[FORECAST])
        return dataclasses.replace(self, target=target)

    def run(self, members: Sequence[Bars], universe: Universe) -> list[Unrolled]:
        """The holdout, `predict` and the start of a stream all forecast by this."""
        starts = range(0, len(members), _MEMBERS_AT_ONCE)
        groups = (members[first : first + _MEMBERS_AT_ONCE] for first in starts)
        return [each for group in groups for each in self._run_together(group, universe)]

    def _run_together(self, members: Sequence[Bars], universe: Universe) -> list[Unrolled]:
        outputs = [[np.zeros((0, self.output_size))] for _ in members]
        states, rows = [self.start() for _ in members], slice(WARM_UP, None)
        for first in range(WARM_UP, max(map(len, members)), _BARS_AT_ONCE):
            chunk = slice(first - WARM_UP, first + _BARS_AT_ONCE)
            parts = {i: bars[chunk] for i, bars in enumerate(members) if len(bars) > first}
            found = self.unroll_each(
                [states[i] for i in parts],
                [self.inputs.compute(part, universe)[rows] for part in parts.values()],
                [elapsed(part)[rows] for part in parts.values()],
            )
            for i, (own, state) in zip(parts, found, strict=True):
                outputs[i].append(own)
                states[i] = state
        return list(map(Unrolled, map(np.concatenate, outputs), states))

    def unless_leaky(self, card: Scorecard, universe: Universe) -> Scorecard:
        """The scorecard, but with no verdict if an input seems to know the future on these bars."""
        inputs = self.inputs
        suspects = leaks.suspect_inputs(universe, inputs.columns, self.target, inputs.market_wide)
        return card.without_verdict(suspects[0]) if suspects else card

    def export(self, path: str | os.PathLike) -> None:
        """Writes one step as ONNX, from raw features to a forecast in the target's own units."""
        inputs, target, step = self.inputs, self.target, self.as_function()
        origins = np.zeros(len(inputs.names))
        origins[inputs.builtin_count :][: len(inputs.origins)] = inputs.origins
        is_far = np.abs(origins) > _MOST_SPREADS * self.scaling.spread
        precision = np.float64 if is_far.any() else np.float32

        names = sorted(["next_state", *self.columns], key=lambda name: name != FORECAST)

        def forecast(features: Array, dt: Array, volatility: Array, state: Array) -> list[Array]:
            output, state = step(state, (features - origins).astype(np.float32), dt)
            recent = jnp.maximum(volatility, target.floor_bps)
            found: dict[str, Any] = target.forecasts(cast(Any, output[None]), recent)
            return [(found | {"next_state": state})[name].astype(np.float32) for name in names]

        number = jax.ShapeDtypeStruct((1,), np.float32)
        given = {
            "features": jax.ShapeDtypeStruct(origins.shape, precision),
            "dt": number,
            "volatility": number,
            "state": jax.ShapeDtypeStruct(self.start().shape, np.float32),
        }
        metadata = {
            "format": _EXPORT_FORMATS[precision],
            "features": inputs.names,
            "interval_seconds": nanoseconds(self.interval) / 1e9,
            "kind": target.kind,
            "horizon": target.horizon,
            "thresholds_bps": self.thresholds and self.thresholds._asdict(),
            "rules": vars(self.rules),
            "symbol": self.symbol,
            "last_seen": iso(self.last_seen),
        }
        exports.write(path, forecast, given, names, metadata)

    def stored(self) -> Stored:
        arrays, description = super().stored()
        market = {
            "inputs": self.inputs.to_json(),
            "target": self.target.to_json(),
            "rules": {"cost_bps": self.rules.cost_bps, **self.rules.beyond_cost()},
            "thresholds_bps": self.thresholds and self.thresholds._asdict(),
            "sequence_length": self.sequence_length,
            "interval_ns": nanoseconds(self.interval),
            "instruments": self.instruments,
            "symbol": self.symbol,
            "cut_off": iso(self.cut_off),
            "last_seen": iso(self.last_seen),
            "skips_absences": self.skips_absences,
        }
        return Stored(arrays, description | {"notes": {**self.notes, "market": market}})

    @classmethod
    def load(cls, path: Path) -> "ForecastModel":
        model = Model.from_stored(models.read(path), path)
        if (market := model.notes.get("market")) is None:
            raise RunError(f"{path} is not a market's model. Read it with swarm.load.")
        try:
            market = upgrade.market(market)
            thresholds = market["thresholds_bps"]
            fields: dict[str, Any] = {
                f.name: getattr(model, f.name) for f in dataclasses.fields(model)
            }
            return cls(
                **fields,
                inputs=Inputs.from_json(market["inputs"]),
                target=Target.from_json(market["target"]),
                rules=Rules(**market["rules"]),
                thresholds=thresholds and SignalThresholds(**thresholds),
                sequence_length=market["sequence_length"],
                interval=np.timedelta64(market["interval_ns"], "ns"),
                instruments=market["instruments"],
                symbol=market["symbol"],
                skips_absences=market["skips_absences"],
                cut_off=to_time(market["cut_off"]),
                last_seen=to_time(market["last_seen"]),
            )
        except (KeyError, TypeError) as error:
            raise RunError(f"The model {path} is damaged: {error!r}.") from error
