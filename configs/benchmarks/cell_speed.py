"""A swarm of LTCs against ncps, and one of GRUs against PyTorch's own.

    python experiments/benchmarks/swarm_speed.py --config configs/benchmarks/cell_speed.py

It takes a few minutes on two cores. docs/measurements.md has results.
"""

from ml_collections import ConfigDict, config_dict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.workloads = ("ltc", "gru")
    config.lengths = (32,)
    config.contenders = ("ncps", "grouped")
    config.particles = config_dict.placeholder(int)  # Default: each workload's own number.
    config.epochs = 1
    config.repeats = 1
    config.patience_seconds = 60.0
    config.race = {"seeds": 0}
    return config.lock()
