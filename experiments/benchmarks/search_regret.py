"""How near each searcher comes to the best point of tabulated tasks, and its own CPU time.

    python experiments/benchmarks/search_regret.py [--particles 8] [--generations 10] [--seeds 8]

A trial is one stored training run of that point, so scores are noisy. A search's regret is for its
best observed point, by the mean of that point's runs. It is 0 at the best of 20,000 random points,
and 1 at their median.
"""

import functools
import json
import time
from pathlib import Path
from typing import Any

import hpo_benchmarks
import numpy as np
import optuna
import pandas as pd
from absl import app, flags

from liquidjax import search
from liquidjax.search.foreign import Foreign
from liquidjax.search.space import Point

SUITES = {"HPOLib": hpo_benchmarks.HPOLib, "NAS-Bench-201": hpo_benchmarks.NASBench201}
OURS = {"random": search.RandomSearch, "pso": search.PSO, "guided": search.GuidedPSO}
OPTUNAS = {"optuna-tpe": optuna.samplers.TPESampler, "optuna-gp": optuna.samplers.GPSampler}

_SUITES = flags.DEFINE_multi_enum("suite", list(SUITES), list(SUITES), "Repeatable.")
_METHODS = flags.DEFINE_multi_enum("method", [*OURS, *OPTUNAS], [*OURS, *OPTUNAS], "Repeatable.")
_PARTICLES = flags.DEFINE_integer("particles", 8, "Trials a generation.", lower_bound=1)
_GENERATIONS = flags.DEFINE_integer("generations", 10, "In each search.", lower_bound=1)
_SEEDS = flags.DEFINE_integer("seeds", 8, "Searches of each task.", lower_bound=1)
_CACHE = flags.DEFINE_string("cache", None, "A folder that keeps Optuna's slow results.")


class Task:
    """A table of training runs. Every searcher gets a numeric axis as the places of its values."""

    def __init__(self, suite: Any, name: str) -> None:
        self.name, table = name, suite(name)
        [(metric, direction)] = table.directions.items()
        score = np.log if direction == "minimize" else np.negative
        self._runs = {key: score(each[metric]) for key, each in table._dataset.items()}
        self.space = {
            axis: search.Choice(*values)
            if isinstance(values[0], str)
            else search.Dimension(0, len(values) - 1, "integer")
            for axis, values in table.search_space.items()
        }
        means = np.random.default_rng(0).choice(
            [runs.mean() for runs in self._runs.values()], 20_000
        )
        self._best, self._median = np.quantile(means, [0, 0.5])

    def scores(self, point: Point) -> np.ndarray:
        """For each stored run, the log of its loss or minus its accuracy."""
        places = [
            each.options.index(point[axis]) if isinstance(each, search.Choice) else point[axis]
            for axis, each in self.space.items()
        ]
        return self._runs["".join(map(str, places))]

    def regret(self, point: Point) -> float:
        return (self.scores(point).mean() - self._best) / (self._median - self._best)


def run(task: Task, method: str, seed: int, particles: int, generations: int) -> dict[str, float]:
    if method in OURS:
        searcher = OURS[method](task.space, particles, seed=seed)
    else:
        searcher = Foreign(OPTUNAS[method](seed=seed), task.space, particles)
    rng, trials, began = np.random.default_rng(seed), [], time.process_time()
    for _ in range(generations):
        points = searcher.ask()
        scores = [float(rng.choice(task.scores(point))) for point in points]
        searcher.tell(scores, points)
        trials += zip(scores, points, strict=True)
    _, winner = min(trials, key=lambda trial: trial[0])
    return {"regret": task.regret(winner), "seconds": time.process_time() - began}


def result(task: Task, method: str, seed: int) -> dict[str, float]:
    size = _PARTICLES.value, _GENERATIONS.value
    work = functools.partial(run, task, method, seed, *size)
    if method in OURS or _CACHE.value is None:
        return work()
    path = Path(_CACHE.value, "-".join(map(str, (task.name, method, seed, *size))) + ".json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def main(_: list[str]) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rows = []
    for suite in _SUITES.value:
        for name in SUITES[suite].available_dataset_names:
            task = Task(SUITES[suite], name)
            rows += [
                {"suite": suite, "method": method, **result(task, method, seed)}
                for method in _METHODS.value
                for seed in range(_SEEDS.value)
            ]
    found = pd.DataFrame(rows).groupby(["suite", "method"], sort=False)
    table = found["regret"].agg(regret="mean", error="sem").join(found["seconds"].mean())
    print(table.round(3).to_string())


if __name__ == "__main__":
    app.run(main)
