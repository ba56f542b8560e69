"""What `liquidjax tune` costs on the simulated market: time, compiling and memory.

    python experiments/benchmarks/tune_cost.py
    python experiments/benchmarks/tune_cost.py --config configs/quick.py --bars 50000,500000
    python experiments/benchmarks/tune_cost.py --config configs/quick.py --columns 100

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
_COLUMNS = flags.DEFINE_integer("columns", 0, "Own columns to add as inputs, in a Parquet file.")
_RUNS = flags.DEFINE_integer("runs", 2, "Runs of each size.")


def main(_: list[str]) -> None:
    config = ["--config", _CONFIG.value] if _CONFIG.value else []
    if names := [f"own_{index}" for index in range(_COLUMNS.value)]:
        config.append(f"--config.features.columns={','.join(names)}")
    for count in map(int, _BARS.value):
        with tempfile.TemporaryDirectory() as folder:
            with fresh_processes() as pool:
                pool.submit(_simulate, count, names, f"{folder}/bars").result()
            for run in range(1, _RUNS.value + 1):
                places = ["--data", f"{folder}/bars", "--workdir", f"{folder}/{run}"]
                began = time.perf_counter()
                with fresh_processes() as pool:
                    job = pool.submit(_tune, [*places, *config], folder)
                    compiling, between, working, peak = job.result()
                seconds = time.perf_counter() - began
                print(
                    f"{count:,} bars, run {run}: {seconds:.0f} s, {working:.0f} CPU seconds,"
                    f" {peak:.0f} MB, {compiling:.1f} s of tracing and compiling over all threads,"
                    f" {between:.2f} s a generation outside training",
                    flush=True,
                )


def _simulate(count: int, names: list[str], path: str) -> None:
    """Each own column is the planted signal under much noise, with a gap in one row of twenty."""
    import numpy as np
    import pandas as pd

    from liquidjax import market

    bars, signal = market.simulate(count)
    if not names:
        market.write_dbn(bars, path)
        return
    rng = np.random.default_rng(0)
    table = {
        name: getattr(bars, name) for name in ("time", "open", "high", "low", "close", "volume")
    }
    for name in names:
        table[name] = np.where(rng.random(count) < 0.05, np.nan, rng.normal(signal, 30))
    pd.DataFrame(table).to_parquet(path)


def _tune(arguments: list[str], cache: str) -> tuple[float, float, float, float]:
    # As the command would set them, had this function not imported JAX first.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{cache}/programs"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["XDG_CACHE_HOME"] = cache  # Where the kernel is kept.
    import jax

    from liquidjax.cli.main import main as command
    from liquidjax.swarm import Search
    from liquidjax.swarm.training.trainer import Trainer

    searching, training = _time_calls(Search, "run"), _time_calls(Trainer, "run")
    spans = collections.defaultdict(list)

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans[threading.get_ident()].append((start, end))

    jax.monitoring.register_event_time_span_listener(listen)
    with contextlib.redirect_stdout(None):
        if command(["tune", *arguments]):
            raise RuntimeError("The search failed.")
    between = (sum(searching) - sum(training)) / len(training)
    return sum(map(_covered, spans.values())), between, time.process_time(), peak_megabytes()


def _time_calls(owner: Any, name: str) -> list[float]:
    """A list that gains the seconds of each later call of that function."""
    function, seconds = getattr(owner, name), []

    def timed(*arguments: Any, **keywords: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments, **keywords)
        seconds.append(time.perf_counter() - began)
        return result

    setattr(owner, name, timed)
    return seconds


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of the spans' union: tracing one function includes tracing those it calls."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


if __name__ == "__main__":
    app.run(main)
