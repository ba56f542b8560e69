"""How many trials a search needs to match the test error that random search reaches in 80.

    python experiments/studies/search_gain.py --cheetah traces.npz --physionet FOLDER [--wide]

A search's error after n trials is that of the one with the best validation loss or metric so far.
Random search's trials are independent, so its searches are drawn from one pool of them.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from absl import app, flags, logging

from liquidjax import swarm

sys.path.append(str(Path(__file__).parents[1] / "paper"))
import tasks

_CHEETAH = flags.DEFINE_string("cheetah", None, "The traces; see ../paper/README.md.")
_PHYSIONET = flags.DEFINE_string("physionet", None, "The folder of sets A and B.")
_WIDE = flags.DEFINE_bool("wide", False, "Whether to widen the default space.")
_METHOD = flags.DEFINE_string("method", "guided", "What is compared with random search.")
_SEEDS = flags.DEFINE_integer("seeds", 8, "Searches of each task.", lower_bound=2)
_GENERATIONS = flags.DEFINE_integer("generations", 10, "Of eight trials.", lower_bound=1)
_POOL = flags.DEFINE_integer("pool", 40, "Generations of random trials.", lower_bound=10)
_EPOCHS = flags.DEFINE_integer("epochs", None, "For each trial. Default: the usual.")

_PARTICLES, _RANDOM_TRIALS = 8, 80
_WIDER = {
    **{"learning_rate": (1e-4, 1e-1), "batch_size": (16, 128), "dropout": (0.0, 0.5)},
    **{"hidden_size": (8, 64), "backbone_depth": (0, 2), "weight_decay": (1e-4, 1.0)},
}


class Task(NamedTuple):
    name: str
    train: swarm.Sequences
    validation: swarm.Sequences
    test: swarm.Sequences
    metric: str | None = None

    def errors(self, method: str, generations: int, seed: int, tested: int = 1) -> np.ndarray:
        """Each trial's validation error, and its test error if it was among the `tested` best."""
        found: list[tuple[float, float]] = []

        def score(trials: list[swarm.Trial]) -> None:
            for trial in trials:
                error = self._validation_error(trial)
                may_win = sum(other <= error for other, _ in found) < tested and error < np.inf
                found.append((error, self._test_error(trial) if may_win else np.nan))

        space = swarm.default_space(self.train) | (_WIDER if _WIDE.value else {})
        settings: dict[str, Any] = {"metric": self.metric, "epochs": _EPOCHS.value, "seed": seed}
        search = swarm.Search(space, self.train, self.validation, method=method, **settings)
        search.run(generations, on_generation=score, progress=False)
        return np.array(found)

    def _validation_error(self, trial: swarm.Trial) -> float:
        """With AUROC, an error is 1 minus that."""
        if trial.status != "ok":
            return np.inf
        return 1 - trial.val_metric if self.metric else trial.val_loss

    def _test_error(self, trial: swarm.Trial) -> float:
        score = trial.score(self.test, self.metric)
        return 1 - score if self.metric else score


def chosen_tasks() -> Iterator[Task]:
    if _CHEETAH.value:
        yield Task("cheetah", *(swarm.Sequences(*part) for part in tasks.cheetah(_CHEETAH.value)))
    if _PHYSIONET.value:
        a, b = (_stays(Path(_PHYSIONET.value), name) for name in "ab")
        yield Task("PhysioNet", *a.split(0.2, seed=0), b, "auroc")


def _stays(folder: Path, name: str) -> swarm.Sequences:
    events = pd.read_parquet(folder / f"set-{name}-events.parquet")
    died = pd.read_csv(folder / f"set-{name}-outcomes.csv", index_col="id")["died"]
    columns = {"id": "id", "time": "minute", "channel": "variable", "value": "value"}
    return swarm.Sequences.from_table(events, **columns, labels=died, step=120)


def winners(errors: np.ndarray) -> np.ndarray:
    """After each trial, the errors of the one that has validated best."""
    return errors[[errors[: n + 1, 0].argmin() for n in range(len(errors))]]


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    rng = np.random.default_rng(0)
    for task in chosen_tasks():
        pool = task.errors("random", _POOL.value, seed=10**6, tested=_PARTICLES * _POOL.value // 6)
        random = np.array([winners(rng.choice(pool, _RANDOM_TRIALS)) for _ in range(1000)])
        seeds = range(0, 1000 * _SEEDS.value, 1000)
        ours = np.array([winners(task.errors(_METHOD.value, _GENERATIONS.value, s)) for s in seeds])
        ends = np.arange(_PARTICLES, ours.shape[1] + 1, _PARTICLES)
        for column, name in enumerate(("validation", "test")):
            own, target = ours[:, ends - 1, column], random[:, -1, column].mean()
            table = pd.DataFrame({"mean": own.mean(axis=0), "error": pd.DataFrame(own).sem()})
            level = next(iter(ends[table["mean"] <= target]), "none")
            print(f"{task.name}, {name}: random search reaches {target:.4f}. Level after: {level}.")
            print(table.set_index(ends).T.round(4).to_string(), flush=True)


if __name__ == "__main__":
    app.run(main)
