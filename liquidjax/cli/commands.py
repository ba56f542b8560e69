"""What each command does with its flags. Each returns its text for standard output."""

import functools
import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import liquidjax
from liquidjax import market
from liquidjax.cli.overrides import build_config, stated_config
from liquidjax.errors import ConfigError, DataError, RunError, warn
from liquidjax.market.bars import describe
from liquidjax.market.io.csv_writer import write_csv
from liquidjax.market.io.reading import between
from liquidjax.market.io.writing import writer_for
from liquidjax.market.scoring.scorecard import explain_nulls
from liquidjax.market.times import iso
from liquidjax.report import tables
from liquidjax.report.diagnostics import race_text, sensitivity_text
from liquidjax.storage.atomic import check_apart


def search(flags: Namespace) -> str:
    config = build_config(flags.config, flags.overrides)
    if flags.data is not None:
        bars = _read(flags, flags.start)
    elif options := _reading_options(flags):
        flag = next(iter(options)).replace("_", "-")
        raise ConfigError(f"--{flag} is for the file that --data names. Give --data too.")
    else:
        print("No --data: using a simulated market with a planted signal.", file=sys.stderr)
        bars = between(market.simulate().bars, flags.start, flags.end)
    from liquidjax.cli import cluster  # It imports JAX, which `inspect` and `simulate` do without.

    cluster.join(flags)
    work = functools.partial(
        getattr(liquidjax, flags.command), config=config, workdir=flags.workdir
    )
    try:
        run = work(bars)
    except RunError as error:
        if "on other data" not in str(error) or (earlier := _cut_last(flags, bars)) is None:
            raise
        run = work(earlier)
        warn("This run keeps the bars that it began with, which data beyond its cuts had shaped.")
    origin = "" if flags.data is not None else " (a simulated market)"
    return f"\n{run}\nSaved in {run.path}{origin}. Its report.html has the charts."


def refit(flags: Namespace) -> str:
    liquidjax.refit(flags.run, _read(flags, flags.start), flags.out)
    return f"Saved in {flags.out}. It trained on every bar, so it has no verdict of its own."


def adapt(flags: Namespace) -> str:
    config = stated_config(flags.config, flags.overrides)
    if unread := [k for k in flags.overrides if k != "seed" and not k.startswith("adapter.")]:
        warn(f"`adapt` reads only seed and the adapter keys, not {', '.join(unread)}.")
    adaptation = liquidjax.adapt(
        flags.run, _read(flags), flags.out, config, adapter=flags.adapter, start=flags.start
    )
    return f"\n{adaptation}\nSaved in {flags.out}."


def adapter(flags: Namespace) -> str:
    from liquidjax.cli.adapter_commands import ACTIONS  # It imports JAX.

    return ACTIONS[flags.action](flags)


def predict(flags: Namespace) -> str:
    out = Path(flags.out).expanduser()
    _refuse_overwriting(out, unless=lambda path: _starts_with(path, b"time,forecast,position"))
    table = liquidjax.load(flags.run, flags.adapter).predict(_read(flags), flags.start)
    write_csv(table, out)
    print(f"Wrote {len(table):,} forecasts to {out}.", file=sys.stderr)
    return ""


def backtest(flags: Namespace) -> str:
    forecaster = liquidjax.load(flags.run, flags.adapter)
    card = forecaster.backtest(_read(flags), flags.start, flags.cost_bps)
    reasons = explain_nulls(card.figures, forecaster.horizon)
    if flags.json:
        return _json(card.figures | {"verdict": card.verdict, "reasons": reasons})
    return tables.backtest_text(card.figures, card.verdict, reasons)


def report(flags: Namespace) -> str:
    return f"Wrote {liquidjax.Run(flags.run).write_report()}."


def sensitivity(flags: Namespace) -> str:
    from liquidjax.cli import diagnostics

    result = diagnostics.sensitivity(flags, _reading_options(flags))
    saved = f"Saved in {flags.run}, as sensitivity.json and in report.html."
    return _json(result) if flags.json else f"{sensitivity_text(result)}\n{saved}"


def optimizers(flags: Namespace) -> str:
    from liquidjax.cli import diagnostics

    result = diagnostics.optimizers(flags, _reading_options(flags))
    return _json(result) if flags.json else race_text(result)


def inspect(flags: Namespace) -> str:
    bars = _read(flags, flags.start)
    description = describe(bars) | {"volume": float(bars.volume.sum())}
    if bars.columns:
        names = dict.fromkeys(re.findall(r"\bvolume=([^,;]+)", bars.columns))
        description["volume_column"] = ", ".join(names) or None
    return _json(description) if flags.json else tables.bars_text(description)


def convert(flags: Namespace) -> str:
    out = Path(flags.out).expanduser()
    write = writer_for(out)
    check_apart(out, [Path(flags.data).expanduser()])
    _refuse_overwriting(out, unless=lambda _: False)
    write(bars := _read(flags, flags.start), out)
    if bars.may_end_unfinished and flags.end is None:
        warn(
            f"The last bar may be unfinished, which {flags.out} does not show. Leave it out with"
            f" --end {iso(bars.time[-1])}"
        )
    return f"Wrote {bars}, to {flags.out}."


def simulate(flags: Namespace) -> str:
    _refuse_overwriting(Path(flags.out).expanduser(), unless=_is_simulated)
    names = ("bars", "strength", "drift_bps", "bounce_bps", "flip_at", "seed")
    bars = market.simulate(**{name: getattr(flags, name) for name in names if name in flags}).bars
    market.write_dbn(bars, flags.out)
    return f"Wrote {bars}, to {flags.out}."


COMMANDS: dict[str, Callable[[Namespace], str]] = {
    "tune": search,
    "train": search,
    "refit": refit,
    "adapt": adapt,
    "adapter": adapter,
    "predict": predict,
    "backtest": backtest,
    "report": report,
    "sensitivity": sensitivity,
    "optimizers": optimizers,
    "inspect": inspect,
    "convert": convert,
    "simulate": simulate,
}


def _read(flags: Namespace, start: str | None = None) -> market.Bars:
    return market.read_bars(flags.data, start=start, end=flags.end, **_reading_options(flags))


def _cut_last(flags: Namespace, bars: market.Bars) -> market.Bars | None:
    """The bars cut only after they were built, which a run of an earlier release was given."""
    if flags.data is None or not (flags.start or flags.end):
        return None
    try:
        whole = market.read_bars(flags.data, **_reading_options(flags))
        return between(whole, flags.start, flags.end) if whole.symbol == bars.symbol else None
    except DataError:
        return None


def _reading_options(flags: Namespace) -> dict[str, Any]:
    names = ("symbol", "interval", "timezone", "date_order", "decimal", "columns")
    given = {name: getattr(flags, name) for name in (*names, "max_bars", "max_mb")}
    return {name: value for name, value in given.items() if value is not None}


def _refuse_overwriting(out: Path, unless: Callable[[Path], bool]) -> None:
    """A command replaces its own earlier output, and never a download or a part of a run."""
    if out.is_file() and out.stat().st_size and not unless(out):
        raise ConfigError(f"--out would overwrite {out}. Remove it, or choose another name.")


def _starts_with(path: Path, header: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(header)) == header


def _is_simulated(path: Path) -> bool:
    try:
        return market.read_bars(path).symbol == "SIM"
    except DataError:
        return False


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False)
