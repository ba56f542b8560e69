"""The paper's Walker2d row: predicts the next state of a walker whose steps are partly missing.

    python experiments/paper/walker2d.py --data rollouts.npz [--workdir DIR]
    python experiments/paper/walker2d.py --data rollouts.npz --config.search.generations=0

Validation chooses every epoch and hyperparameter. The test set scores each final network once.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optax
import tasks
from absl import app, flags
from ml_collections import config_flags

from liquidjax import swarm
from liquidjax.cli import as_script

_DEFAULT = Path(__file__).parents[2] / "configs/paper/walker2d.py"
_CONFIG = config_flags.DEFINE_config_file("config")
_DATA = flags.DEFINE_string("data", None, "The rollouts; see README.md.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Saves the search, so that it resumes.")


def main(_: list[str]) -> None:
    config = _CONFIG.value
    if not set(config.rows) <= set(config.networks):
        raise app.UsageError(f"config.rows must be among: {', '.join(config.networks)}.")
    *fitted, test = tasks.walker(_DATA.value)
    data = [swarm.Sequences(*part) for part in fitted]

    def score(name: str, particle: Mapping[str, Any], epochs: int, **settings: Any) -> None:
        particles = [{**particle, "seed": seed} for seed in range(config.seeds)]
        settings |= {"epochs": epochs, "patience": epochs, "scale": False}  # As in the paper.
        trials = swarm.evaluate(particles, *data, **settings)
        errors = [np.mean((trial.predict(test.x, test.dt) - test.y) ** 2) for trial in trials]
        print(
            f"{name}: test MSE {np.mean(errors):.4f} ({', '.join(f'{e:.4f}' for e in errors)}),"
            f" validation {np.mean([trial.val_loss for trial in trials]):.4f}",
            flush=True,
        )

    decay = optax.exponential_decay(1.0, 1, config.decay, staircase=True)
    for name in config.rows:
        particle, form = (config.networks[name][part].to_dict() for part in ("particle", "form"))
        score(name, particle, config.epochs, optimizer="adam", schedule=decay, **form)

    if (search := config.search).generations:
        cosine = optax.cosine_decay_schedule(1.0, search.epochs)
        best = swarm.tune(
            search.space.to_dict(),
            *data,
            _WORKDIR.value,
            particles=search.particles,
            generations=search.generations,
            epochs=search.epochs,
            schedule=cosine,
            scale=False,
            on_generation=lambda trials: print([t.val_loss for t in trials], file=sys.stderr),
            **search.form,
        ).best.hyperparameters
        print(", ".join(f"{name} {best[name]:.3g}" for name in search.space), flush=True)
        score("tuned", best, search.epochs, schedule=cosine, **search.form)


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
