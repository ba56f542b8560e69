"""The paper's event-based XOR: the parity of a bit string, from the times at which its bits change.

    python experiments/paper/xor.py [--config.epochs=30]

The last of the training strings choose the epoch and the rate. The test set scores the winner once.
"""

import time
from pathlib import Path

import numpy as np
import optax
import tasks
from absl import app
from ml_collections import config_flags

from liquidjax import swarm
from liquidjax.cli import as_script

_DEFAULT = Path(__file__).parents[2] / "configs/paper/xor.py"
_CONFIG = config_flags.DEFINE_config_file("config")


def main(_: list[str]) -> None:
    config, strings = _CONFIG.value, _CONFIG.value.strings
    fitted, test = (
        events._replace(dt=events.dt * config.time_scale)
        for events in (tasks.xor(strings.train, 1234984), tasks.xor(strings.test, 48736))
    )
    train, validation = (
        swarm.Sequences.classes(*(array[rows] for array in fitted))
        for rows in (slice(-strings.validation), slice(-strings.validation, None))
    )
    network = {**config.network, "weight_decay": config.weight_decay}
    began = time.perf_counter()
    trials = swarm.evaluate(
        [network | {"learning_rate": rate} for rate in config.learning_rates],
        train,
        validation,
        epochs=config.epochs,
        patience=config.epochs,
        seed=config.seed,
        schedule=optax.cosine_decay_schedule(1.0, config.epochs),
        scale=False,  # The paper's inputs are bits, and its times are set above.
        **config.form,
    )
    minutes = (time.perf_counter() - began) / 60
    for rate, trial in zip(config.learning_rates, trials, strict=True):
        curve = " ".join(f"{loss:.3f}" for loss in trial.val_losses[:: max(1, config.epochs // 12)])
        print(
            f"rate {rate:g}: validation loss {trial.val_loss} at epoch {trial.best_epoch}: {curve}"
        )
    best = min(trials, key=lambda trial: np.inf if trial.val_loss is None else trial.val_loss)
    right = best.predict(test.x, test.dt, test.mask)[:, -1].argmax(axis=1) == test.labels
    print(f"test accuracy {right.mean():.2%}, after {minutes:.1f} minutes of training")


if __name__ == "__main__":
    with as_script(_DEFAULT):
        app.run(main)
