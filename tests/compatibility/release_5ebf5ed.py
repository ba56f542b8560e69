"""How tests/fixtures/5ebf5ed was made: run this there, with the folder as its argument.

It holds an unfinished array search of format 3, models of format 4, and in `market` a walk and a
stream of format 2, with a run of format 3. The walk's reports and later runs are left out.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np

import liquidjax
from liquidjax import market, search, swarm
from tests.swarm.common import DECAY

_RNG = np.random.default_rng(0)
X, DT = 3 + _RNG.normal(size=(48, 5, 2)), _RNG.integers(0, 3, (48, 5)).astype(float)
DATA = [
    swarm.Sequences.classes(X[rows], X[rows, -1, 0] > 3, DT[rows], weight=1 + X[rows, 0, 0] ** 2)
    for rows in (slice(32), slice(32, None))
]
SPACE = {"cell": search.Choice("cfc", "ltc", DECAY), "hidden_size": 3, "learning_rate": (0.01, 0.1)}


def tune(workdir, generations):
    settings = {"particles": 3, "metric": "auroc", "ensemble": 3, "progress": False}
    return swarm.tune(SPACE, *DATA, workdir, generations=generations, **settings)


def store_market(folder):
    bars = market.read_bars("tests/fixtures/40c9f3c/bars.dbn.zst")
    config = {"search.particles": 2, "search.generations": 1, "train.epochs": 3}
    config |= {"space.hidden_size": (4, 6), "space.backbone_depth": (1, 1), "target.horizon": 2}
    schedule = {"first": "2020-01-06T14:42:00Z", "every": "3h", "update": "none"}
    liquidjax.walk_forward(bars[:-100], config, folder / "walk", **schedule, progress=False)
    model = liquidjax.load(folder / "walk/periods/0000/run")
    model.stream(bars[:-50]).save(folder / "stream.npz")
    model.predict(bars, bars.time[-50]).to_csv(folder / "forecasts.csv", index=False)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model = tune(folder / "search", 1).model
    dataclasses.replace(model, scaling=swarm.Scaling(1.0, 2.0, 6.0)).save(folder / "model")
    forecasts = [own.predict(X, DT) for own in (model, swarm.load(folder / "model", DECAY))]
    np.save(folder / "expected.npy", forecasts)
    store_market(folder / "market")
