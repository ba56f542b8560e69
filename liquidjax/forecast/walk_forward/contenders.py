"""The model in force and its rivals, which all forecast a period from the bars before it."""

import pandas as pd

from liquidjax.forecast.forecasting import contest, history
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning.rivals import Learners
from liquidjax.forecast.tuning.study import Study
from liquidjax.market import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.market.splits import Splits, purged_splits
from liquidjax.search.space import Space

_FEWEST_EARLIER_BARS = 2000
_TIMES_SETTLED = 4  # Twenty time constants leave less of the first state than float32 can hold.


def history_start(model: ForecastModel, row: int) -> int:
    """Where to start warming up for `row`, so that a late period costs what an early one does."""
    return max(0, row - max(_FEWEST_EARLIER_BARS, _TIMES_SETTLED * history.settled_bars(model)))


class Contenders:
    """A period's model, and baselines fitted on the bars that its update could use.

    Args:
        known: The bars that the model's `update` was given.
        space: The first search's.
    """

    def __init__(
        self, model: ForecastModel, update: str, known: Bars, settings: Settings, space: Space
    ) -> None:
        splits = settings.splits(known) if update == "tune" else _unsealed(len(known), settings)
        self.model, self._learners = model, Learners(Study(known, splits, settings), space)
        self._target = model.target
        if update == "adapt":  # An adapter leaves the model's own references as they were.
            self._target = model.target.fit(known, slice(WARM_UP, len(known) - model.horizon))

    def forecast(self, frozen: ForecastModel, bars: Bars, rows: slice) -> pd.DataFrame:
        """A contest's table at `rows`."""
        models = {"model": self.model, "frozen": frozen}
        start = min(history_start(model, rows.start) for model in models.values())
        bars, rows = bars[start : rows.stop], slice(rows.start - start, rows.stop - start)
        rivals = self._target.references(bars, rows) | self._learners.columns(bars, rows)
        return contest.table_of(models, bars, rows).assign(**rivals)


def _unsealed(count: int, settings: Settings) -> Splits:
    """A search's folds over all of `count` bars. Their holdout is the least that could follow."""
    horizon, length = settings.target.horizon, settings.train.sequence_length
    total = count + horizon + 2
    return purged_splits(total, 1 - count / total, horizon, length, settings.split.folds)
