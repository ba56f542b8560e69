"""Walker2d: the paper's networks, and a search for a better one.

    python experiments/paper/walker2d.py --data rollouts.npz

experiments/paper/README.md has the results, and the time it takes.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seeds = 3
    config.rows = ("gated",)  # Of `networks`.
    config.epochs = 50
    config.decay = 0.95  # Of the learning rate, each epoch.

    small = {"hidden_size": 64, "backbone_width": 256, "backbone_depth": 1, "dropout": 0.1}
    small |= {"learning_rate": 0.02, "gradient_clip": 1.0, "batch_size": 256}
    large = {"hidden_size": 128, "backbone_width": 128, "backbone_depth": 2, "dropout": 0.2}
    large |= {"learning_rate": 0.005, "gradient_clip": 10.0, "batch_size": 128}
    config.networks = {
        "gated": {"particle": small, "form": {"mode": "gated", "activation": "silu"}},
        "no_gate": {"particle": small, "form": {"mode": "no_gate", "activation": "silu"}},
        "pure": {"particle": small, "form": {"mode": "pure", "activation": "silu"}},
        "mixed_memory": {"particle": large, "form": {"mode": "gated", "mixed_memory": True}},
    }

    # The winner is then trained on each seed.
    config.search = {"particles": 4, "generations": 3, "epochs": 10}
    config.search.form = {"mode": "gated", "activation": "silu"}
    config.search.space = {
        "hidden_size": (48, 96),
        "backbone_width": (128, 384),
        "backbone_depth": (1, 2),
        "dropout": (0.0, 0.1),
        "learning_rate": (2e-3, 2e-2),
        "batch_size": (32, 128),
        "weight_decay": (1e-3, 0.3),
    }
    return config.lock()
