"""What `default_space` and the default training reach on unlike tasks, with nothing else set.

    python experiments/studies/default_space.py --cheetah traces.npz --walker rollouts.npz --archive

`--archive` adds two small tasks of the UCR and UEA archives, which come with `pip install aeon`.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from absl import app, flags

from liquidjax import swarm
from liquidjax.cli import as_script

sys.path.append(str(Path(__file__).parents[1] / "paper"))
import tasks

_CHEETAH = flags.DEFINE_string("cheetah", None, "The traces; see ../paper/README.md.")
_WALKER = flags.DEFINE_string("walker", None, "The rollouts; see ../paper/README.md.")
_ARCHIVE = flags.DEFINE_bool("archive", False, "Whether to add the archives' tasks.")


class Task(NamedTuple):
    name: str
    train: swarm.Sequences
    validation: swarm.Sequences | None
    test: swarm.Sequences
    particles: int = 8
    generations: int = 1
    metric: str = "mse"


def chosen_tasks() -> Iterator[Task]:
    if _CHEETAH.value:
        parts = (swarm.Sequences(*part) for part in tasks.cheetah(_CHEETAH.value))
        yield Task("Half-cheetah", *parts)
    if _WALKER.value:
        parts = (swarm.Sequences(*part) for part in tasks.walker(_WALKER.value))
        yield Task("Walker2d", *parts, particles=4)
    if _ARCHIVE.value:
        yield from archive_tasks()


def archive_tasks() -> Iterator[Task]:
    """They have too few sequences to spare any for validation."""
    from aeon import datasets

    for name, load in (
        ("JapaneseVowels", datasets.load_japanese_vowels),
        ("PickupGestureWiimoteZ", datasets.load_pickup_gesture_wiimoteZ),
    ):
        train, test = (
            swarm.Sequences.classes([x.T for x in inputs], labels)
            for inputs, labels in map(load, ("train", "test"))
        )
        yield Task(name, train, None, test, generations=2, metric="accuracy")


def main(_: list[str]) -> None:
    for task in chosen_tasks():
        result = swarm.tune(
            swarm.default_space(task.train),
            task.train,
            task.validation,
            particles=task.particles,
            generations=task.generations,
            folds=3 if task.validation is None else None,
        )
        score = result.model.score(task.test, task.metric)
        print(f"{task.name}: test {task.metric} {score:.3f} after {len(result.trials)} trials")


if __name__ == "__main__":
    with as_script():
        app.run(main)
