"""What adapting costs and gains, over a grid of window, epochs and skip rate.

    python experiments/benchmarks/adaptation_cost.py --config configs/benchmarks/adaptation_cost.py

It takes under a minute on two cores. experiments/benchmarks/README.md has results.
"""

from ml_collections import ConfigDict, config_dict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.grid = {"window": (32, 64, 128), "epochs": (1, 2, 4), "skip_rate": (0.0, 0.5)}
    config.requests = 4
    config.request_bars = (1000,)  # Each request's size. The sizes repeat if they run out.
    config.fewest_bars = 8  # A shorter request is skipped.
    config.data = {
        # Default: a simulated market, whose signal reverses where the requests begin.
        "path": config_dict.placeholder(str),
        "symbol": config_dict.placeholder(str),
        "history_bars": 20_000,  # They train the model.
        "later_bars": 8_000,  # They follow the requests, and only score.
    }
    config.model = {"hidden_size": 64, "backbone_depth": 1, "tau_max": 5.0, "learning_rate": 5e-3}
    config.model_epochs = 10
    config.adapter = {"rank": 4, "targets": "cell", "learning_rate": 1e-2, "batch_size": 8}
    config.fine_tune_rate = 3e-3
    config.repeats = 3  # Timed passes after the warm-up. The quickest counts.
    return config.lock()
