"""What `liquidjax tune` costs on the simulated market: time, compiling and memory.

    python experiments/benchmarks/tune_cost.py
    python experiments/benchmarks/tune_cost.py --config configs/quick.py --bars 50000,500000

Each size starts with an empty compilation cache, which its later runs then find.
"""

import collections
import contextlib
import os
import tempfile
import threading
import time
from typing import Any

from absl import app, flags
from speed.workloads import fresh_processes, peak_megabytes

_CONFIG = flags.DEFINE_string("config", None, "A config file for `tune`.")
_BARS = flags.DEFINE_list("bars", ["40000"], "The sizes of market to try.")
_RUNS = flags.DEFINE_integer("runs", 2, "Runs of each size.")


def main(_: list[str]) -> None:

    config = ["--config", _CONFIG.value] if _CONFIG.value else []
    for count in map(int, _BARS.value):
        with tempfile.TemporaryDirectory() as folder:
            with fresh_processes() as pool:
                pool.submit(_simulate, count, f"{folder}/bars.dbn").result()
            for run in range(1, _RUNS.value + 1):
                places = ["--data", f"{folder}/bars.dbn", "--workdir", f"{folder}/{run}"]
                began = time.perf_counter()
                with fresh_processes() as pool:
                    compiling, peak = pool.submit(_tune, [*places, *config], folder).result()
                seconds = time.perf_counter() - began
                print(
                    f"{count:,} bars, run {run}: {seconds:.0f} s, {peak:.0f} MB,"
                    f" {compiling:.1f} s of tracing and compiling over all threads",
                    flush=True,
                )


def _simulate(count: int, path: str) -> None:
    from liquidjax import market

    market.write_dbn(market.simulate(count).bars, path)


def _tune(arguments: list[str], cache: str) -> tuple[float, float]:
    # As the command would set them, had this function not imported JAX first.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{cache}/programs"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    import jax

    from liquidjax.cli.main import main as command

    spans = collections.defaultdict(list)

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans[threading.get_ident()].append((start, end))

    jax.monitoring.register_event_time_span_listener(listen)
    with contextlib.redirect_stdout(None):
        if command(["tune", *arguments]):
            raise RuntimeError("The search failed.")
    return sum(map(_covered, spans.values())), peak_megabytes()


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of the spans' union: tracing one function includes tracing those it calls."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


if __name__ == "__main__":
    app.run(main)
