"""Which of a search's trials the model averages.

They have equal weights, and no subset is ever tried on validation. So noise there can only choose
among networks that are about equally good.
"""

import math

import numpy as np

from liquidjax.runs.folder import Record
from liquidjax.search import loop
from liquidjax.workflows.tuning.study import Study, score

_SHARE_OF_GAIN = 0.2
# Two good networks' losses on `n` bars differ by chance by about this share, over √n.
_NOISE = 0.25


def members(trials: list[Record], study: Study) -> list[Record]:
    """The best trials, best first. Unless their number was set, those far behind are left out.

    The limit only falls as a search goes on, so a trial that is left out is never needed again.
    """
    search = study.settings.search
    best = [trials[i] for i in loop.leaders(trials, search.most_members, score)]
    if not best or search.ensemble is not None or search.objective != "loss":
        return best
    targets, least = study.dataset.y[study.rows], best[0]["val_loss"]
    targets = targets[~np.isnan(targets)]  # An own target may have gaps.
    gain = float(np.mean(targets**2)) - least  # Over an output of zero.
    margin = max(_SHARE_OF_GAIN * gain, _NOISE * least / math.sqrt(len(targets)))
    return [trial for trial in best if trial["val_loss"] <= least + margin]
