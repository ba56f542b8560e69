"""Tunes a forecaster on market bars, and judges it on a holdout. Run again, it resumes.

    python experiments/tune.py --config configs/quick.py --data BARS [--workdir DIR]

Set any key with `--config.KEY=VALUE`, as in `--config.search.particles=16`.
"""

import sys
from pathlib import Path

from absl import app, flags
from ml_collections import config_flags

import liquidjax
from liquidjax.cli import as_script

_DEFAULT = Path(__file__).parents[1] / "configs/default.py"
_CONFIG = config_flags.DEFINE_config_file("config", None, "The search.")
_WORKDIR = flags.DEFINE_string("workdir", None, "The run folder. Default: runs/SYMBOL.")
_DATA = flags.DEFINE_string("data", None, "A file or folder of bars. Default: a simulated market.")
_SYMBOL = flags.DEFINE_string("symbol", None, "Which instrument, if the data holds several.")


def main(arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"Unexpected argument {arguments[1]!r}. Bars go after --data.")
    config = dict(_CONFIG.value)
    if _DATA.value is None:
        print("No --data: using a simulated market with a planted signal.", file=sys.stderr)
        bars = liquidjax.market.simulate().bars
    else:
        bars = liquidjax.market.read_bars(_DATA.value, _SYMBOL.value)
    run = liquidjax.tune(bars, config, _WORKDIR.value)
    print(f"{run}\nSaved in {run.path}.")


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
