"""How long reading and features take, and how that grows with the number of bars.

python experiments/reading_speed.py [--bars 1000000,10000000]
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from absl import app, flags

from liquidjax import market

_BARS = flags.DEFINE_list("bars", ["1000000", "10000000"], "The sizes to try.")


def main(_: list[str]) -> None:
    rows = {}
    for count in map(int, _BARS.value):
        bars = market.simulate(count).bars
        with tempfile.TemporaryDirectory() as folder:
            paths = _write(bars, Path(folder))
            rows[count] = {name: _seconds(market.read_bars, path) for name, path in paths.items()}
        rows[count]["features"] = _seconds(market.compute_features, bars)
    table = pd.DataFrame(rows)
    table["last / first"] = table.iloc[:, -1] / table.iloc[:, 0]
    print(f"Seconds:\n{table.round(2)}")


def _write(bars: market.Bars, folder: Path) -> dict[str, Path]:
    paths = {
        "DBN, zstd": folder / "bars.dbn.zst",
        "CSV, ISO times": folder / "iso.csv",
        "CSV, day first, decimal commas": folder / "european.csv",
    }
    dbn, iso, european = paths.values()
    market.write_dbn(bars, dbn)
    times = pa.array(bars.time.astype("datetime64[s]"))
    figures = {
        name: np.round(getattr(bars, name), 4)
        for name in ("open", "high", "low", "close", "volume")
    }
    pyarrow.csv.write_csv(pa.table({"time": times, **figures}), iso)
    texts = {n: pc.replace_substring(pc.cast(v, pa.string()), ".", ",") for n, v in figures.items()}
    table = pa.table({"time": pc.strftime(times, "%d.%m.%Y %H:%M"), **texts})
    pyarrow.csv.write_csv(table, european, pyarrow.csv.WriteOptions(delimiter=";"))
    return paths


def _seconds(work: Callable[..., object], argument: object) -> float:
    began = time.perf_counter()
    work(argument)
    return time.perf_counter() - began


if __name__ == "__main__":
    app.run(main)
