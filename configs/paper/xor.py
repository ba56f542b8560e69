"""Event-based XOR: two small networks, one for each core.

    python experiments/paper/xor.py

experiments/paper/README.md has the results, and the time it takes.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.epochs = 200
    config.strings = {"train": 100_000, "validation": 5_000, "test": 10_000}
    config.time_scale = 12.0  # The paper's dt is in 32nds, and the gates learn best near 1.
    config.form = {"mode": "gated", "activation": "relu"}
    config.network = {"hidden_size": 64, "backbone_depth": 1, "dropout": 0.0, "batch_size": 64}
    config.learning_rates = (7e-4, 1.2e-3)
    config.weight_decay = 0.05
    return config.lock()
