"""How long a live stream takes over each bar.

    python experiments/benchmarks/stream_latency.py [--run RUN]

Without a run, it first searches briefly on a simulated market, with the default sizes of network
and the largest default average, of eight. Each call is timed on its own. Use a quiet machine.
"""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import databento
import numpy as np
from absl import app, flags

import liquidjax
from liquidjax import market
from liquidjax.cli import as_script
from liquidjax.market.bars import COLUMNS

RUN = flags.DEFINE_string("run", None, "A finished run on 1-minute bars. Default: a new one.")
BARS = flags.DEFINE_integer("bars", 10_000, "How many bars to time.", lower_bound=100)

HISTORY = 2_000
BRIEF = {"search.generations": 1, "search.ensemble": 8, "train.epochs": 1}


def report(name: str, call: Callable[..., Any], arguments: Iterable[Sequence]) -> None:
    milliseconds = []
    for each in arguments:
        began = time.perf_counter()
        call(*each)
        milliseconds.append(1e3 * (time.perf_counter() - began))
    median, tail = np.percentile(milliseconds, [50, 99])
    print(f"{name:8}{milliseconds[0]:10.3f}{median:10.3f}{tail:10.3f}")


def measure(folder: Path) -> None:
    bars = market.simulate(HISTORY + BARS.value).bars
    run = RUN.value or liquidjax.tune(market.simulate(10_000).bars, BRIEF, folder / "run")
    widths = [network.spec.hidden_size for network in liquidjax.load(run).model.networks]
    print(f"An average of {len(widths)} networks, of widths {widths}. Times are in ms.")
    forecaster, history, live = liquidjax.load(run), bars[:HISTORY], bars[HISTORY:]
    rows = list(zip(*(getattr(live, name) for name in COLUMNS), strict=True))
    market.write_dbn(live, folder / "live.dbn")
    records = [(record,) for record in databento.DBNStore.from_file(folder / "live.dbn")]

    print(f"{'':8}{'first':>10}{'median':>10}{'99th':>10}")
    report("update", forecaster.stream(history).update, rows)
    report("push", (stream := forecaster.stream(history)).push, records)
    report("save", stream.save, [(folder / "stream",)] * 100)


def main(_: list[str]) -> None:
    warnings.simplefilter("ignore", liquidjax.LiquidJaxWarning)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))


if __name__ == "__main__":
    with as_script():
        app.run(main)
