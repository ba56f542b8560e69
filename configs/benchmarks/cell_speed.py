"""Swarms of LTCs against ncps, of GRUs and LSTMs against PyTorch's own, and of the other cells.

    python experiments/benchmarks/swarm_speed.py --config configs/benchmarks/cell_speed.py

It takes a few minutes on two cores. docs/measurements.md has results.
"""

from ml_collections import ConfigDict, config_dict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.workloads = ("ltc", "gru", "lstm", "grud", "ssm")
    config.lengths = (32,)
    config.contenders = ("ncps", "native", "cached", "grouped")
    config.particles = config_dict.placeholder(int)  # Default: each workload's own number.
    config.epochs = 1
    config.repeats = 1
    config.patience_seconds = 60.0
    # These are also timed with a quarter of their steps visible.
    config.quarters = {"workloads": ("gru",), "contenders": ("cached",)}
    config.race = {"seeds": 0}
    return config.lock()
