"""The windows of new bars on which a market's adapter trains."""

from typing import Any, NamedTuple

import numpy as np

from liquidjax.config import AdapterSettings
from liquidjax.errors import ConfigError
from liquidjax.forecast.dataset import Dataset, burn_in
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import BARS_PER_EPOCH, Settings
from liquidjax.market import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.swarm import Fold, Sequences

FEWEST_ROWS = 2  # A shorter tail is not worth a window.
_FEWEST_PADDED_BARS = 1024


class Windows(NamedTuple):
    """Those to learn from, and those that choose the epoch, the rank and the rate.

    Both are padded with empty windows to one of a few sizes, so that next week's bars find this
    week's program in the compilation cache. The `keywords` of `swarm.adapt` say which to train on.
    """

    train: Sequences
    validation: Sequences | None
    keywords: dict[str, Any]

    @classmethod
    def cut(
        cls,
        model: ForecastModel,
        bars: Bars,
        settings: Settings,
        train: slice,
        validation: slice | None,
    ) -> "Windows":
        """From the rows `train` and `validation` of `bars`, scaled as the model's were."""
        own, window = settings.adapter, _window(model, settings.adapter)
        skipped = max(0, train.start - burn_in(window) - WARM_UP)
        bars = bars[skipped:]
        features = model.inputs.compute(bars)
        dataset = Dataset.scaled(bars, model.inputs, features, model.scaling, model.target, window)

        def windows(rows: slice, size: int) -> Sequences:
            return _windows(dataset, rows.start - skipped, rows.stop - skipped, size)

        shared = ("rank", "alpha", "learning_rate", "epochs", "patience", "batch_size")
        keywords = {name: getattr(own, name) for name in shared} | {
            "targets": own.patterns,
            "seed": settings.seed,
            "windows_per_epoch": max(1, BARS_PER_EPOCH // window),
        }
        count, size = _count_windows(train, window), max(1, _FEWEST_PADDED_BARS // window)
        if validation is None:  # The swarm then pads them itself.
            return cls(windows(train, count), None, keywords)
        while count > 4 * size or _count_windows(validation, window) > size:
            size *= 4 if size * window < BARS_PER_EPOCH else 2  # Memory matters more by then.
        keywords["folds"] = [Fold(range(count), range(size))]
        return cls(windows(train, 4 * size), windows(validation, size), keywords)


def _window(model: ForecastModel, adapter: AdapterSettings) -> int:
    window = adapter.window or model.sequence_length
    if (window == 1) != (model.sequence_length == 1):
        has = "no memory" if model.sequence_length == 1 else "a memory, which one bar cannot train"
        raise ConfigError(f"adapter.window is {window}, but the model has {has}. Leave it unset.")
    return window


def _count_windows(rows: slice, window: int) -> int:
    whole, tail = divmod(rows.stop - rows.start, window)
    return whole + (tail >= FEWEST_ROWS)


def _windows(dataset: Dataset, start: int, stop: int, size: int) -> Sequences:
    """`size` windows that meet end to end, each warmed up on the unscored bars before it."""
    window = dataset.length
    count = _count_windows(slice(start, stop), window)
    stop = min(stop, start + count * window)
    firsts = start + window * np.arange(size)
    steps = np.arange(-burn_in(window), window)
    rows = firsts[:, None] + steps
    exists = (rows >= WARM_UP) & (rows < stop)
    rows = rows.clip(WARM_UP, stop - 1)
    x, y, dt = dataset.x[rows], dataset.y[rows, None], dataset.dt[rows]
    return Sequences(x, y, dt, mask=exists, weight=exists & (steps >= 0) & ~np.isnan(y[..., 0]))
