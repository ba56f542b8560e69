"""Tunes a forecaster on market bars, and judges it on a holdout. Run again, it resumes.

    python experiments/tune.py --config configs/quick.py --data BARS [--workdir DIR]

Set any key with `--config.KEY=VALUE`, as in `--config.search.particles=16`.
"""

import sys
from pathlib import Path

from absl import app, flags
from ml_collections import config_flags

import liquidjax
from liquidjax import market

_DEFAULT = Path(__file__).parents[1] / "configs/default.py"
_CONFIG = config_flags.DEFINE_config_file("config", str(_DEFAULT), "The search.")
_WORKDIR = flags.DEFINE_string("workdir", None, "The run folder. Default: runs/SYMBOL.")
_DATA = flags.DEFINE_string("data", None, "A file or folder of bars. Default: a simulated market.")
_SYMBOL = flags.DEFINE_string("symbol", None, "Which instrument, if the data holds several.")


def main(arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"Unexpected argument {arguments[1]!r}. Bars go after --data.")
    if _DATA.value is None:
        print("No --data: using a simulated market with a planted signal.", file=sys.stderr)
        bars = market.simulate().bars
    else:
        bars = market.read_bars(_DATA.value, _SYMBOL.value)
    run = liquidjax.tune(bars, _CONFIG.value, _WORKDIR.value)
    print(f"{run}\nSaved in {run.path}.")


def parse_flags(arguments: list[str]) -> list[str]:
    try:
        return app.parse_flags_with_usage(arguments)
    except KeyError as error:  # ml-collections suggests the key that was meant.
        print(f"error: Unknown config key {error.args[0]}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    try:
        app.run(main, flags_parser=parse_flags)
    except liquidjax.LiquidJaxError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
