"""The default ranges, with many particles in a few generations. It is meant for a GPU.

    liquidjax tune --config configs/gpu.py --data BARS

A generation is one batch, and its epoch is as long a chain of steps for 64 networks as for 8. So
this tries 256 networks in fewer steps than the default search takes for 80.
"""

from ml_collections import ConfigDict

import liquidjax


def get_config() -> ConfigDict:
    config = liquidjax.default_config()
    config.search.particles = 64
    config.search.generations = 4
    config.search.halving = False  # A pruned network keeps its place in the batch.
    return config
