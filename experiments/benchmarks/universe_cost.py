"""The time and the memory of `liquidjax tune --universe all`, as the universe grows.

    python experiments/benchmarks/universe_cost.py [--instruments 50,500] [--bars 5000] [-- FLAGS]

Each size is a simulated long table, and runs in a process of its own. FLAGS go to `tune`.
"""

import contextlib
import tempfile
import time
from pathlib import Path

import pandas as pd
from absl import app, flags
from speed.workloads import fresh_processes, peak_megabytes

from liquidjax import market
from liquidjax.cli.main import main as command

_INSTRUMENTS = flags.DEFINE_list("instruments", ["50", "500"], "The sizes of universe.")
_BARS = flags.DEFINE_integer("bars", 5000, "Of each instrument.")


def write_table(count: int, path: Path) -> None:
    """They share one calendar, as the shares of one exchange do."""
    members = [market.simulate(_BARS.value, seed=seed).bars for seed in range(count)]
    names = ("open", "high", "low", "close", "volume")
    tables = (
        pd.DataFrame(
            {"time": members[0].time, "symbol": f"S{number}"} | {n: getattr(bars, n) for n in names}
        )
        for number, bars in enumerate(members)
    )
    pd.concat(tables).to_parquet(path, index=False)


def tune(arguments: list[str]) -> tuple[float, float, float]:
    began = time.perf_counter()
    with contextlib.redirect_stdout(None):
        if command(["tune", "--universe=all", *arguments]):
            raise RuntimeError("The search failed.")
    return time.perf_counter() - began, time.process_time(), peak_megabytes()


def main(arguments: list[str]) -> None:
    print("instruments       bars  seconds  CPU seconds  peak MB", flush=True)
    for count in map(int, _INSTRUMENTS.value):
        with tempfile.TemporaryDirectory() as folder, fresh_processes() as process:
            write_table(count, table := Path(folder, "table.parquet"))
            paths = [f"--data={table}", f"--workdir={folder}/run"]
            wall, cpu, peak = process.submit(tune, [*paths, *arguments[1:]]).result()
        print(f"{count:11,}{count * _BARS.value:11,}{wall:9.0f}{cpu:13.0f}{peak:9,.0f}", flush=True)


if __name__ == "__main__":
    app.run(main)
