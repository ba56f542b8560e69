"""`sensitivity` and `optimizers`. They import JAX, which some other commands do without."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from liquidjax import market
from liquidjax.cli import data
from liquidjax.cli.diagnostics_flags import NEEDS, SIZES
from liquidjax.errors import ConfigError
from liquidjax.forecast.tuning.diagnostics import race_winner, race_without_run
from liquidjax.forecast.tuning.manifest import recorded_bars
from liquidjax.forecast.tuning.run import Run
from liquidjax.store.records import Json
from liquidjax.store.runs import RunFolder


def sensitivity(flags: Namespace) -> Json:
    design = _given(flags, ("leave_out", "seeds", "points", "change", "epochs"))
    return Run(flags.run).sensitivity(_bars_of_run(flags), **design).to_json()


def optimizers(flags: Namespace) -> Json:
    race = _given(flags, SIZES), _given(flags, NEEDS) or None, flags.steps
    if flags.run is not None:
        folder = RunFolder(flags.run)
        folder.require_summary()
        return race_winner(folder, _bars_of_run(flags), *race).to_json()
    options = {**data.options(flags), **_given(flags, ("start", "end", "also"))}
    if flags.data is None and options:
        flag = next(iter(options)).replace("_", "-")
        raise ConfigError(f"--{flag} is for the file that --data names. Give --data too.")
    bars = None if flags.data is None else data.read(flags, flags.start)
    return race_without_run(bars, *race).to_json()


def _bars_of_run(flags: Namespace) -> market.Universe:
    recorded = RunFolder(flags.run).require_manifest()["data"]
    options = data.options(flags) | _given(flags, ("start", "end"))
    return recorded_bars(recorded, flags.data, data.other_markets(flags), **options)


def _given(flags: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(flags, name, None)) is not None}
