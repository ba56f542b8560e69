"""How tests/fixtures/d543e30 was made: run this there, with the folder as its argument.

It holds a walk of format 3 over a universe's volatility, whose first run has format 4 and a model
of format 5, and a stream of format 3. The reports are left out.
"""

import sys
from pathlib import Path

import liquidjax
from tests.universes import invent

UNIVERSE = invent(3, 700)
CONFIG = {"search.particles": 2, "search.generations": 1, "train.epochs": 3}
CONFIG |= {"space.hidden_size": (4, 6), "space.backbone_depth": (1, 1)}
CONFIG |= {"target.kind": "volatility", "target.horizon": 2, "features.market_wide": True}
SCHEDULE = {"first": UNIVERSE.time[600], "every": "10w", "update": "none"}


def walk(folder, times):
    known = UNIVERSE.between(end=UNIVERSE.time[times])
    return liquidjax.walk_forward(known, CONFIG, folder, **SCHEDULE, progress=False)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model = liquidjax.load(walk(folder / "walk", 650).latest[0])
    model.stream(UNIVERSE.between(end=UNIVERSE.time[-1])).save(folder / "stream.npz")
    model.predict(UNIVERSE, UNIVERSE.time[-20]).to_csv(folder / "forecasts.csv", index=False)
    for report in folder.rglob("report.html"):
        report.unlink()
