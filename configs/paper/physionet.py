"""PhysioNet 2012: the default search for each of five cells, and LightGBM, on five seeds.

    python experiments/paper/physionet.py --data FOLDER

docs/measurements.md has the results, and the time it takes.
"""

from ml_collections import ConfigDict, config_dict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seeds = 5  # Each draws its own validation stays, which all the rows share.
    config.rows = ("cfc", "gru", "lstm", "grud", "ssm", "trees")
    # Keywords of `swarm.tune`. One that is unset takes its default.
    config.search = {
        name: config_dict.placeholder(int) for name in ("generations", "particles", "epochs")
    }
    return config.lock()
