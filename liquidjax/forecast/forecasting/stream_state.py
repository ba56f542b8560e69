"""All that a stream remembers, and the file that it is saved in."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from liquidjax import lora
from liquidjax.errors import ConfigError, RunError
from liquidjax.forecast.forecasting.history import check_bars, warn_of_history, warn_of_symbol
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.market import Bars
from liquidjax.market.bars import COLUMNS, own_column
from liquidjax.market.features import WARM_UP
from liquidjax.market.live import Gatherer, Subscription, clock
from liquidjax.market.live.recent import latest
from liquidjax.market.returns import Series
from liquidjax.market.stalls import Pauses
from liquidjax.market.times import nanoseconds
from liquidjax.store import upgrade
from liquidjax.store.atomic import explaining_failure, write_atomically
from liquidjax.store.records import check_format

FORMAT = 2
_OPTIONS = ("timezone", "splits")  # Those of `read_bars` that go on applying to live bars.
_DESCRIPTION = "liquidjax_stream"
_FIRST_NAME_AT = 30  # Where a zip file has its first member's name.


class StreamState(NamedTuple):
    """All that a stream carries from bar to bar.

    Attributes:
        bars: The latest, with all that the next bar's inputs need.
        networks: Their states, end to end.
        forecasts: The last `horizon`, of which a position is made.
        gatherer: What `push` knows of the symbol, and of the bar that is still open.
        is_uneven: Whether the history's bars keep to no clock.
        pauses: Of each other market.
    """

    bars: Bars
    networks: Float[np.ndarray, " state"]
    forecasts: Series
    gatherer: Gatherer
    is_uneven: bool
    pauses: tuple[Pauses, ...]

    @classmethod
    def after(cls, model: ForecastModel, history: Bars) -> "StreamState":
        check_bars(model, history, fewest=WARM_UP)
        warn_of_symbol(model, history)
        warn_of_history(model, history)
        model.inputs.warn_of_markets(history[-1:])
        forecasts, state = model.forecast(history)
        recent = history[-WARM_UP:]
        extra = {name: own_column(recent, name) for name in model.inputs.columns}
        also = [latest(other, recent) for other in recent.also]
        subscription = Subscription.of(history, history.symbol or model.symbol)
        return cls(
            dataclasses.replace(recent, extra=extra, also=also),
            state,
            forecasts[-model.horizon :],
            Gatherer(subscription, subscription.instrument),
            clock.are_uneven(history.time, history.interval),
            tuple(map(Pauses.of, history.also)),
        )

    def save(self, model: ForecastModel, path: Path) -> None:
        with explaining_failure(path):
            if path.is_file() and path.stat().st_size and not _is_stream(path):
                raise ConfigError(f"{path} is not a saved stream, and would be lost. Name another.")
        markets = self.bars, *self.bars.also
        description = {
            "format": FORMAT,
            "model": _identity(model),
            "markets": [
                {"symbol": m.symbol, "interval_ns": nanoseconds(m.interval)} for m in markets
            ],
            "options": {k: v for k, v in self.bars.options.items() if k in _OPTIONS},
            "is_uneven": self.is_uneven,
            "pauses": [pauses.to_json() for pauses in self.pauses],
            "records": self.gatherer.to_json(),
        }
        arrays: dict[str, Any] = {
            _DESCRIPTION: json.dumps(description, allow_nan=False).encode(),
            "networks": self.networks,
            "forecasts": self.forecasts,
            "extra": np.array(list(self.bars.extra.values())),
            **{f"{n}_{i}": getattr(bars, n) for i, bars in enumerate(markets) for n in COLUMNS},
        }
        np.savez(content := io.BytesIO(), **arrays)
        write_atomically(path, [content.getvalue()])

    @classmethod
    def load(cls, model: ForecastModel, path: Path) -> "StreamState":
        if not path.is_file():
            raise RunError(f"There is no saved stream at {path}. Start one from history.")
        if not _is_stream(path):
            raise RunError(f"{path} is not a stream that `stream.save` wrote.")
        try:
            with path.open("rb") as file:
                arrays = dict(np.load(file))
            description = json.loads(arrays[_DESCRIPTION].item())
            check_format(path, description.get("format"), FORMAT)
            if unlike := [k for k, v in _identity(model).items() if description["model"][k] != v]:
                raise RunError(
                    f"{path} is the state of another model or adapter: they differ in"
                    f" {', '.join(unlike)}. Load that one, or start a new stream from history."
                )
            return cls._from_parts(model, arrays, upgrade.stream(description))
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
            raise RunError(
                f"The saved stream {path} is damaged: {error}. Start a new one from history."
            ) from error

    @classmethod
    def _from_parts(
        cls, model: ForecastModel, arrays: Mapping[str, Any], description: dict[str, Any]
    ) -> "StreamState":
        ours, *others = (
            Bars(
                **{name: arrays[f"{name}_{i}"] for name in COLUMNS},
                interval=np.timedelta64(market["interval_ns"], "ns"),
                symbol=market["symbol"],
            )
            for i, market in enumerate(description["markets"])
        )
        extra = dict(zip(model.inputs.columns, arrays["extra"], strict=True))
        bars = dataclasses.replace(ours, extra=extra, also=others, options=description["options"])
        gatherer = Gatherer.from_json(description["records"])
        is_uneven = description["is_uneven"]
        pauses = [Pauses.from_json(each) for each in description["pauses"] or ()]
        if is_uneven is None:  # Only its last bars are left to tell by.
            is_uneven = clock.are_uneven(ours.time, ours.interval)
            pauses = [Pauses.unknown() for _ in others]
        return cls(bars, arrays["networks"], arrays["forecasts"], gatherer, is_uneven, (*pauses,))


def _identity(model: ForecastModel) -> dict[str, Any]:
    """What two models must share to give the same forecasts and positions from one state."""
    scaling = {"mean": model.scaling.mean, "spread": model.scaling.spread}
    return {
        "weights": lora.fingerprint([model.params, scaling], "model").sha256,
        "kind": model.target.kind,
        "horizon": model.horizon,
        "interval_ns": nanoseconds(model.interval),
        "thresholds_bps": model.thresholds and list(model.thresholds),
        "rules": model.rules.beyond_cost(),
    }


def _is_stream(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(100)[_FIRST_NAME_AT:].startswith(_DESCRIPTION.encode())
