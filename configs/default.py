"""The default search: 80 trials.

    python experiments/tune.py --data BARS

docs/measurements.md has the time that it takes, and what it finds.
"""

from ml_collections import ConfigDict

import liquidjax


def get_config() -> ConfigDict:
    return liquidjax.default_config()
