"""All that a forecast needs, and its stored form."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from liquidjax import cfc
from liquidjax.cfc import parameters
from liquidjax.errors import RunError
from liquidjax.market.backtest import Thresholds
from liquidjax.market.scaling import Scaler
from liquidjax.market.times import iso, to_time
from liquidjax.runs.folder import check_format
from liquidjax.storage import checkpoint, orbax_io

FORMAT = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """
    Attributes:
        cut_off: The last bar given to the run, holdout included.
        last_seen: The last bar that trained or selected the network.
        hyperparameters, epochs: How it was trained, for `refit`.
    """

    spec: cfc.Spec
    params: parameters.Params
    scaler: Scaler
    thresholds: Thresholds
    horizon: int
    sequence_length: int
    cost_bps: float
    interval: np.timedelta64
    symbol: str | None
    cut_off: np.datetime64
    last_seen: np.datetime64
    hyperparameters: dict[str, float]
    epochs: int

    def save(self, path: Path) -> None:
        checkpoint.save(path, *self._parts())

    @classmethod
    def load(cls, path: Path) -> "Model":
        arrays, description = checkpoint.load(path)
        check_format(path, description.get("format"), FORMAT)
        try:
            model = cls._from_parts(arrays, description)
        except (KeyError, TypeError) as error:
            raise RunError(f"The model {path} is damaged: {error!r}.") from error
        if jax.tree.map(np.shape, model.params) != parameters.shapes(model.spec):
            raise RunError(f"The model {path} is damaged: its weights do not fit its description.")
        return model

    def to_bytes(self) -> bytes:
        """A form in which to send it to another host."""
        return orbax_io.pack(self._parts())

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Model":
        return cls._from_parts(*orbax_io.unpack(packed))

    def _parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        scaler = {"mean": self.scaler.mean, "spread": self.scaler.spread}
        description = {
            "format": FORMAT,
            "spec": dataclasses.asdict(self.spec),
            "volatility_floor": self.scaler.volatility_floor,
            "thresholds_bps": self.thresholds._asdict(),
            "interval_ns": int(self.interval.astype(np.int64)),
            **{name: iso(getattr(self, name)) for name in _TIMES},
            **{name: getattr(self, name) for name in _PLAIN},
        }
        return {"params": self.params, "scaler": scaler}, description

    @classmethod
    def _from_parts(cls, arrays: dict[str, Any], description: dict[str, Any]) -> "Model":
        fields: dict[str, Any] = {name: description[name] for name in _PLAIN}
        fields |= {name: to_time(description[name]) for name in _TIMES}
        return cls(
            spec=cfc.Spec(**description["spec"]),
            params=arrays["params"],
            scaler=Scaler(**arrays["scaler"], volatility_floor=description["volatility_floor"]),
            thresholds=Thresholds(**description["thresholds_bps"]),
            interval=np.timedelta64(description["interval_ns"], "ns"),
            **fields,
        )


_TIMES = ("cut_off", "last_seen")
_PLAIN = ("horizon", "sequence_length", "cost_bps", "symbol", "hyperparameters", "epochs")
