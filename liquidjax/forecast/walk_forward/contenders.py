"""The model in force and its rivals, which all forecast a period from the bars before it."""

import dataclasses

import pandas as pd

from liquidjax.market import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.market.linear import Har
from liquidjax.market.scoring import backtest
from liquidjax.market.splits import Splits, purged_splits
from liquidjax.market.targets import Column
from liquidjax.search.space import Space
from liquidjax.forecast.forecasting import inference
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning.baselines import Learners, training_mean
from liquidjax.forecast.tuning.study import Study

_FEWEST_EARLIER_BARS = 2000
_TIMES_SETTLED = 4  # Twenty time constants leave less of the first state than float32 can hold.


def history_start(model: ForecastModel, row: int) -> int:
    """Where to start warming up for `row`, so that a late period costs what an early one does."""
    return max(0, row - max(_FEWEST_EARLIER_BARS, _TIMES_SETTLED * inference.settled_bars(model)))


class Contenders:
    """The baselines are fitted again at every update, on the bars that the update could use.

    Args:
        known: The bars that the model's `update` was given.
        space: The first search's.
    """

    def __init__(
        self, model: ForecastModel, update: str, known: Bars, settings: Settings, space: Space
    ) -> None:
        splits = settings.splits(known) if update == "tune" else _unsealed(len(known), settings)
        self.model, self._learners = model, Learners(Study(known, splits, settings), space)
        if update == "adapt":  # An adapter leaves the model's own HAR and mean as they were.
            rows = slice(WARM_UP, len(known) - model.horizon)
            model = dataclasses.replace(
                model,
                har=model.har and Har.fit(known, rows, model.target),
                column=model.column and Column.fit(known, rows, model.column.name),
            )
        self._har, self._mean = model.har, training_mean(model)

    def forecast(self, frozen: ForecastModel, bars: Bars, rows: slice) -> pd.DataFrame:
        """Each one's forecast at `rows`, by name, and any position asked for as NAME_request."""
        models = {"model": self.model, "frozen": frozen}
        starts = {model: history_start(model, rows.start) for model in models.values()}
        found = {
            model: inference.forecast(model, bars[start : rows.stop])[0][rows.start - rows.stop :]
            for model, start in starts.items()
        }
        columns = {name: found[model] for name, model in models.items()}
        start = starts[self.model]
        recent, own = bars[start : rows.stop], slice(rows.start - start, rows.stop - start)
        if self._har is not None:
            columns["har"] = self._har.forecast(recent, own, self.model.target)
        columns |= self._learners.forecasts(recent, own)
        traders = {name: m.thresholds for name, m in models.items()} | self._learners.thresholds
        for name, thresholds in traders.items():
            if thresholds is not None:
                columns[f"{name}_request"] = backtest.requests(columns[name], thresholds)
        table = pd.DataFrame({"time": pd.DatetimeIndex(bars.time[rows], tz="UTC"), **columns})
        return table if self.model.target.is_traded else table.assign(mean=self._mean)


def _unsealed(count: int, settings: Settings) -> Splits:
    """A search's folds over all of `count` bars. Their holdout is the least that could follow."""
    horizon, length = settings.target.horizon, settings.train.sequence_length
    total = count + horizon + 2
    return purged_splits(total, 1 - count / total, horizon, length, settings.split.folds)
