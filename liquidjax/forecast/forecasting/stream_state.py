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
from liquidjax.errors import ConfigError, DataError, RunError
from liquidjax.forecast.forecasting.history import (
    as_read_by,
    checked,
    warn_of_history,
    warn_of_members,
)
from liquidjax.forecast.forecasting.model import ForecastModel, Unrolled
from liquidjax.market import Bars, Universe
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

FORMAT = 4
_OPTIONS = ("timezone", "splits")  # Those of `read_bars` that go on applying to live bars.
_DESCRIPTION = "liquidjax_stream"
_FIRST_NAME_AT = 30  # Where a zip file has its first member's name.


class Track(NamedTuple):
    """What a stream remembers of one instrument.

    Attributes:
        bars: The latest, with all that the next bar's inputs need.
        networks: Their states, end to end.
        forecasts: The last `horizon`, of which a position is made. Of quantiles, the lowest.
        is_uneven: Whether the history's bars keep to no clock.
    """

    bars: Bars
    networks: Float[np.ndarray, " state"]
    forecasts: Series
    is_uneven: bool


class StreamState(NamedTuple):
    """All that a stream carries from bar to bar.

    Attributes:
        tracks: By symbol, which is empty for bars that have none.
        others: The latest bars of each other market, and `pauses` are theirs.
        gatherer: What `push` knows of the symbol, and of the bar that is still open.
    """

    tracks: Mapping[str, Track]
    others: tuple[Bars, ...]
    pauses: tuple[Pauses, ...]
    gatherer: Gatherer

    @classmethod
    def after(cls, model: ForecastModel, history: Bars | Universe) -> "StreamState":
        wanted = checked(model, history, fewest=WARM_UP)
        warn_of_members(model, wanted)
        warn_of_history(model, wanted)
        last = max(wanted, key=lambda bars: bars.time[-1])[-1:]
        model.inputs.warn_of_markets(last)
        found = dict(zip(wanted.symbols, model.run(wanted.members, wanted), strict=True))
        given = as_read_by(model, history)
        if model.inputs.market_wide and len(given) == 1:
            raise DataError("The model takes market-wide inputs, so stream its whole universe.")

        def track(bars: Bars) -> Track:
            unrun = Unrolled(np.zeros((0, model.output_size)), model.start())
            outputs, state = found.get(bars.symbol or "", unrun)
            volatility = model.target.volatility(bars)[len(bars) - len(outputs) :]
            forecasts, *_ = model.target.forecasts(outputs, volatility).values()
            recent = bars[-WARM_UP - 1 :]
            extra = {name: own_column(recent, name) for name in model.inputs.columns}
            is_uneven = len(bars) > 1 and clock.are_uneven(bars.time, bars.interval)
            recent = dataclasses.replace(recent, extra=extra, also=())
            return Track(recent, state, forecasts[-model.horizon :], is_uneven)

        first = wanted.members[0]
        subscription = Subscription.of(first, first.symbol or model.symbol)
        return cls(
            {bars.symbol or "": track(bars) for bars in (*given, *given.too_short)},
            tuple(latest(other, last) for other in wanted.also),
            tuple(map(Pauses.of, wanted.also)),
            Gatherer(subscription, subscription.instrument),
        )

    def save(self, model: ForecastModel, path: Path) -> None:
        with explaining_failure(path):
            if path.is_file() and path.stat().st_size and not _is_stream(path):
                raise ConfigError(f"{path} is not a saved stream, and would be lost. Name another.")
        description = {
            "format": FORMAT,
            "model": _identity(model),
            "instruments": [
                _describe(track.bars)
                | {"options": {k: v for k, v in track.bars.options.items() if k in _OPTIONS}}
                | {"is_uneven": track.is_uneven, "skips_absences": track.bars.skips_absences}
                for track in self.tracks.values()
            ],
            "markets": list(map(_describe, self.others)),
            "pauses": [pauses.to_json() for pauses in self.pauses],
            "records": self.gatherer.to_json(),
        }
        arrays: dict[str, Any] = {_DESCRIPTION: json.dumps(description, allow_nan=False).encode()}
        for number, (bars, networks, forecasts, _) in enumerate(self.tracks.values()):
            own = {name: getattr(bars, name) for name in COLUMNS}
            own |= {"networks": networks, "forecasts": forecasts, "extra": [*bars.extra.values()]}
            arrays |= {f"instrument_{number}/{name}": array for name, array in own.items()}
        for number, bars in enumerate(self.others):
            arrays |= {f"market_{number}/{name}": getattr(bars, name) for name in COLUMNS}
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
            return cls._from_parts(model, *upgrade.stream(description, arrays))
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
            raise RunError(
                f"The saved stream {path} is damaged: {error}. Start a new one from history."
            ) from error

    @classmethod
    def _from_parts(
        cls, model: ForecastModel, description: dict[str, Any], arrays: Mapping[str, Any]
    ) -> "StreamState":
        def bars_of(prefix: str, stored: Mapping[str, Any], **more: Any) -> Bars:
            columns = {name: arrays[f"{prefix}/{name}"] for name in COLUMNS}
            interval = np.timedelta64(stored["interval_ns"], "ns")
            return Bars(**columns, interval=interval, symbol=stored["symbol"], **more)

        tracks = {}
        for number, stored in enumerate(description["instruments"]):
            prefix, is_uneven = f"instrument_{number}", stored["is_uneven"]
            extra = dict(zip(model.inputs.columns, arrays[f"{prefix}/extra"], strict=True))
            read_as = {name: stored[name] for name in ("options", "skips_absences")}
            bars = bars_of(prefix, stored, extra=extra, **read_as)
            if is_uneven is None:  # Only its last bars are left to tell by.
                is_uneven = clock.are_uneven(bars.time, bars.interval)
            state = arrays[f"{prefix}/networks"], arrays[f"{prefix}/forecasts"]
            tracks[bars.symbol or ""] = Track(bars, *state, is_uneven)
        others = tuple(bars_of(f"market_{i}", m) for i, m in enumerate(description["markets"]))
        pauses = [Pauses.from_json(each) for each in description["pauses"] or ()]
        pauses = pauses or [Pauses.unknown() for _ in others]
        return cls(tracks, others, tuple(pauses), Gatherer.from_json(description["records"]))


def _describe(bars: Bars) -> dict[str, Any]:
    return {"symbol": bars.symbol, "interval_ns": nanoseconds(bars.interval)}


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
