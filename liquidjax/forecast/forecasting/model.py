"""A market's model: a `swarm.Model`, with its inputs, its target and its trading rules."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from liquidjax.errors import RunError
from liquidjax.market import Bars, leaks
from liquidjax.market.bars import elapsed
from liquidjax.market.features import WARM_UP
from liquidjax.market.inputs import Inputs
from liquidjax.market.returns import Series
from liquidjax.market.scoring import backtest
from liquidjax.market.scoring.backtest import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.targets import TARGETS, Target
from liquidjax.market.times import iso, nanoseconds, to_time
from liquidjax.store import exports, models
from liquidjax.store.arrays import Stored
from liquidjax.swarm import Model, Scaling

_BARS_AT_ONCE = 4096
_EXPORT_FORMATS = {np.float32: 1, np.float64: 2}  # By the precision of `features`.
_MOST_SPREADS = 2**14  # This far from zero, float32 rounds a column by a thousandth of its spread.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ForecastModel(Model):
    """All that a forecast needs.

    Attributes:
        thresholds: None unless the target is traded.
        cut_off: The last bar given to the run, holdout included.
        last_seen: The last bar that trained or selected a network.
    """

    scaling: Scaling = dataclasses.field()  # It has no default here.
    inputs: Inputs
    target: Target
    rules: Rules
    thresholds: SignalThresholds | None
    sequence_length: int
    interval: np.timedelta64
    symbol: str | None
    cut_off: np.datetime64
    last_seen: np.datetime64

    @property
    def horizon(self) -> int:
        return self.target.horizon

    @property
    def unscaled(self) -> Model:
        """The same networks, for inputs that are scaled already."""
        return Model(networks=self.networks, has_memory=self.has_memory)

    def forecast(self, bars: Bars) -> tuple[Series, Float[np.ndarray, " state"]]:
        """A forecast for each bar after warm-up, and the state after the last.

        The holdout, `predict` and the start of a stream all forecast by this.
        """
        forecasts, state = [np.zeros(0)], self.start()
        for first in range(WARM_UP, len(bars), _BARS_AT_ONCE):
            part, rows = bars[first - WARM_UP : first + _BARS_AT_ONCE], slice(WARM_UP, None)
            outputs, state = self.unroll(
                state, self.inputs.compute(part)[rows], elapsed(part)[rows]
            )
            forecasts.append(self.target.frame(part).restore(outputs[:, 0], rows))
        return np.concatenate(forecasts), state

    def positions(self, bars: Bars, rows: slice, forecast: Series) -> Series:
        """At each of `rows`, from forecasts that end with theirs. NaN if they are not traded."""
        count = rows.stop - rows.start
        if self.thresholds is None:
            return np.full(count, np.nan)
        asked = backtest.positions(forecast, self.thresholds, self.horizon)[-count:]
        return self.rules.allowed(asked, self.rules.sizes(bars, rows))

    def unless_leaky(self, card: Scorecard, bars: Bars) -> Scorecard:
        """The scorecard, but with no verdict if an input seems to know the future on these bars."""
        suspects = leaks.suspect_inputs(bars, self.inputs.columns, self.target)
        return card.without_verdict(suspects[0]) if suspects else card

    def export(self, path: str | os.PathLike) -> None:
        """Writes one step as ONNX, from raw features to a forecast in the target's own units."""
        inputs, target, step = self.inputs, self.target, self.as_function()
        origins = np.zeros(len(inputs.names))
        origins[inputs.builtin_count :][: len(inputs.origins)] = inputs.origins
        is_far = np.abs(origins) > _MOST_SPREADS * self.scaling.spread
        precision = np.float64 if is_far.any() else np.float32

        def forecast(features: Array, dt: Array, volatility: Array, state: Array) -> list[Array]:
            output, state = step(state, (features - origins).astype(np.float32), dt)
            origin, unit = target.origin_and_unit(jnp.maximum(volatility, target.floor_bps))
            return [array.astype(np.float32) for array in (origin + output * unit, state)]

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
        exports.write(path, forecast, given, ["forecast", "next_state"], metadata)

    def stored(self) -> Stored:
        arrays, description = super().stored()
        market = {
            "inputs": self.inputs.to_json(),
            "target": {"kind": self.target.kind, **vars(self.target)},
            "rules": {"cost_bps": self.rules.cost_bps, **self.rules.beyond_cost()},
            "thresholds_bps": self.thresholds and self.thresholds._asdict(),
            "sequence_length": self.sequence_length,
            "interval_ns": nanoseconds(self.interval),
            "symbol": self.symbol,
            "cut_off": iso(self.cut_off),
            "last_seen": iso(self.last_seen),
        }
        return Stored(arrays, description | {"notes": {**self.notes, "market": market}})

    @classmethod
    def load(cls, path: Path) -> "ForecastModel":
        model = Model.from_stored(models.read(path), path)
        if (market := model.notes.get("market")) is None:
            raise RunError(f"{path} is not a market's model. Read it with swarm.load.")
        try:
            target, thresholds = dict(market["target"]), market["thresholds_bps"]
            fields: dict[str, Any] = {
                f.name: getattr(model, f.name) for f in dataclasses.fields(model)
            }
            return cls(
                **fields,
                inputs=Inputs.from_json(market["inputs"]),
                target=TARGETS[target.pop("kind")](**target),
                rules=Rules(**market["rules"]),
                thresholds=thresholds and SignalThresholds(**thresholds),
                sequence_length=market["sequence_length"],
                interval=np.timedelta64(market["interval_ns"], "ns"),
                symbol=market["symbol"],
                cut_off=to_time(market["cut_off"]),
                last_seen=to_time(market["last_seen"]),
            )
        except (KeyError, TypeError) as error:
            raise RunError(f"The model {path} is damaged: {error!r}.") from error
