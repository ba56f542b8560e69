"""What each command does with its flags. Each returns its text for standard output."""

import contextlib
import dataclasses
import functools
import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import liquidjax
from liquidjax import market
from liquidjax.cli import data, walk_forward
from liquidjax.cli.overrides import stated_config
from liquidjax.config import own_columns
from liquidjax.errors import ConfigError, DataError, RunError, keeping_warnings, warn
from liquidjax.market.io.csv_writer import write_csv
from liquidjax.market.io.reading import between
from liquidjax.market.io.writing import writer_for
from liquidjax.market.scoring.scorecard import explain_nulls
from liquidjax.market.times import DAY, iso
from liquidjax.market.universe.members import describe, reading_warnings
from liquidjax.report import tables
from liquidjax.report.diagnostics import race_text, sensitivity_text
from liquidjax.store.atomic import check_apart
from liquidjax.store.paths import local_path
from liquidjax.store.runs import WALK_MANIFEST

_FORECASTS_HEADER = re.compile(
    rb"time(,symbol)?(,forecast(,volatility_bps)?|(,q[\d.]+)+),position"
    rb"(,in_sample(,close|,symbol|,leak)*)?\r?\n"
)


def search(flags: Namespace) -> str:
    config = stated_config(flags.config, flags.overrides)
    if flags.data is not None:
        bars = data.read(flags, flags.start, own_columns(config))
    elif options := data.options(flags):
        flag = next(iter(options)).replace("_", "-")
        raise ConfigError(f"--{flag} is for the file that --data names. Give --data too.")
    else:
        print("No --data: using a simulated market with a planted signal.", file=sys.stderr)
        bars = between(market.simulate().bars, flags.start, flags.end)
        bars = dataclasses.replace(bars, also=data.other_markets(flags))
    from liquidjax.cli import cluster  # It imports JAX, which `inspect` and `simulate` do without.

    cluster.join(flags)
    work = functools.partial(
        getattr(liquidjax, flags.command), config=config, workdir=flags.workdir
    )
    run = _resumed(work, bars, _earlier_readings(flags, bars))
    origin = "" if flags.data is not None else " (a simulated market)"
    return f"\n{run}\nSaved in {run.path}{origin}. Its report.html has the charts."


def refit(flags: Namespace) -> str:
    liquidjax.refit(flags.run, data.read_for_model(flags, flags.start), flags.out)
    return f"Saved in {flags.out}. It trained on every bar, so it has no verdict of its own."


def adapt(flags: Namespace) -> str:
    config = stated_config(flags.config, flags.overrides)
    if unread := [k for k in flags.overrides if k != "seed" and not k.startswith("adapter.")]:
        warn(f"`adapt` reads only seed and the adapter keys, not {', '.join(unread)}.")
    bars = data.read_for_model(flags)
    adaptation = liquidjax.adapt(
        flags.run, bars, flags.out, config, adapter=flags.adapter, start=flags.start
    )
    return f"\n{adaptation}\nSaved in {flags.out}."


def adapter(flags: Namespace) -> str:
    from liquidjax.cli.adapter_commands import ACTIONS  # It imports JAX.

    return ACTIONS[flags.action](flags)


def predict(flags: Namespace) -> str:
    out = local_path(flags.out)
    check_apart(out, data.paths(flags))
    _refuse_overwriting(out, unless=_holds_only_forecasts)
    forecaster = liquidjax.load(flags.run, flags.adapter)
    table = forecaster.predict(data.read_for_model(flags, target=False), flags.start)
    write_csv(table, out)
    first = iso(table["time"].iloc[0].to_datetime64())
    said = f"Wrote {len(table):,} forecasts to {out}, from {first} on. Earlier bars only warm up."
    print(said, file=sys.stderr)
    return ""


def backtest(flags: Namespace) -> str:
    forecaster = liquidjax.load(flags.run, flags.adapter)
    bars = data.read_for_model(flags)
    with keeping_warnings() as warned:
        card = forecaster.backtest(bars, flags.start, flags.cost_bps)
    reasons = explain_nulls(card.figures, forecaster.horizon)
    said = {
        "verdict": card.verdict,
        "reasons": reasons,
        "warnings": reading_warnings(market.Universe.of(bars)) + warned,
    }
    return _json(card.figures | said) if flags.json else tables.backtest_text(card.figures, said)


def export(flags: Namespace) -> str:
    liquidjax.load(flags.run, flags.adapter).export(flags.out)
    return f"Wrote one step to {flags.out}. Its caller must compute the features."


def score(flags: Namespace) -> str:
    from liquidjax.forecast.scoring import scoring  # SciPy is slow to import.

    stated = stated_config(flags.config, flags.overrides)
    if unread := [key for key in stated if key not in scoring.READ_KEYS]:
        warn(f"`score` reads {scoring.READS}, not {unread[0]}.")
    bars = data.read(flags, **_however_short(flags))
    found = scoring.score(flags.forecasts, bars, stated, start=flags.start)
    return _json(found.summary.pop("holdout") | found.summary) if flags.json else str(found)


def compare(flags: Namespace) -> str:
    found = liquidjax.compare(*flags.runs)
    return _json(found.summary) if flags.json else str(found)


def _however_short(flags: Namespace) -> dict[str, Any]:
    """Options that keep every instrument of a universe, where no model has to warm up."""
    return {} if flags.universe is None else {"min_bars": 2}


def report(flags: Namespace) -> str:
    if (local_path(flags.run) / WALK_MANIFEST).is_file():
        return walk_forward.report(flags)
    return f"Wrote {liquidjax.Run(flags.run).write_report()}."


def sensitivity(flags: Namespace) -> str:
    from liquidjax.cli import diagnostics

    result = diagnostics.sensitivity(flags)
    saved = f"Saved in {flags.run}, as sensitivity.json and in report.html."
    return _json(result) if flags.json else f"{sensitivity_text(result)}\n{saved}"


def optimizers(flags: Namespace) -> str:
    from liquidjax.cli import diagnostics

    result = diagnostics.optimizers(flags)
    return _json(result) if flags.json else race_text(result)


def inspect(flags: Namespace) -> str:
    universe = market.Universe.of(data.read(flags, flags.start, extra=None))
    description = describe(universe) | {"volume": float(sum(b.volume.sum() for b in universe))}
    bars = universe.members[0]
    if bars.extra:
        description["extra"] = list(bars.extra)
    if bars.columns:
        names = dict.fromkeys(re.findall(r"\bvolume=([^,;]+)", bars.columns))
        description["volume_column"] = ", ".join(names) or None
    return _json(description) if flags.json else tables.bars_text(description)


def convert(flags: Namespace) -> str:
    out = local_path(flags.out)
    write = writer_for(out)
    check_apart(out, data.paths(flags))
    _refuse_overwriting(out, unless=lambda _: False)
    bars = market.Universe.of(data.read(flags, flags.start, extra=None, **_however_short(flags)))
    write(bars, out)
    if any(own.may_end_unfinished for own in bars) and flags.end is None:
        warn(
            f"The last bar may be unfinished, which {flags.out} does not show. Leave it out with"
            f" --end {iso(bars.time[-1])}"
        )
    return f"Wrote {bars}, to {flags.out}."


def simulate(flags: Namespace) -> str:
    names = ("bars", "strength", "drift_bps", "bounce_bps", "flip_at", "seed")
    bars = market.simulate(**{name: getattr(flags, name) for name in names if name in flags}).bars
    _refuse_overwriting(local_path(flags.out), unless=lambda path: _is_simulated(path, bars))
    market.write_dbn(bars, flags.out)
    return f"Wrote {bars}, to {flags.out}."


COMMANDS: dict[str, Callable[[Namespace], str]] = {
    "tune": search,
    "train": search,
    "refit": refit,
    "adapt": adapt,
    "adapter": adapter,
    "walk-forward": walk_forward.run,
    "predict": predict,
    "backtest": backtest,
    "export": export,
    "score": score,
    "compare": compare,
    "report": report,
    "sensitivity": sensitivity,
    "optimizers": optimizers,
    "inspect": inspect,
    "convert": convert,
    "simulate": simulate,
}


def _resumed(
    work: Callable[[Any], Any], bars: market.Bars | market.Universe, earlier: Iterator[market.Bars]
) -> Any:
    """A run that an earlier release began goes on with the bars as that release read them."""
    try:
        return work(bars)
    except RunError as error:
        if "on other data" not in str(error) or (other := next(earlier, None)) is None:
            raise
    run = _resumed(work, other, earlier)
    warn(
        "This run keeps the bars that it began with, which a split or data beyond its cuts had"
        " shaped. Begin another to read them as they are read now."
    )
    return run


def _earlier_readings(
    flags: Namespace, bars: market.Bars | market.Universe
) -> Iterator[market.Bars]:
    """With a stated split left in the prices; and cut only after they were built."""
    if flags.data is None or isinstance(bars, market.Universe):
        return
    options = data.options(flags)
    options["splits"] = "keep"
    if stated := re.search(r"\bsplit=([^,;]+)", bars.columns or ""):
        with contextlib.suppress(DataError):
            rest = {"start": flags.start, "end": flags.end, "also": bars.also}
            yield market.read_bars(flags.data, extra=[*bars.extra, stated[1]], **rest, **options)
    if (flags.start or flags.end) and not (bars.extra or bars.also):
        with contextlib.suppress(DataError):
            if (whole := market.read_bars(flags.data, **options)).symbol == bars.symbol:
                yield between(whole, flags.start, flags.end)


def _refuse_overwriting(out: Path, unless: Callable[[Path], bool]) -> None:
    """A command replaces its own earlier output, and never a download or a part of a run."""
    if out.is_file() and out.stat().st_size and not unless(out):
        raise ConfigError(f"--out would overwrite {out}. Remove it, or choose another name.")


def _holds_only_forecasts(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_FORECASTS_HEADER.match(file.readline(2**16)))


def _is_simulated(path: Path, simulated: market.Bars) -> bool:
    """A real share is named SIM too, but it is not in DBN from the simulator's first day."""
    try:
        bars = market.read_bars(path)
    except DataError:
        return False
    is_dbn = bars.columns is None
    has_its_start = abs(bars.time[0] - simulated.time[0]) < DAY
    return bool(is_dbn and has_its_start and bars.symbol == simulated.symbol)


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False)
