"""How the release 40c9f3c made `fixtures/40c9f3c/`, and the calls that go on with what it left.

With that release installed, `python release_40c9f3c.py FOLDER` makes them again. What the release
computed from each is in `expected/`, or is among the fixture's own files.
"""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import liquidjax
from liquidjax import cells, cfc, lora, market, search, swarm

# How many of the bars each step was given. The 600 of `format-1` are too few to adapt twice.
TUNED, ADAPTED, WALKED, STREAMED, ALL = 600, 800, 880, 1040, 1100

RUN = {
    "seed": 13,  # The average is then of three networks, of unlike widths and depths.
    "search.particles": 4,
    "search.generations": 2,
    "space.learning_rate": (4e-3, 2e-2),
    "space.hidden_size": (2, 6),
    "space.batch_size": (4, 8),
    "space.signal_low_bps": (0.5, 2.0),
    "space.signal_high_bps": (2.5, 5.0),
    "train.epochs": 4,
    "train.sequence_length": 8,
    "target.clip": 1.5,
}
# The average has more places than a generation has trials, so a stored leader must be in it.
UNFINISHED_RUN = RUN | {"search.particles": 2, "search.generations": 4, "search.ensemble": 3}
ADAPTER = {
    "adapter.targets": "cell",
    "adapter.rank": 1,
    "adapter.learning_rate": 0.03,
    "adapter.epochs": 3,
}
WALK = RUN | ADAPTER | {"search.particles": 2, "search.generations": 1, "adapter.targets": "head"}

SEARCHES = {
    "unfinished-search": {
        "space": {
            "cell": search.Choice("cfc", "gru"),
            "hidden_size": 4,
            "backbone_depth": 1,
            "learning_rate": (3e-3, 1e-1),
            "batch_size": 16,
        },
        "generations": 3,
        "metric": "accuracy",
        "halving": True,
    },
    "search": {
        "space": {"hidden_size": (3, 6), "backbone_depth": 1, "learning_rate": (3e-3, 1e-1)},
        "generations": 2,
    },
}
TRIALS = ("stacked-gru", "wired-cfc", "own-cell", "adapted")


def _init(key, input_size, hidden_size):
    return {"kernel": jax.random.normal(key, (input_size + hidden_size, hidden_size)) / 2}


def _step(params, state, x, dt, speed):
    goal = jnp.tanh(jnp.concatenate([x, state]) @ params["kernel"])
    return goal + (state - goal) * jnp.exp(-speed * dt)


DECAY = cells.Cell("decay", _init, _step, hyperparameters={"speed": 1.0})


def read_bars(folder):
    """Without their source, so that no run stores a path."""
    return dataclasses.replace(market.read_bars(folder / "bars.dbn.zst"), source=None)


def walk_forward(bars, workdir):
    schedule = {"first": bars.time[TUNED], "every": "4h", "update": "adapt"}
    return liquidjax.walk_forward(bars, WALK, workdir, **schedule, progress=False)


def forecasts(forecaster, bars):
    """At the bars that no stored model has learnt from."""
    return forecaster.predict(bars, start=bars.time[ADAPTED])[["forecast", "position"]]


def follow(stream, bars):
    """The stream's forecast and position at each of these bars."""
    rows = zip(bars.time, bars.open, bars.high, bars.low, bars.close, bars.volume, strict=True)
    return pd.DataFrame([stream.update(*row) for row in rows], columns=["forecast", "position"])


def inputs(seed, count=64):
    """`x` and `dt`, to the same bits on any processor and in any version of NumPy."""
    rng = np.random.RandomState(seed)
    return rng.randint(-64, 65, (count, 6, 2)) / 32, rng.randint(1, 33, (count, 6)) / 16


def sequences(seed, classes=False):
    x, dt = inputs(seed)
    y = x[..., :1] * dt[..., None] + np.roll(x[..., 1:], 1, axis=1) / 2
    return swarm.Sequences.classes(x, y[..., 0] > 0, dt) if classes else swarm.Sequences(x, y, dt)


def outputs(trial):
    return trial.predict(*inputs(2, count=2))


def update_norms(adapter):
    return sorted(float(update.norm) for update in lora.analyse(adapter).values())


def tune_arrays(name, workdir, **more):
    settings = {"particles": 4, "epochs": 9, "progress": False} | SEARCHES[name] | more
    data = (sequences(seed, classes="metric" in settings) for seed in (0, 1))
    return swarm.tune(settings.pop("space"), *data, workdir, **settings)


def _interrupt_after(generations, function):
    """Ctrl-C, as the generation after these begins."""
    calls = iter(range(generations))

    def interrupted(*args, **kwargs):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return function(*args, **kwargs)

    return interrupted


def _store_markets(folder, scratch):
    from liquidjax.workflows.tuning.searching import Search  # Where the release has it.

    def expect(name, table):
        table.to_csv(folder / f"expected/{name}.csv", index=False, float_format="%.7g")

    market.write_dbn(market.simulate(ALL, strength=0.5, seed=4).bars, folder / "bars.dbn.zst")
    bars = read_bars(folder)
    run = liquidjax.tune(bars[:TUNED], RUN, folder / "run")
    forecaster = liquidjax.load(run)
    expect("run", forecasts(forecaster, bars))

    adapter = liquidjax.adapt(run, bars[:ADAPTED], folder / "adapter", ADAPTER)
    expect("adapter", forecasts(liquidjax.load(run, adapter), bars))
    expect("refit", forecasts(liquidjax.refit(run, bars[:ADAPTED], folder / "refit"), bars))

    forecaster.stream(bars[:STREAMED]).save(folder / "stream.npz")
    expect("stream", follow(forecaster.resume(folder / "stream.npz"), bars[STREAMED:]))

    walk = walk_forward(bars[:WALKED], folder / "walk")
    expect("walk", forecasts(liquidjax.load(*walk.latest), bars))

    stop = mock.patch.object(Search, "_evaluate", _interrupt_after(3, Search._evaluate))
    with stop, contextlib.suppress(KeyboardInterrupt):
        liquidjax.tune(bars[:TUNED], UNFINISHED_RUN, folder / "unfinished-run")
    copy = shutil.copytree(folder / "unfinished-run", scratch / "run")
    leaders = liquidjax.tune(bars[:TUNED], UNFINISHED_RUN | {"search.generations": 3}, copy)
    expect("unfinished-run", forecasts(liquidjax.load(leaders), bars))


def _store_arrays(folder, scratch):
    best = {"search": tune_arrays("search", folder / "search").best}
    name = "unfinished-search"
    with contextlib.suppress(KeyboardInterrupt):
        # This is called once a generation is saved, so it stops the search after the second.
        tune_arrays(name, folder / name, on_generation=_interrupt_after(1, len))
    copy = shutil.copytree(folder / name, scratch / name)
    best[name] = tune_arrays(name, copy, generations=2).best

    particles = [
        {"cell": "gru", "hidden_size": 3, "layers": 2},
        {"wiring": cfc.Wiring.ncp(input_size=2, units=7, motor=2), "mode": "gated"},
        {"cell": DECAY, "hidden_size": 3, "speed": 0.5},
    ]
    data = sequences(0), sequences(1)
    trials = swarm.evaluate([p | {"learning_rate": 0.03} for p in particles], *data, epochs=4)
    trials.append(swarm.adapt(best["search"], sequences(3), sequences(1), rank=1, epochs=4))
    (folder / "trials").mkdir()
    for name, trial in zip(TRIALS, trials, strict=True):
        trial.save(folder / "trials" / name)
        best[name] = trial

    expected = {
        name: {"val_loss": trial.val_loss, "outputs": outputs(trial).ravel().tolist()}
        for name, trial in best.items()
    }
    expected["adapted"]["update_norms"] = update_norms(best["adapted"].adapter)
    (folder / "expected/arrays.json").write_text(json.dumps(expected, indent=1) + "\n")


def store(folder):
    (folder / "expected").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        _store_markets(folder, Path(scratch))
        _store_arrays(folder, Path(scratch))
    for path in [*folder.rglob(".lock"), *folder.rglob("report.html")]:
        path.unlink()


if __name__ == "__main__":
    store(Path(sys.argv[1]))
