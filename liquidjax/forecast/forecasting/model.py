"""All that a forecast needs, and its stored form."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float32, PyTree

from liquidjax.errors import RunError
from liquidjax.market import Bars, leaks
from liquidjax.market.inputs import BUILTIN, Inputs
from liquidjax.market.linear import Har
from liquidjax.market.returns import Series
from liquidjax.market.scoring import backtest, scorecard
from liquidjax.market.scoring.backtest import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.targets import Column, Scaler, Target
from liquidjax.market.times import iso, to_time
from liquidjax.store.folder import check_format
from liquidjax.store import checkpoint, orbax_io, packing
from liquidjax.networks import BUILT_IN, CfC, Family, Spec

FORMAT = 3
_USUAL_FORMAT = 2  # Of a model that needs nothing newer, so that earlier releases still open it.
_ABSENT_FROM_FORMAT_1: dict[str, Any] = {
    "kind": "return",
    "har": None,
    "trial": None,
    "companions": [],
}
_TIMES = ("cut_off", "last_seen")
_PLAIN = ("kind", "horizon", "sequence_length", "symbol")
_TRAINING = ("hyperparameters", "epochs", "trial")


class Network(NamedTuple):
    """A trained network, with how it was trained (for `refit`) and in which trial."""

    spec: Spec
    params: PyTree
    hyperparameters: dict[str, float]
    epochs: int
    trial: int | None = None
    cell: str = CfC.name

    @property
    def family(self) -> Family:
        if self.cell == CfC.name:
            return CfC(self.spec.mode, self.spec.activation, self.spec.mixed_memory)
        return BUILT_IN[self.cell]

    @property
    def is_whole(self) -> bool:
        found, wanted = jax.tree.map(np.shape, [self.params, self.family.shapes(self.spec)])
        return found == wanted

    def describe(self) -> dict[str, Any]:
        training = {name: getattr(self, name) for name in _TRAINING}
        return {"spec": self.family.to_json(self.spec), **training}

    @classmethod
    def described(cls, description: dict[str, Any], params: PyTree, cell: str) -> "Network":
        training = {name: description[name] for name in _TRAINING}
        return cls(BUILT_IN[cell].from_json(description["spec"]), params, **training, cell=cell)


@dataclasses.dataclass(frozen=True, eq=False)
class ForecastModel:
    """
    Attributes:
        networks: The winner, then any runners-up whose forecasts are averaged with its own.
        thresholds: Only for the `kind` "return".
        har: Only for "volatility": what its forecasts are judged against.
        column: Only for "column": the user's own target.
        cut_off: The last bar given to the run, holdout included.
        last_seen: The last bar that trained or selected a network.
    """

    networks: tuple[Network, ...]
    scaler: Scaler
    kind: str
    horizon: int
    thresholds: SignalThresholds | None
    har: Har | None
    sequence_length: int
    rules: Rules
    interval: np.timedelta64
    symbol: str | None
    cut_off: np.datetime64
    last_seen: np.datetime64
    inputs: Inputs = BUILTIN
    column: Column | None = None

    @property
    def target(self) -> Target:
        return Target(self.kind, self.horizon, self.scaler.volatility_floor, self.column)

    def scaled_inputs(self, bars: Bars) -> Float32[np.ndarray, "bars inputs"]:
        return self.scaler.apply_in_place(self.inputs.compute(bars))

    def positions(self, bars: Bars, rows: slice, forecast: Series) -> Series:
        """At each of `rows`, from forecasts that end with theirs. NaN if they are not traded."""
        count = rows.stop - rows.start
        if self.thresholds is None:
            return np.full(count, np.nan)
        asked = backtest.positions(forecast, self.thresholds, self.horizon)[-count:]
        return self.rules.allowed(asked, self.rules.sizes(bars, rows))

    def score(
        self, bars: Bars, rows: slice, forecast: Series, position: Series
    ) -> scorecard.Scorecard:
        """Scores anyone's forecasts of this model's target."""
        if self.column is not None:
            return scorecard.score_column(bars, rows, forecast, self.target)
        if self.har is not None:
            return scorecard.score_volatility(bars, rows, forecast, self.target, self.har)
        return scorecard.score_returns(bars, rows, forecast, position, self.horizon, self.rules)

    def unless_leaky(self, card: scorecard.Scorecard, bars: Bars) -> scorecard.Scorecard:
        """The scorecard, but with no verdict if an input seems to know the future on these bars."""
        suspects = leaks.suspect_inputs(bars, self.inputs.columns, self.target)
        return card.without_verdict(suspects[0]) if suspects else card

    def save(self, path: Path) -> None:
        checkpoint.save(path, *self._parts())

    @classmethod
    def load(cls, path: Path) -> "ForecastModel":
        arrays, description = checkpoint.load(path)
        check_format(path, description.get("format"), FORMAT)
        if "targets" in description:
            raise RunError(f"{path} is an adapter, not a model. Give its run, and it as --adapter.")
        if description["format"] == 1:
            description = _ABSENT_FROM_FORMAT_1 | description
        try:
            model = cls._from_parts(arrays, description)
        except (KeyError, TypeError) as error:
            raise RunError(f"The model {path} is damaged: {error!r}.") from error
        if not all(network.is_whole for network in model.networks):
            raise RunError(f"The model {path} is damaged: its weights do not fit its description.")
        return model

    def to_bytes(self) -> bytes:
        """A form in which to send it to another host."""
        return packing.pack(self._parts())

    @classmethod
    def from_bytes(cls, packed: bytes) -> "ForecastModel":
        return cls._from_parts(*packing.unpack(packed))

    def _parts(self) -> orbax_io.Content:
        winner, *companions = self.networks
        arrays = {
            "params": winner.params,
            "scaler": {"mean": self.scaler.mean, "spread": self.scaler.spread},
            **{f"companion_{i}": network.params for i, network in enumerate(companions)},
        }
        newer = {
            "inputs": None if self.inputs == BUILTIN else self.inputs.to_json(),
            "column": self.column and self.column._asdict(),
            "rules": self.rules.beyond_cost(),
            **({} if winner.cell == CfC.name else {"cell": winner.cell}),
        }
        description = {
            **({"format": FORMAT, **newer} if any(newer.values()) else {"format": _USUAL_FORMAT}),
            "cost_bps": self.rules.cost_bps,
            **winner.describe(),
            "companions": [network.describe() for network in companions],
            "volatility_floor": self.scaler.volatility_floor,
            "thresholds_bps": self.thresholds and self.thresholds._asdict(),
            "har": self.har and self.har._asdict(),
            "interval_ns": int(self.interval.astype(np.int64)),
            **{name: iso(getattr(self, name)) for name in _TIMES},
            **{name: getattr(self, name) for name in _PLAIN},
        }
        return arrays, description

    @classmethod
    def _from_parts(cls, arrays: dict[str, Any], description: dict[str, Any]) -> "ForecastModel":
        fields: dict[str, Any] = {name: description[name] for name in _PLAIN}
        fields |= {name: to_time(description[name]) for name in _TIMES}
        cell = description.get("cell", CfC.name)
        companions = [
            Network.described(companion, arrays[f"companion_{i}"], cell)
            for i, companion in enumerate(description["companions"])
        ]
        thresholds, har = description["thresholds_bps"], description["har"]
        inputs, column, rules = map(description.get, ("inputs", "column", "rules"))
        return cls(
            networks=(Network.described(description, arrays["params"], cell), *companions),
            scaler=Scaler(**arrays["scaler"], volatility_floor=description["volatility_floor"]),
            thresholds=thresholds and SignalThresholds(**thresholds),
            har=har and Har(**har),
            rules=Rules(description["cost_bps"], **rules or {}),
            inputs=Inputs.from_json(inputs) if inputs else BUILTIN,
            column=column and Column(**column),
            interval=np.timedelta64(description["interval_ns"], "ns"),
            **fields,
        )
