"""Half-cheetah: the same search for each of four cells, and each winner on five seeds.

    python experiments/paper/cheetah.py --data traces.npz

docs/paper.md has the results, and the time it takes.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seeds = 5
    config.rows = ("cfc", "ltc", "gru", "lstm")  # Of `cells`.
    config.search = {"particles": 4, "generations": 3, "epochs": 30, "prune": True}
    config.space = {"batch_size": 16, "dropout": (0.0, 0.1)}

    shared = {"learning_rate": (3e-3, 2e-2), "weight_decay": (0.1, 1.0)}
    backbone = {"backbone_depth": 2, "backbone_width": (128, 256), "activation": "silu"}
    config.cells = {
        "cfc": shared | backbone | {"hidden_size": (16, 32), "mode": "gated"},
        "gru": shared | {"hidden_size": (65, 128)},
        "lstm": shared | {"hidden_size": (65, 128)},
        # The paper's width, at which an epoch already costs three times the others'. Decay pulls
        # an LTC's weights away from their working ranges, so it gets less.
        "ltc": {"hidden_size": 32, "learning_rate": (1e-2, 1e-1), "weight_decay": (1e-3, 0.1)},
    }
    return config.lock()
