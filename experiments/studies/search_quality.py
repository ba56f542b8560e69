"""What each part of the default search adds to the forecasts, and what it costs.

    python experiments/studies/search_quality.py [--data BARS ...] [--config.seed=1]

The first market is simulated, and its score is the share of the planted signal's R² that is found.
On each file the target is the volatility of the next five bars, and the score is the holdout's R².
With `--method guided --method pso`, it compares just those searchers under the default config.
"""

import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags
from ml_collections import config_flags

import liquidjax
from liquidjax import market
from liquidjax.cli import as_script

_DEFAULT = Path(__file__).parent / "single_winner.py"
_CONFIG = config_flags.DEFINE_config_file("config", None, "The search to start from.")
_DATA = flags.DEFINE_multi_string("data", [], "A file of real bars.")
_METHODS = flags.DEFINE_multi_string("method", [], "Runs only the default search, by this method.")
_BARS = flags.DEFINE_integer("bars", 40_000, "In the simulated market.")

_PARTS = {
    "+ halving, and smaller, shorter trials": (
        *("search.halving", "train.epochs", "space.hidden_size", "space.learning_rate"),
    ),
    "+ regularisation": ("train.weight_decay", "train.schedule", "model.activation", "target.clip"),
    "+ the average": ("search.ensemble",),
}
_UNTUNED = {
    **{"learning_rate": 5e-3, "hidden_size": 48, "backbone_depth": 2, "batch_size": 16},
    **{"tau_min": 0.01, "tau_max": 5, "dropout": 0.1, "gradient_clip": 1, "weight_decay": 0.1},
}


class Market(NamedTuple):
    name: str
    bars: market.Bars
    target: Mapping[str, Any]
    signal: np.ndarray | None = None

    def score(self, run: liquidjax.Run, r2: float) -> float:
        if self.signal is None:
            return r2
        actual = run.holdout["actual"].to_numpy()
        first = self.bars.time.searchsorted(run.holdout["time"][0].to_datetime64())
        errors = actual - self.signal[first : first + len(actual)]
        return r2 / (1 - np.sum(errors**2) / np.sum(actual**2))


def markets() -> Iterator[Market]:
    bars, signal = market.simulate(_BARS.value, seed=_CONFIG.value.seed)
    yield Market("planted", bars, {}, signal)
    for path in _DATA.value:
        target = {"target.kind": "volatility", "target.horizon": 5}
        yield Market(Path(path).name.partition(".")[0], market.read_bars(path), target)


def searches() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each part gives some more keys their defaults. Then comes the control."""
    start, defaults = _CONFIG.value, liquidjax.default_config()
    flat = pd.json_normalize(start.to_dict()).iloc[0]
    config = {key: start[key] for key in flat.index if start[key] != defaults[key]}
    if _METHODS.value:
        for method in _METHODS.value:
            yield method, {"seed": start.seed, "search.method": method}
        return
    yield "One winner", config
    for name, keys in _PARTS.items():
        config = {key: value for key, value in config.items() if key not in keys}
        yield name, config
    fixed = {f"space.{name}": (value, value) for name, value in _UNTUNED.items()}
    eight = {"search.particles": 8, "search.generations": 1, "search.ensemble": 8}
    yield "Eight untuned networks", config | fixed | eight | {"train.epochs": 30}


def main(_: list[str]) -> None:
    rows = []
    for each in markets():
        for name, config in searches():
            with tempfile.TemporaryDirectory() as folder:
                began = time.process_time()
                run = liquidjax.tune(each.bars, config | each.target, folder, progress=False)
                cost = time.process_time() - began
                rows.append((name, each.name, each.score(run, run.summary["holdout"]["r2"]), cost))
                trees = run.summary["baselines"].get("trees")
                rival = trees and each.score(run, trees["r2"])
            print(*rows[-1], file=sys.stderr, flush=True)
        rows.append(("LightGBM", each.name, rival, np.nan))
    found = pd.DataFrame(rows, columns=["search", "market", "score", "cost"])
    table = found.pivot_table("score", "search", "market", sort=False).round(3)
    table["CPU seconds"] = found.groupby("search")["cost"].mean().round()
    print(table.to_string())


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
