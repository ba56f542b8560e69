"""How tests/fixtures/5ebf5ed was made: run this there, with the folder as its argument.

It holds an unfinished array search of format 3, and models of format 4.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np

from liquidjax import search, swarm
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


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model = tune(folder / "search", 1).model
    dataclasses.replace(model, scaling=swarm.Scaling(1.0, 2.0, 6.0)).save(folder / "model")
    forecasts = [own.predict(X, DT) for own in (model, swarm.load(folder / "model", DECAY))]
    np.save(folder / "expected.npy", forecasts)
