"""Whether a long walk-forward keeps compiling or growing: its cost, ten periods at a time.

    python experiments/benchmarks/walk_forward_cost.py --update adapt [--backend jax]

A small search on 6,000 simulated bars is followed by periods of 300 bars.
"""

import contextlib
import dataclasses
import io
import re
import tempfile
import time

import jax
import numpy as np
import psutil
from absl import app, flags, logging

import liquidjax
from liquidjax import market

_UPDATE = flags.DEFINE_string("update", "adapt", "none, adapt, refit or tune.")
_BACKEND = flags.DEFINE_string("backend", "auto", "For swarm.backend.")
_PERIODS = flags.DEFINE_integer("periods", 100, "How many periods.")
_FIRST_BARS, _PERIOD_BARS = 6000, 300
_SEARCH = {
    "search.particles": 2,
    "search.generations": 1,
    "search.ensemble": 2,
    "space.hidden_size": (9, 16),
    "space.backbone_depth": (1, 1),
    "train.epochs": 2,
}


class Meter(io.StringIO):
    """Stands in for standard error, and takes a reading as the progress tells of a period."""

    programs = 0

    def count(self, event: str, *_: float, **__: object) -> None:
        self.programs += event.endswith("backend_compile_duration")

    def write(self, text: str) -> int:
        match = re.match(r"Period (\d+)/", text)
        if match and ((period := int(match[1])) <= 2 or period % 10 == 0):
            megabytes = psutil.Process().memory_info().rss / 1e6
            print(f"{period:6}  {self.programs:8}  {megabytes:4.0f}  {time.process_time():11.1f}")
        return len(text)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    bars = market.simulate(_FIRST_BARS + _PERIODS.value * _PERIOD_BARS).bars
    bars = dataclasses.replace(bars, time=bars.time[0] + bars.interval * np.arange(len(bars)))
    schedule = {"first": bars.time[_FIRST_BARS], "every": f"{_PERIOD_BARS}min"}
    config, meter = _SEARCH | {"swarm.backend": _BACKEND.value}, Meter()
    jax.monitoring.register_event_duration_secs_listener(meter.count)
    print("period  programs    MB  CPU seconds")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(meter):
        liquidjax.walk_forward(bars, config, folder, update=_UPDATE.value, **schedule)


if __name__ == "__main__":
    app.run(main)
