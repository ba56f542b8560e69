"""Searches for the best network on arrays. With --workdir, the same command resumes.

    python experiments/tune_arrays.py --config configs/arrays.py [--workdir DIR]

Set any key with `--config.KEY=VALUE`, as in `--config.train.epochs=30`. For a task of your own,
copy the config and give it another `load`.
"""

import sys
from pathlib import Path

from absl import app, flags
from ml_collections import config_flags

import liquidjax
from liquidjax.cli import as_script

_DEFAULT = Path(__file__).parents[1] / "configs/arrays.py"
_CONFIG = config_flags.DEFINE_config_file("config", None, "The task and the search.")
_WORKDIR = flags.DEFINE_string("workdir", None, "Where the search is saved. Default: nowhere.")
_KEYS = ("load", "data", "space", "seed", "search", "model", "train")


def show(generation: list["liquidjax.swarm.Trial"]) -> None:
    losses = (f"{t.val_loss:.4f}" if t.status == "ok" else t.status for t in generation)
    print("Validation losses:", *losses, file=sys.stderr, flush=True)


def main(arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"Unexpected argument {arguments[1]!r}.")
    config = _CONFIG.value
    if missing := [key for key in _KEYS if not hasattr(config, key)]:
        raise app.UsageError(f"The config has no {', '.join(missing)}. Start from {_DEFAULT}.")
    train, validation = config.load(**config.data)
    best = liquidjax.swarm.tune(
        config.space.to_dict(),
        train,
        validation,
        _WORKDIR.value,
        seed=config.seed,
        on_generation=show,
        **config.search,
        **config.model,
        **config.train,
    ).best
    print(f"Best validation loss: {best.val_loss:.4f}, at epoch {best.best_epoch}.")
    print(", ".join(f"{n} {v:.3g}" for n, v in best.hyperparameters.items() if n in config.space))


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
