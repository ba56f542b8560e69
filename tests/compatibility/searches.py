"""The searches in `fixtures/unfinished/`, which the release 05fc6d6 began and was stopped in."""

from pathlib import Path

import numpy as np

import liquidjax
from liquidjax import market, swarm

FIXTURES = Path(__file__).parents[1] / "fixtures"

_SMALL = {
    "search.particles": 4,
    "space.hidden_size": (3, 6),
    "space.backbone_depth": (1, 1),
    "space.batch_size": (9, 16),
    "train.epochs": 4,
}
MARKETS = {
    "market": _SMALL | {"search.prune": True, "search.ensemble": 2},
    "market-sharpe": _SMALL | {"search.objective": "sharpe", "search.neighbourhood": "ring"},
}


def tune_market(name, workdir, generations=3):
    bars = market.read_bars(FIXTURES / "format-1/bars.dbn.zst")
    config = MARKETS[name] | {"search.generations": generations}
    return liquidjax.tune(bars, config, workdir, progress=False)


def sequences(seed):
    rng = np.random.RandomState(seed)  # Its draws are the same in every version of NumPy.
    x, dt = rng.normal(size=(64, 8, 2)), rng.exponential(size=(64, 8))
    arrays = x, x[..., :1] * np.exp(-dt[..., None]), dt
    # The folder has a digest of them, and processors differ in the last bit of `exp`.
    return swarm.Sequences(*(np.round(256 * array) / 256 for array in arrays))


def tune_arrays(workdir, **more):
    space = {
        "tau_max": (0.5, 4),
        "learning_rate": (1e-3, 3e-2),
        "hidden_size": (3, 6),
        "backbone_depth": 1,
        "weight_decay": (0, 0.1),
        "batch_size": 16,
    }
    settings = {"particles": 4, "generations": 3, "epochs": 4, "prune": True, "seed": 3}
    settings["schedule"] = lambda done: 0.8**done
    return swarm.tune(space, sequences(0), sequences(1), workdir, **settings | more)
