"""The LTC paper's half-cheetah: the CfC, LTC, GRU and LSTM each predict the next state.

    python experiments/paper/cheetah.py --data traces.npz [--workdir DIR]

Each cell gets the same search. Validation chooses every epoch and hyperparameter, and the test set
scores each final network once.
"""

import sys
from pathlib import Path

import optax
import tasks
from absl import app, flags, logging
from ml_collections import config_flags

from liquidjax import LiquidJaxError, swarm

_DEFAULT = Path(__file__).parents[2] / "configs/paper/cheetah.py"
_CONFIG = config_flags.DEFINE_config_file("config", str(_DEFAULT))
_DATA = flags.DEFINE_string("data", None, "The traces; see README.md.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Saves the searches, so that they resume.")

_PUBLISHED = {"LTC": 2.308, "LSTM": 2.500, "CT-RNN": 2.838}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    config = _CONFIG.value
    if not set(config.rows) <= set(config.cells):
        raise app.UsageError(f"config.rows must be among: {', '.join(config.cells)}.")
    train, validation, test = (swarm.Sequences(*part) for part in tasks.cheetah(_DATA.value))

    print("| Cell | Test MSE | Validation | Chosen |\n|---|---|---|---|")
    for cell in config.rows:
        space = {"cell": cell, **config.space, **config.cells[cell]}
        result = swarm.tune(
            space,
            train,
            validation,
            _WORKDIR.value and Path(_WORKDIR.value, cell),
            schedule=optax.warmup_cosine_decay_schedule(0.0, 1.0, 1, config.search.epochs),
            patience=config.search.epochs,
            scale=False,  # As in the paper.
            **config.search,
        )
        seeds = result.retrain(test, seeds=config.seeds)
        val_loss = sum(trial.val_loss for trial in seeds.trials) / config.seeds
        best = result.best.hyperparameters
        chosen = ", ".join(f"{n} {best[n]:.3g}" for n in space if isinstance(space[n], tuple))
        score = f"{seeds.mean:.3f} ± {seeds.std:.3f}"
        print(f"| {cell} | {score} | {val_loss:.3f} | {chosen} |", flush=True)
    for name, error in _PUBLISHED.items():
        print(f"| The paper's {name} | {error:.3f} | | |")


if __name__ == "__main__":
    try:
        app.run(main)
    except LiquidJaxError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
