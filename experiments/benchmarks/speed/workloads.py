"""The particles and data that every contender gets."""

import dataclasses
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32

FEATURES = 51
_RANGES = {  # Particles, and the ranges of width, depth and batch size.
    "compact": (32, (16, 64), (1, 2), (16, 64)),
    "wide": (16, (32, 256), (1, 6), (8, 512)),
    "gru": (32, (16, 64), (0, 0), (16, 64)),
    "lstm": (32, (16, 64), (0, 0), (16, 64)),
    "grud": (32, (16, 64), (0, 0), (16, 64)),
    "ssm": (32, (16, 64), (0, 0), (16, 64)),
    "ltc": (8, (16, 64), (0, 0), (16, 64)),
}
IN_TORCH = ("cfc", "gru", "lstm", "ltc")
QUARTERS = ("scattered", "trailing", "ragged")  # The ways to leave a quarter of the steps visible.


class Data(NamedTuple):
    x: Float32[np.ndarray, "n time features"]
    y: Float32[np.ndarray, "n time 1"]
    dt: Float32[np.ndarray, "n time"]
    mask: None = None
    weight: Float32[np.ndarray, "n time"] | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    length: int
    count: int | None
    epochs: int
    seed: int
    repeats: int
    patience_seconds: float

    @property
    def cell(self) -> str:
        return "cfc" if self.name in ("compact", "wide") else self.name

    @property
    def sequences(self) -> int:
        # At length 1, 2,048 sequences would time little but the set-up. An LTC is dear enough.
        return (2048 if self.length > 1 else 16_384) // (4 if self.cell == "ltc" else 1)

    def particles(self) -> list[dict[str, Any]]:
        count, *ranges = _RANGES[self.name]
        rng = np.random.default_rng(self.seed)
        names = ("hidden_size", "backbone_depth", "batch_size")

        def draw() -> dict[str, Any]:
            sizes = (int(rng.integers(*ends, endpoint=True)) for ends in ranges)
            particle = dict(zip(names, sizes, strict=True))
            if self.cell == "cfc":
                return particle | {"dropout": 0.1}
            del particle["backbone_depth"]
            return particle | {"cell": self.cell}

        training = {"learning_rate": 1e-3, "gradient_clip": 1.0}
        return [draw() | training for _ in range(self.count or count)]

    def data(self) -> tuple[Data, Data]:
        rng = np.random.default_rng(self.seed)

        def draw(count: int) -> Data:
            x = rng.standard_normal((count, self.length, FEATURES), np.float32)
            return Data(
                x, np.tanh(x[..., :1]), 1 + rng.poisson(0.2, x.shape[:2]).astype(np.float32)
            )

        return draw(self.sequences), draw(64)

    def quarter_of(self, data: Data, way: str) -> tuple[Any, ...]:
        """`x`, `y`, `dt` and `mask`, with a quarter of the steps visible on average."""
        rng, shape = np.random.default_rng(self.seed), data.dt.shape
        if way == "scattered":
            return data.x, data.y, data.dt, rng.random(shape) < 0.25
        lengths = rng.integers(1, max(2, self.length // 2), len(data.x))
        if way == "trailing":
            return data.x, data.y, data.dt, np.arange(self.length) < lengths[:, None]
        return tuple([own[:n] for own, n in zip(part, lengths, strict=True)] for part in data[:3])

    def useful_flops(self) -> float:
        """Six operations a weight and step, for a CfC's forward and backward matrix products."""
        sizes = [(p["hidden_size"], p["backbone_depth"]) for p in self.particles()]
        weights = sum(width * (FEATURES + (depth + 4) * width + 1) for width, depth in sizes)
        return 6.0 * weights * self.sequences * self.length * self.epochs

    def time(self, train_all: Callable[[], list[float]], compiles: bool = True) -> dict[str, Any]:
        """Times a first call, and then more. `train_all` returns the validation losses.

        If the first call `compiles`, there is a second however long it took.
        """
        seconds: list[float] = []
        while len(seconds) < 1 + compiles or (
            len(seconds) <= self.repeats and seconds[-1] < self.patience_seconds
        ):
            began = time.perf_counter()
            losses = train_all()
            seconds.append(time.perf_counter() - began)
        return {
            "first_seconds": seconds[0],
            "seconds": min(seconds),  # Other tenants of a machine only ever add time.
            "slowest_seconds": max(seconds[1:] or seconds),
            "val_loss": statistics.median(losses),
        }


def peak_megabytes() -> float:
    """This process's greatest resident memory."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def fresh_processes(count: int = 1, **options: Any) -> ProcessPoolExecutor:
    """So that no contender inherits another's compiled programs, memory or threads."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), **options)
