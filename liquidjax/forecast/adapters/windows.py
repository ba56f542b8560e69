"""The windows of new bars on which a market's adapter trains."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from liquidjax.config import AdapterSettings
from liquidjax.errors import ConfigError, DataError
from liquidjax.forecast.dataset import Dataset, burn_in, features_of
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import BARS_PER_EPOCH, Settings
from liquidjax.market import Bars, Universe
from liquidjax.market.features import WARM_UP
from liquidjax.market.universe.panel import Panel
from liquidjax.swarm import Fold, Sequences

FEWEST_ROWS = 2  # A shorter tail is not worth a window.
_FEWEST_PADDED_BARS = 1024

# For each window: the first row that may warm it up, its first scored row, and where its rows stop.
Spans = Int64[np.ndarray, "windows 3"]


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
        bars: Bars | Universe,
        settings: Settings,
        train: slice,
        validation: slice | None,
    ) -> "Windows":
        """From the spans `train` and `validation` of `bars`, scaled as the model's were."""
        own, window, given = settings.adapter, _window(model, settings.adapter), Universe.of(bars)
        universe = given.recent(train.start, burn_in(window) + WARM_UP)
        skipped, features = (
            len(given.time) - len(universe.time),
            features_of(universe, model.inputs),
        )
        scales = model.scaling, model.target
        dataset = Dataset.scaled(universe, model.inputs, features, *scales, window)

        def spans_of(span: slice) -> Spans:
            span = slice(span.start - skipped, span.stop - skipped)
            return _spans(Panel.purged(universe, span, model.horizon), window)

        shared = ("rank", "alpha", "learning_rate", "epochs", "patience", "batch_size")
        keywords = {name: getattr(own, name) for name in shared} | {
            "targets": own.patterns,
            "seed": settings.seed,
            "windows_per_epoch": max(1, BARS_PER_EPOCH // window),
        }
        learnt = spans_of(train)
        count, size = len(learnt), max(1, _FEWEST_PADDED_BARS // window)
        if validation is None:  # The swarm then pads them itself.
            return cls(_windows(dataset, learnt, count), None, keywords)
        scored = spans_of(validation)
        while count > 4 * size or len(scored) > size:
            size *= 4 if size * window < BARS_PER_EPOCH else 2  # Memory matters more by then.
        keywords["folds"] = [Fold(range(count), range(size))]
        return cls(_windows(dataset, learnt, 4 * size), _windows(dataset, scored, size), keywords)


def _window(model: ForecastModel, adapter: AdapterSettings) -> int:
    window = adapter.window or model.sequence_length
    if (window == 1) != (model.sequence_length == 1):
        has = "no memory" if model.sequence_length == 1 else "a memory, which one bar cannot train"
        raise ConfigError(f"adapter.window is {window}, but the model has {has}. Leave it unset.")
    return window


def _spans(panel: Panel, window: int) -> Spans:
    """Each member's windows meet end to end."""
    spans = [
        (place.start - part.rows.start + WARM_UP, first, place.stop)
        for part, place in zip(panel.parts, panel.places, strict=True)
        for first in range(place.start, place.stop, window)
        if place.stop - first >= min(window, FEWEST_ROWS)
    ]
    if not spans:
        raise DataError("Too few new bars: no instrument has warmed up in time to adapt on them.")
    return np.array(spans)


def _windows(dataset: Dataset, spans: Spans, size: int) -> Sequences:
    """`size` windows, each warmed up on the unscored bars before it. The spare ones are empty."""
    earliest, first, stop = np.pad(spans, [(0, size - len(spans)), (0, 0)]).T[..., None]
    steps = np.arange(-burn_in(dataset.length), dataset.length)
    exists = (first + steps >= earliest) & (first + steps < stop)
    rows = np.where(exists, first + steps, spans[0, 1])
    x, y, dt = dataset.x[rows], dataset.y[rows, None], dataset.dt[rows]
    return Sequences(x, y, dt, mask=exists, weight=exists & (steps >= 0) & ~np.isnan(y[..., 0]))
