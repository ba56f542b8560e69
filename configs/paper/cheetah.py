"""Half-cheetah: the same search for each of four cells, and each winner on five seeds.

    python experiments/paper/cheetah.py --data traces.npz

experiments/paper/README.md has the results, and the time it takes.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seeds = 5
    config.rows = ("cfc", "ltc", "gru", "lstm")  # Of `cells`.
    config.search = {"particles": 5, "generations": 2, "epochs": 20, "method": "pso"}
    config.space = {"batch_size": 16, "dropout": (0.0, 0.1)}

    shared = {"learning_rate": (3e-3, 1.5e-2), "weight_decay": (0.1, 1.0)}
    backbone = {"backbone_depth": (1, 2), "backbone_width": (64, 112)}
    config.cells = {
        "cfc": shared | backbone | {"hidden_size": (128, 192), "mode": "no_gate"},
        "gru": shared | {"hidden_size": (97, 160)},
        "lstm": shared | {"hidden_size": (97, 160)},
        # The paper's width, at which an epoch is already the dearest of the four. Decay pulls
        # an LTC's weights away from their working ranges, so it gets less.
        "ltc": {"hidden_size": 32, "learning_rate": (1e-2, 1e-1), "weight_decay": (1e-3, 0.1)},
    }
    return config.lock()
