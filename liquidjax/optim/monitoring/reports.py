"""What the monitor reports, as plain data."""

import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Any

import jax
import psutil


class Plain:
    """For a dataclass of results."""

    def to_json(self: Any) -> dict[str, Any]:
        """Returns its fields as strict JSON takes them: a figure that is not finite is None."""
        return _strict(dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convergence(Plain):
    """How training has gone. A figure that is unknown, or not finite, is None.

    Attributes:
        steps: Optimizer steps.
        first_loss: The first loss; None if it left the window before it was followed.
        best_loss: The lowest.
        loss: The mean over the last window.
        rate: Minus the loss's slope over that window: what one step gains.
        relative_rate: That, as a share of the loss.
        trend: "falling", "flat" or "rising"; None while there are too few losses, or broken ones.
        flags: Every flag raised so far; but "plateaued" only if it holds now.
        metrics: Each metric's statistics over the last window.
    """

    steps: int
    first_loss: float | None
    best_loss: float | None
    loss: float | None
    rate: float | None
    relative_rate: float | None
    trend: str | None
    flags: tuple[str, ...]
    metrics: dict[str, dict[str, Any]] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Usage(Plain):
    """What training has cost.

    Attributes:
        steps: Optimizer steps.
        seconds: The steps' total time.
        step_seconds: Their mean time; None before the first.
        host_mb: This process's resident memory.
        device_mb: In use on the local accelerators; None on a CPU.
        peak_host_mb: The most resident memory that this process has had.
        peak_device_mb: The most that the accelerators have held in this process.
    """

    steps: int
    seconds: float
    step_seconds: float | None
    host_mb: float
    device_mb: float | None
    peak_host_mb: float
    peak_device_mb: float | None


def host_megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def peak_host_megabytes() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def device_megabytes(figure: str) -> float | None:
    every = [device.memory_stats() or {} for device in jax.local_devices()]
    known = [stats[figure] for stats in every if figure in stats]
    return sum(known) / 1e6 if known else None


def finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _strict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return finite(value) if isinstance(value, float) else value
