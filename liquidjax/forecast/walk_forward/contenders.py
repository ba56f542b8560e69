"""The model in force and its rivals, which all forecast a period from the bars before it."""

import pandas as pd

from liquidjax.forecast.forecasting import contest, history
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning.rivals import Learners
from liquidjax.forecast.tuning.study import Study
from liquidjax.market import Universe
from liquidjax.market.splits import Splits, purged_splits
from liquidjax.market.universe.panel import Panel
from liquidjax.search.space import Space

_FEWEST_EARLIER_BARS = 2000
_TIMES_SETTLED = 4  # Twenty time constants leave less of the first state than float32 can hold.


def enough_history(model: ForecastModel) -> int:
    """How many bars to warm up on, so that a late period costs what an early one does."""
    return max(_FEWEST_EARLIER_BARS, _TIMES_SETTLED * history.settled_bars(model))


class Contenders:
    """A period's model, and baselines fitted on the bars that its update could use.

    Args:
        known: The bars that the model's `update` was given.
        space: The first search's.
    """

    def __init__(
        self, model: ForecastModel, update: str, known: Universe, settings: Settings, space: Space
    ) -> None:
        count = len(known.time)
        splits = settings.splits(known) if update == "tune" else _unsealed(count, settings)
        study = Study(known, splits, settings, model.inputs.market_wide)
        self.model, self._learners, self._target = model, Learners(study, space), model.target
        if update == "adapt":  # An adapter leaves the model's own references as they were.
            self._target = model.target.fit(Panel.purged(known, slice(0, count), model.horizon))

    def forecast(
        self, frozen: ForecastModel, universe: Universe, span: slice, is_first: bool
    ) -> pd.DataFrame:
        """A contest's table. As in a holdout, the first positions take in the requests before."""
        models = {"model": self.model, "frozen": frozen}
        lead_in = frozen.horizon if is_first else 1
        earlier = max(map(enough_history, models.values())) + lead_in - 1
        recent = universe.until(span.stop).recent(span.start, earlier)
        panel = Panel.warm(recent, slice(span.start - span.stop, None)).with_lead_in(lead_in)
        rivals = panel.each_named(self._target.references) | self._learners.columns(panel)
        return panel.table(**contest.columns_of(models, panel) | rivals)


def _unsealed(count: int, settings: Settings) -> Splits:
    """A search's folds over all of `count` bars. Their holdout is the least that could follow."""
    horizon, length = settings.target.horizon, settings.train.sequence_length
    total = count + horizon + 2
    return purged_splits(total, 1 - count / total, horizon, length, settings.split.folds)
