"""A saved model, put to use on a whole history or a bar at a time."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, PyTree

from liquidjax.errors import DataError, RunError, check_number, warn
from liquidjax.forecast.forecasting import adapted, contest, history
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.forecasting.stream import Stream
from liquidjax.forecast.forecasting.stream_state import StreamState
from liquidjax.market import Bars, Universe, leaks
from liquidjax.market.features import WARM_UP
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.splits import decidable
from liquidjax.market.targets import Return
from liquidjax.market.times import iso, to_time
from liquidjax.market.universe.panel import Panel
from liquidjax.store import models
from liquidjax.store.paths import local_path
from liquidjax.store.runs import RunFolder
from liquidjax.swarm import Model


def load(run: str | os.PathLike, adapter: str | os.PathLike | None = None) -> "Forecaster":
    """Loads the model of a finished run.

    Args:
        run: The run's folder, or its `model` folder.
        adapter: A folder that `adapt` wrote for this model. It is merged into the loaded weights,
            so a forecast costs no more.

    Returns:
        The model, ready to forecast.

    Examples:
        >>> bars = market.simulate(8000).bars
        >>> forecasts = liquidjax.load("runs/example").predict(bars, start=bars.time[-100])
        >>> forecasts["forecast"].shape
        (100,)
    """
    model = load_model(run)
    if adapter is None:
        return Forecaster(model)
    return Forecaster(adapted.merge(model, [adapted.restore(model, adapter)])[0], is_adapted=True)


def load_model(run: str | os.PathLike) -> ForecastModel:
    return ForecastModel.load(model_path(run))


def is_run(path: str | os.PathLike) -> bool:
    """Whether `path` is a run's or a model's. Other libraries' folders have a config.json too."""
    folder = RunFolder(path)
    return models.exists(folder.path) or models.exists(folder.model) or folder.trials.exists()


def model_path(run: str | os.PathLike) -> Path:
    folder = RunFolder(run)
    for path in (folder.model, folder.path):
        if models.exists(path):
            return path
    folder.require_manifest()
    if folder.read_summary() is not None:
        raise RunError(f"{folder.model} is missing. Put it back, or run its command again.")
    raise RunError(f"{folder.path} has no model yet. Run its command again to finish it.")


class Forecaster:
    """Forecasts returns, with positions to match, or another target. `load` makes one."""

    def __init__(self, model: ForecastModel, *, is_adapted: bool = False) -> None:
        self._model = model
        self._subject = "the model or its adapter" if is_adapted else "the model"

    @property
    def model(self) -> Model:
        """The networks and their scaling, as a `swarm.Model` of the features."""
        return self._model

    @property
    def spec(self) -> Any:
        """The winning network's sizes and constants: for a CfC, a `cfc.Spec`."""
        return self._model.networks[0].spec

    @property
    def params(self) -> PyTree:
        """The winning network's weights, with any adapter merged in."""
        return self._model.networks[0].params

    @property
    def horizon(self) -> int:
        """How many bars ahead it forecasts."""
        return self._model.horizon

    @property
    def cut_off(self) -> np.datetime64:
        """The time of the last bar that the run was given or, if later, its adapter saw."""
        return self._model.cut_off

    def predict(self, bars: Bars | Universe, start: Any = None) -> pd.DataFrame:
        """Forecasts at the close of each bar after the 200 of warm-up.

        Args:
            bars: Of the model's interval, with any own columns and other markets that it takes.
                A universe may have any members, also ones that the model never saw.
            start: The time at which the rows begin. The bars before it only warm up.

        Returns:
            A row for each bar: its `time`; the `forecast`, which for a return is in basis points;
            the `position` to hold from the next open, NaN if the target is not traded; whether the
            bar is `in_sample`; and its `close`. If an input seems to know the future, a further
            column `leak` is true. A universe's rows have a `symbol` too, and each position is a
            share of the whole portfolio's equity. A volatility model's `forecast` is a logarithm,
            and its `volatility_bps` is the one to size by. Quantiles take the place of `forecast`,
            as columns such as `q0.01`.
        """
        model = self._model
        universe = history.checked(model, bars, fewest=WARM_UP + 1)
        panel = _from(start, universe, slice(0, len(universe.time)))
        is_seen = self._find_seen(panel)
        history.warn_of_history(model, universe)
        close = panel.gather(lambda own: own.close)
        table = panel.table(**model.decide(panel), in_sample=is_seen, close=close)
        returns = Return(horizon=model.horizon)  # The bars need not have an own target.
        is_leaky = leaks.warn_of_leaks(
            universe, model.inputs.columns, returns, model.inputs.market_wide
        )
        return table.assign(leak=True) if is_leaky else table

    def backtest(
        self, bars: Bars | Universe, start: Any = None, cost_bps: float | None = None
    ) -> Scorecard:
        """Scores `predict`'s rows, as the holdout is scored.

        Args:
            bars, start: As for `predict`.
            cost_bps: The cost of changing the position by 1, in basis points. Default: the run's.

        Returns:
            `.rows`, as in `holdout.csv`; `.figures` and `.verdict`, as in `summary.json`. There is
            no verdict if any row is as early as the last bar that trained or selected the model,
            or if an input seems to know the future.

        Examples:
            >>> bars = market.simulate(10_000).bars
            >>> card = liquidjax.load("runs/example").backtest(bars, start=bars.time[8000])
            >>> sorted(card.verdict)
            ['edge', 'skill', 'text']
        """
        model, horizon = self._model, self._model.horizon
        if cost_bps is not None:
            check_number("cost_bps", cost_bps, at_least=0)
            model = dataclasses.replace(
                model, rules=dataclasses.replace(model.rules, cost_bps=cost_bps)
            )
        universe = history.checked(model, bars, fewest=WARM_UP + horizon + 2)
        panel = _from(start, universe, decidable(0, len(universe.time), horizon))
        seen = np.count_nonzero(self._find_seen(panel))
        card = contest.score_models({"model": model}, panel)["model"]
        if seen:
            reason = f"{seen:,} of these bars are no later than the model's training"
            return card.without_verdict(reason)
        return model.unless_leaky(card, universe)

    def stream(self, history: Bars | Universe) -> Stream:
        """Starts live use.

        Args:
            history: At least 200 bars. The network's memory takes more bars to fill, and a warning
                says how many. Of a universe, any member with fewer goes on warming up.

        Returns:
            A stream that waits for the bar after those.

        Examples:
            >>> bars = market.simulate(8000).bars
            >>> stream = liquidjax.load("runs/example").stream(bars)
            >>> forecast, position = stream.update(stream.next_time, *[bars.close[-1]] * 4, 1000)
        """
        return Stream(self._model, StreamState.after(self._model, history))

    def resume(self, path: str | os.PathLike) -> Stream:
        """Returns the stream that `stream.save` wrote to `path`, for this model and adapter."""
        return Stream(self._model, StreamState.load(self._model, local_path(path)))

    def export(self, path: str | os.PathLike) -> None:
        """Writes one step as ONNX, with the scaling, the average and any adapter merged in.

        Args:
            path: The file. Exporting replaces an earlier export, and refuses any other file.
        """
        self._model.export(path)

    def _find_seen(self, panel: Panel) -> Bool[np.ndarray, " rows"]:
        """Marks the rows that are not out of sample, and warns of those and of odd inputs."""
        model = self._model
        history.warn_of_members(model, panel.universe)
        model.inputs.warn_of_gaps(panel)
        is_seen = panel.time <= model.last_seen
        if seen := np.count_nonzero(is_seen):
            warn(
                f"{seen:,} of these bars are no later than {iso(model.last_seen)}, the last that"
                f" trained or selected {self._subject}. Results on them flatter it; start after"
                " that time."
            )
        return is_seen


def _from(start: Any, universe: Universe, possible: slice) -> Panel:
    first = 0 if start is None else int(universe.time.searchsorted(to_time(start)))
    if not (panel := Panel.warm(universe, slice(first, possible.stop))).parts:
        since = iso(universe.time[0] if start is None else to_time(start))
        raise DataError(f"No bar is left from {since} on. There are {universe}.")
    return panel
