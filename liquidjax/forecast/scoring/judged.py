"""What scoring a table finds, whatever it forecasts."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from liquidjax.market.scoring.scorecard import Scorecard


class Judged(NamedTuple):
    """Some forecasts' scorecard beside the baselines', and `notes` on how they were read."""

    card: Scorecard
    baselines: dict[str, Scorecard]
    is_judged: Bool[np.ndarray, " rows"]
    notes: list[str]
