"""What pooling gains: over pooled trees, over each instrument alone, and with an adapter for each.

    python experiments/studies/universe.py --data TABLE [--config FILE] [--alone 10] [--adapted 10]

A few instruments, spread evenly over the symbols, get a search or an adapter of their own. Run
again with the same --workdir, it resumes.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
from absl import app, flags
from ml_collections import ConfigDict, config_flags

import liquidjax
from liquidjax import market
from liquidjax.cli import as_script

_DEFAULT = Path(__file__).parents[2] / "configs/volatility.py"
_CONFIG = config_flags.DEFINE_config_file("config", None, "The search.")
_DATA = flags.DEFINE_string("data", None, "A universe's bars.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", "runs/universe-study", "Where the runs are kept.")
_ALONE = flags.DEFINE_integer("alone", 10, "Instruments to search alone.", lower_bound=0)
_ADAPTED = flags.DEFINE_integer("adapted", 10, "Instruments to adapt to.", lower_bound=0)


def some(universe: market.Universe, count: int) -> list[str]:
    count = min(count, len(universe))
    return [universe.symbols[number * len(universe) // count] for number in range(count)]


def alone(bars: market.Bars, config: ConfigDict, pooled: liquidjax.Run) -> dict[str, Any]:
    """Both models' R² on the pooled model's holdout."""
    own = config.to_dict() | {"split.holdout_from": pooled.holdout["time"][0].isoformat()}
    run = liquidjax.tune(bars, own, Path(_WORKDIR.value, "alone", bars.symbol), progress=False)
    [ours] = (each for each in pooled.summary["instruments"] if each["symbol"] == bars.symbol)
    return {"pooled": ours["r2"], "alone": run.summary["holdout"]["r2"]}


def adapted(universe: market.Universe, symbol: str, pooled: liquidjax.Run) -> dict[str, Any]:
    """R² without the instrument's adapter and with it, on the bars that `adapt` keeps back."""
    with tempfile.TemporaryDirectory() as folder:
        found = liquidjax.adapt(
            pooled, universe, Path(folder, "own"), symbol=symbol, progress=False
        )
    r2 = {name: figures["r2"] for name, figures in found.summary["holdout"].items()}
    return r2 | {"helped": found.summary["helped"]}


def show(rows: dict[str, dict[str, Any]]) -> None:
    if rows:
        table = pd.DataFrame(rows).T.astype(float)
        print(pd.concat([table, table.agg(["mean"])]).round(4), end="\n\n", flush=True)


def main(_: list[str]) -> None:
    config, universe = ConfigDict(_CONFIG.value), market.read_universe(_DATA.value)
    pooled = liquidjax.tune(universe, config, Path(_WORKDIR.value, "pooled"))
    figures = {"model": pooled.summary["holdout"], **pooled.summary["baselines"]}
    print("The instruments' mean R²:", json.dumps({n: f["mean_r2"] for n, f in figures.items()}))
    show({name: alone(universe[name], config, pooled) for name in some(universe, _ALONE.value)})
    show({name: adapted(universe, name, pooled) for name in some(universe, _ADAPTED.value)})


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
