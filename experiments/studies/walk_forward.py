"""Which way of keeping a model current forecasts best, and at what cost?

    python experiments/studies/walk_forward.py --data BARS --first 2018-01-01 --every 1y

Each method is one walk-forward from the same first search. Without `--data` it takes a simulated
market whose signal reverses at `--first`. Run it again to resume. docs/measurements.md has results.
"""

import shutil
from pathlib import Path

import pandas as pd
from absl import app, flags
from ml_collections import config_flags

import liquidjax
from liquidjax import market
from liquidjax.cli import as_script

METHODS = {
    "none": ("none", {}),
    "adapt": ("adapt", {}),
    "adapt-cell": ("adapt", {"adapter.targets": "cell"}),
    "refit": ("refit", {}),
    "tune": ("tune", {}),
}

_DEFAULT = Path(__file__).parents[2] / "configs/default.py"
_CONFIG = config_flags.DEFINE_config_file("config", None, "The search and the adapters.")
_DATA = flags.DEFINE_string("data", None, "A file of bars.")
_SYMBOL = flags.DEFINE_string("symbol", None, "Which instrument of --data.")
_FIRST = flags.DEFINE_string("first", "2020-02-24", "When the first period begins.")
_EVERY = flags.DEFINE_string("every", "1w", "A period's length.")
_METHODS = flags.DEFINE_multi_enum("method", list(METHODS), list(METHODS), "Repeatable.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/walk-forward", "It gets a folder for each method.")
flags.register_validator(
    "first", lambda t: pd.notna(pd.to_datetime(t, errors="coerce")), "No date."
)


def main(_: list[str]) -> None:
    bars, workdir, results = _read(), Path(_WORKDIR.value).expanduser(), {}

    def walk(bars: market.Bars, folder: str, update: str, keys: dict[str, str]) -> dict:
        config, schedule = {**_CONFIG.value, **keys}, {"first": _FIRST.value, "every": _EVERY.value}
        return liquidjax.walk_forward(
            bars, config, workdir / folder, update=update, **schedule
        ).summary

    # A walk that is still in its first period can go on under any update, so one search serves all.
    first = bars.time.searchsorted(pd.Timestamp(_FIRST.value).to_datetime64())
    begun = walk(bars[: first + _CONFIG.value.target.horizon + 2], "first", "none", {})
    for name in _METHODS.value:
        if not (workdir / name).exists():
            copy = shutil.copytree(workdir / "first", workdir / f".{name}", dirs_exist_ok=True)
            copy.rename(workdir / name)
        results[name] = _figures(walk(bars, name, *METHODS[name]))
    print(f"{bars}. The first search took {begun['periods'][0]['seconds']} s.")
    print(pd.DataFrame(results).to_string(float_format="{:.4f}".format, na_rep=""))


def _read() -> market.Bars:
    if _DATA.value:
        return market.read_bars(_DATA.value, _SYMBOL.value)
    time = market.simulate(62_000).bars.time
    flip_at = int(time.searchsorted(pd.Timestamp(_FIRST.value).to_datetime64()))
    return market.simulate(len(time), flip_at=flip_at).bars


def _figures(summary: dict) -> dict[str, float | None]:
    periods = pd.json_normalize(summary["periods"], max_level=1).set_index("start")
    updates = periods[1:].query("update != 'none'")
    return {
        **{f"R² from {start[:16]}": r2 for start, r2 in periods["model.r2"].items()},
        **{name: summary["holdout"][name] for name in ("r2", "ic", "p_value", "sharpe")},
        "p against frozen": (summary["against_frozen"] or {}).get("p_value"),
        "seconds an update": updates["seconds"].astype(float).mean(),
        "kB an update": updates["bytes"].mean() / 1000,
    }


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
