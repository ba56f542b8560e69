"""What `search.prune` saves, and what it does to the winner, on simulated markets.

python experiments/studies/pruning_gain.py [--config FILE] [--seeds 3]
"""

import tempfile
from pathlib import Path

from absl import app, flags
from ml_collections import config_flags

import liquidjax
from liquidjax import market
from liquidjax.cli import as_script

_DEFAULT = Path(__file__).parents[2] / "configs/default.py"
_CONFIG = config_flags.DEFINE_config_file("config", None, "The search.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "Markets to try.")


def main(_: list[str]) -> None:
    print("seed  prune  pruned  epochs  training s  winner's loss  holdout R²")
    for seed in range(_SEEDS.value):
        bars = market.simulate(seed=seed).bars
        for prune in (False, True):
            config = {**_CONFIG.value, "seed": seed, "search.prune": prune}
            with tempfile.TemporaryDirectory() as folder:
                run = liquidjax.tune(bars, config, folder, progress=False)
                trials, summary = run.trials, run.summary
            print(
                f"{seed:4}  {prune!s:5}  {(trials['status'] == 'pruned').sum():6}"
                f"  {trials['epochs'].sum():6}  {trials['seconds'].sum():10.0f}"
                f"  {summary['best']['val_loss']:13.4f}  {summary['holdout']['r2']:10.4f}",
                flush=True,
            )


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
