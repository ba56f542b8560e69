"""PSO against random search at equal budgets: the same market and seed for each pair.

python experiments/studies/search_methods.py [--config FILE] [--seeds 8] [--bars 10000]
"""

import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags
from ml_collections import config_flags
from scipy import stats

import liquidjax
from liquidjax import market
from liquidjax.cli import as_script

_DEFAULT = Path(__file__).parents[2] / "configs/default.py"
_CONFIG = config_flags.DEFINE_config_file("config", None, "The search.")
_SEEDS = flags.DEFINE_integer("seeds", 8, "Markets to try.", lower_bound=2)
_BARS = flags.DEFINE_integer("bars", 10_000, "In each market.")


def search(seed: int, method: str) -> tuple[float, float]:
    """The winner's validation loss and holdout R²."""
    bars = market.simulate(_BARS.value, seed=seed).bars
    config = {**_CONFIG.value, "seed": seed, "search.method": method}
    with tempfile.TemporaryDirectory() as folder:
        summary = liquidjax.tune(bars, config, folder, progress=False).summary
    return summary["best"]["val_loss"], summary["holdout"]["r2"]


def main(_: list[str]) -> None:
    print("      validation loss        holdout R²\nseed     pso   random      pso   random")
    leads = []
    for seed in range(_SEEDS.value):
        pso, random = np.array([search(seed, method) for method in ("pso", "random")])
        leads.append(pso - random)
        print(f"{seed:4}{pso[0]:8.4f}{random[0]:9.4f}{pso[1]:9.4f}{random[1]:9.4f}", flush=True)
    for name, lead in zip(("validation loss", "holdout R²"), np.transpose(leads), strict=True):
        low, high = stats.ttest_1samp(lead, 0).confidence_interval()
        print(f"{name}, pso minus random: {lead.mean():+.4f} (95%: {low:+.4f} to {high:+.4f})")


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
