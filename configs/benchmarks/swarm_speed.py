"""The swarm against ncps on PyTorch and against a plain JAX loop.

    python experiments/benchmarks/swarm_speed.py --config configs/benchmarks/swarm_speed.py

On a CPU, `single` on the wide workload takes many minutes. docs/measurements.md has results.
"""

from ml_collections import ConfigDict, config_dict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.workloads = ("compact", "wide")
    config.lengths = (32, 1)
    config.contenders = ("ncps", "native", "cached", "grouped", "single", "plain")
    config.particles = config_dict.placeholder(int)  # Default: each workload's own number.
    config.epochs = 1
    config.repeats = 4  # Timed runs once compiled: the same number for every contender,
    config.patience_seconds = 60.0  # unless one run takes longer than this.
    # These are also timed with a quarter of their steps visible.
    config.quarters = {"workloads": ("compact",), "contenders": ("cached",)}
    config.race = {"seeds": 2, "seconds": 60.0, "epochs": 20, "bars": 40_000}
    return config.lock()
