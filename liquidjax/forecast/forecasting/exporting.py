"""One step of a model as an ONNX file, for use outside Python."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Float32

import liquidjax
from liquidjax.errors import ConfigError
from liquidjax.market.targets import CLIP
from liquidjax.market.times import iso, nanoseconds
from liquidjax.store.atomic import explaining_failure, write_atomically
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.forecasting.step import Step
from liquidjax.store.paths import local_path

_FORMATS = {np.float32: 1, np.float64: 2}  # By the precision of `features`.
_MOST_SPREADS = 2**14  # This far from zero, float32 rounds a column by a thousandth of its spread.
_PRODUCER = "liquidjax"

Number = Float32[np.ndarray, " 1"]
State = Float32[np.ndarray, " state"]


def export(model: ForecastModel, path: str | os.PathLike) -> None:
    try:
        from liquidjax.forecast.forecasting.onnx_tracing import Vector, trace
    except ModuleNotFoundError as error:
        raise ConfigError("Exporting needs the extra `onnx`. Run: pip install onnx") from error

    out = local_path(path)
    with explaining_failure(out):
        if out.is_file() and out.stat().st_size and not _is_export(out):
            raise ConfigError(f"{out} is not an exported model, and would be lost. Name another.")
    step, inputs, scaler = Step(model, np.float32), model.inputs, model.scaler
    origins = np.zeros(len(inputs.names))
    origins[inputs.builtin_count :][: len(inputs.origins)] = inputs.origins
    is_far = np.abs(origins) > _MOST_SPREADS * scaler.spread
    precision = np.float64 if is_far.any() else np.float32

    def forecast(
        features: Float[np.ndarray, " inputs"], dt: Number, volatility: Number, state: State
    ) -> tuple[Number, State]:
        x = ((features - origins).astype(np.float32) - scaler.mean) / scaler.spread
        x = np.minimum(np.maximum(np.where(np.isnan(x), 0, x), -CLIP), CLIP)
        output, state = step(x, dt, state)
        origin, unit = model.target.origin_and_unit(np.maximum(volatility, scaler.volatility_floor))
        return origin + output * unit, state

    row, number, states = Vector(len(origins), precision), Vector(1), Vector(step.state_size)
    graph = trace(
        forecast,
        {"features": row, "dt": number, "volatility": number, "state": states},
        {"forecast": number, "next_state": states},
    )
    graph.producer_name, graph.producer_version = _PRODUCER, liquidjax.__version__
    for key, value in {"format": _FORMATS[precision], **_metadata(model)}.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    write_atomically(out, [graph.SerializeToString()])


def _metadata(model: ForecastModel) -> dict[str, Any]:
    return {
        "features": model.inputs.names,
        "interval_seconds": nanoseconds(model.interval) / 1e9,
        "kind": model.kind,
        "horizon": model.horizon,
        "thresholds_bps": model.thresholds and model.thresholds._asdict(),
        "rules": vars(model.rules),
        "symbol": model.symbol,
        "last_seen": iso(model.last_seen),
    }


def _is_export(path: Path) -> bool:
    """Such a file starts with its version, in two bytes, and then its producer's name."""
    with path.open("rb") as file:
        return file.read(20)[2:].startswith(bytes([0x12, len(_PRODUCER)]) + _PRODUCER.encode())
