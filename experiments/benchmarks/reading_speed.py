"""How long reading and features take, and how that grows with the number of bars.

python experiments/benchmarks/reading_speed.py [--bars 1000000,10000000] [--layouts all] [--cpu]
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from absl import app, flags

from liquidjax import market

_NEW_YORK = "America/New_York"


class Layout(NamedTuple):
    """A way to write a CSV file. `times` has a format for each column of the time."""

    title: str
    times: tuple[str, ...] = ("%Y-%m-%d %H:%M:%S",)
    zone: str = "UTC"
    price: Callable[[float], str] = "{:.4f}".format
    volume: Callable[[float], str] = "{:.0f}".format
    separator: str = ","
    quoted: bool = False
    encoding: str = "utf-8"
    symbol: bool = False
    footer: str = ""


def _with_comma(price: float) -> str:
    return f"{price:.4f}".replace(".", ",")


LAYOUTS = {
    "iso": Layout("ISO times"),
    "european": Layout(
        "day first, decimal commas", ("%d.%m.%Y %H:%M",), price=_with_comma, separator=";"
    ),
    "thousands": Layout(
        "$1,234.50 and 38.1K",
        price=lambda price: f"${100 * price:,.2f}",
        volume=lambda volume: f"{volume / 1000:.1f}K",
        quoted=True,
    ),
    "apart": Layout("date and time apart, AM/PM", ("%m/%d/%Y", "%I:%M %p")),
    "offsets": Layout("UTC offsets", ("%d.%m.%Y %H:%M:%S GMT%z",), _NEW_YORK),
    "zone": Layout("a named zone", (f"%Y%m%d %H:%M:%S {_NEW_YORK}",), _NEW_YORK),
    "utf16": Layout("UTF-16, tabs", ("%Y.%m.%d", "%H:%M:%S"), separator="\t", encoding="utf-16"),
    "quoted": Layout("quoted, with a symbol column", quoted=True, symbol=True),
    "spaces": Layout("spaces", ("%Y%m%d", "%H%M%S"), separator=" "),
    "footer": Layout("a footer", footer="Downloaded from a broker\n"),
}

_BARS = flags.DEFINE_list("bars", ["1000000", "10000000"], "The sizes to try.")
_LAYOUTS = flags.DEFINE_list("layouts", ["iso", "european"], f"all, or of {', '.join(LAYOUTS)}.")
_CPU = flags.DEFINE_bool("cpu", False, "Count the CPU time of all threads, for a busy machine.")


def main(_: list[str]) -> None:
    layouts = [LAYOUTS[name] for name in (LAYOUTS if _LAYOUTS.value == ["all"] else _LAYOUTS.value)]
    table = pd.DataFrame({count: _measure(count, layouts) for count in map(int, _BARS.value)})
    table["last / first"] = table.iloc[:, -1] / table.iloc[:, 0]
    print(f"Seconds:\n{table.round(2)}")


def _measure(count: int, layouts: list[Layout]) -> dict[str, float]:
    bars = market.simulate(count).bars
    with tempfile.TemporaryDirectory() as folder:
        market.write_dbn(bars, path := Path(folder, "bars.dbn.zst"))
        seconds = {"DBN, zstd": _seconds(market.read_bars, path)}
        for layout in layouts:
            write_csv(bars, layout, path := Path(folder, "bars.csv"))
            seconds[f"CSV, {layout.title}"] = _seconds(market.read_bars, path)
        seconds |= _measure_days(bars, Path(folder))
    return seconds | {"features": _seconds(market.compute_features, bars)}


def _measure_days(bars: market.Bars, folder: Path) -> dict[str, float]:
    """A file a day, as Databento delivers by default, beside the same rows in one file."""
    days, starts = np.unique(bars.time.astype("datetime64[D]"), return_index=True)
    (days_folder := folder / "days").mkdir()
    write_csv(bars, LAYOUTS["iso"], whole := folder / "whole.csv")
    header, *rows = whole.read_text().splitlines(keepends=True)
    for day, start, stop in zip(days, starts, [*starts[1:], len(bars)], strict=True):
        (days_folder / f"{day}.csv").write_text("".join([header, *rows[start:stop]]))
    return {"CSV, ISO times, a file a day": _seconds(market.read_bars, days_folder)}


def write_csv(bars: market.Bars, layout: Layout, path: Path) -> None:
    times = pa.array(bars.time.astype("datetime64[s]"), pa.timestamp("s", layout.zone))
    stamps = (pc.strftime(times, form) for form in layout.times)
    columns = dict(zip(("date", "time"), stamps, strict=False))
    for name in ("open", "high", "low", "close", "volume"):
        write = layout.volume if name == "volume" else layout.price
        values, which = np.unique(getattr(bars, name).round(4), return_inverse=True)
        columns[name] = pa.array(list(map(write, values.tolist()))).take(which)
    if layout.symbol:
        columns["symbol"] = pa.repeat("SIM", len(bars))
    style = pyarrow.csv.WriteOptions(
        delimiter=layout.separator, quoting_style="all_valid" if layout.quoted else "none"
    )
    pyarrow.csv.write_csv(pa.table(columns), path, style)
    path.write_text(path.read_text() + layout.footer, layout.encoding)


def _seconds(work: Callable[..., object], argument: object) -> float:
    clock = time.process_time if _CPU.value else time.perf_counter
    began = clock()
    work(argument)
    return clock() - began


if __name__ == "__main__":
    app.run(main)
