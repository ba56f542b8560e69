"""Which of a search's trials the model averages.

They have equal weights, and no subset is ever tried on validation. So noise there can only choose
among networks that are about equally good.
"""

import math

import numpy as np

from liquidjax.store.folder import Record
from liquidjax.search import loop
from liquidjax.forecast.tuning.study import Study, score

_SHARE_OF_GAIN, _SHARE_OF_SHARPE = 0.2, 0.5  # What a member may lack of the best one's.
# Two good networks' losses on `n` bars differ by chance by about this share, over √n.
_NOISE = 0.25


def members(trials: list[Record], study: Study) -> list[Record]:
    """The best trials, best first. Under `search.drop_trailing`, those far behind are left out.

    The limit only falls as a search goes on, so a trial that is left out is never needed again.
    """
    search = study.settings.search
    best = [trials[i] for i in loop.leaders(trials, search.ensemble, score)]
    if not best or not search.drop_trailing:
        return best
    if search.objective == "sharpe":  # Minus the ratio. If even the best loses, none stands out.
        limit = (1 - _SHARE_OF_SHARPE) * best[0]["objective"]
        return [trial for trial in best if limit >= 0 or trial["objective"] <= limit]
    targets, least = study.dataset.y[study.rows], best[0]["val_loss"]
    targets = targets[~np.isnan(targets)]  # An own target may have gaps.
    gain = float(np.mean(targets**2)) - least  # Over an output of zero.
    margin = max(_SHARE_OF_GAIN * gain, _NOISE * least / math.sqrt(len(targets)))
    return [trial for trial in best if trial["val_loss"] <= least + margin]
