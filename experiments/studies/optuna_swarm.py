"""Optuna chooses the particles by ask and tell, and the swarm trains each batch of them at once.

    pip install optuna
    python experiments/studies/optuna_swarm.py [--batches 5] [--particles 6] [--epochs 10]

The task is to follow a leaky sum of inputs that arrive at irregular times.
"""

import numpy as np
import optuna
from absl import app, flags

from liquidjax import swarm
from liquidjax.cli import as_script

_BATCHES = flags.DEFINE_integer("batches", 5, "Rounds of ask and tell.", lower_bound=1)
_PARTICLES = flags.DEFINE_integer("particles", 6, "Trials a round.", lower_bound=1)
_EPOCHS = flags.DEFINE_integer("epochs", 10, "The most for a trial.", lower_bound=1)


def leaky_sums(count: int, seed: int) -> swarm.Sequences:
    rng = np.random.default_rng(seed)
    x, dt = rng.normal(size=(count, 20, 1)), rng.exponential(size=(count, 20))
    y = x.copy()
    for t in range(1, 20):
        y[:, t] += np.exp(-dt[:, t, None] / 2) * y[:, t - 1]
    return swarm.Sequences(x, y, dt)


def suggest(trial: optuna.Trial) -> dict[str, float]:
    return {
        "learning_rate": trial.suggest_float("learning_rate", 1e-3, 3e-2, log=True),
        "hidden_size": trial.suggest_int("hidden_size", 8, 32),
        "tau_max": trial.suggest_float("tau_max", 1, 10, log=True),
        "dropout": trial.suggest_float("dropout", 0, 0.3),
    }


def main(_: list[str]) -> None:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    train, validation = leaky_sums(1000, seed=0), leaky_sums(200, seed=1)
    # The constant liar keeps one batch's suggestions apart, though none has a result yet.
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True))
    for batch in range(_BATCHES.value):
        asked = [study.ask() for _ in range(_PARTICLES.value)]
        trials = swarm.evaluate(list(map(suggest, asked)), train, validation, epochs=_EPOCHS.value)
        for question, trial in zip(asked, trials, strict=True):
            if trial.status == "ok":
                study.tell(question, trial.val_loss)
            else:
                study.tell(question, state=optuna.trial.TrialState.FAIL)
        print(f"batch {batch}: best validation loss {study.best_value:.4f}", flush=True)
    print(study.best_params)


if __name__ == "__main__":
    with as_script():
        app.run(main)
