"""Follows a sum that leaks away between inputs, which arrive at irregular times.

    python experiments/tune_arrays.py --config configs/arrays.py

It takes about 10 s on two cores. The best validation loss is about 0.0014, where the target's
variance is 1.9 and no forecast that ignores the time gaps gets under 0.1.
"""

import numpy as np
from ml_collections import ConfigDict

from liquidjax import swarm


def leaky_sums(sequences: int, length: int, seed: int) -> tuple[swarm.Sequences, swarm.Sequences]:
    """y' = y exp(−dt / 2) + x. The last fifth of the sequences validate."""
    rng = np.random.default_rng(seed)
    x, dt = rng.normal(size=(sequences, length, 1)), rng.exponential(size=(sequences, length))
    y = x.copy()
    for t in range(1, length):
        y[:, t] += np.exp(-dt[:, t, None] / 2) * y[:, t - 1]
    n = sequences * 4 // 5
    return swarm.Sequences(x[:n], y[:n], dt[:n]), swarm.Sequences(x[n:], y[n:], dt[n:])


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.load = leaky_sums  # It takes the keys of `data`.
    config.data = {"sequences": 1250, "length": 20, "seed": 0}
    config.search = {"particles": 6, "generations": 4, "method": "guided", "prune": False}
    config.space = {
        "learning_rate": (1e-3, 3e-2),
        "hidden_size": (8, 32),
        "backbone_depth": (1, 1),
        "dropout": (0.0, 0.1),
        "batch_size": (16, 64),
    }
    config.model = {"mode": "gated", "activation": "lecun_tanh", "mixed_memory": False}
    config.train = {"epochs": 15, "patience": 10, "optimizer": "adamw"}
    return config.lock()
