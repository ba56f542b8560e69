"""How much a model leans on each of its inputs."""

import numpy as np

from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.market.scoring import losses
from liquidjax.store.records import Json

_FEWEST_ROWS, _MOST_ROWS = 1024, 8192
_ROWS_AT_ONCE = 2**14
_MOST_MEMBERS = 16


def of_inputs(model: ForecastModel, data: Dataset, validation: slice) -> Json | None:
    """The R² or D² of the scaled target that is lost when one input is shuffled over the rows.

    Every input costs a pass, so it takes only the last quarter of the `validation` rows, within
    limits, and of a few instruments. None if the target does not vary there.
    """
    places = data.panel(validation).places
    places = places[:: -(-len(places) // _MOST_MEMBERS)]
    available = sum(rows.stop - rows.start for rows in places)
    each = int(np.clip(available // 4, _FEWEST_ROWS, _MOST_ROWS)) // len(places)
    parts = [np.arange(rows.start, rows.stop)[-each:] for rows in places]
    count = len(rows := np.concatenate(parts))
    x, dt, y = data.x[rows], data.dt[rows], data.y[rows].astype(np.float64)
    # They all run end to end, so the first rows of each only clear the state of the one before.
    for own in np.split(y, np.cumsum(list(map(len, parts)))):
        own[: min(data.length - 1, len(own) // 4)] = np.nan
    scored = np.flatnonzero(~np.isnan(y))
    y, levels = y[scored], data.target.levels
    if len(scored) < 2 or not y.var():
        return None
    whole, figure = (losses.of_constant(y, levels), "d2_lost") if levels else (y.var(), "r2_lost")

    order = np.random.default_rng(0).permutation(count)
    passes, at_once = [None, *range(x.shape[1])], _ROWS_AT_ONCE // count
    errors = []
    for start in range(0, len(passes), at_once):
        shuffled = passes[start : start + at_once]
        copies = np.tile(x, (len(shuffled), 1, 1))
        for copy, column in zip(copies, shuffled, strict=True):
            if column is not None:
                copy[:, column] = x[order, column]
        steps = np.concatenate(copies), np.tile(dt, len(copies))
        outputs, _ = model.unscaled.unroll(model.start(), *steps)
        for own in np.split(outputs, len(copies)):
            errors.append(float(losses.loss(y, data.as_values(own[scored]), levels).mean()))
    pairs = zip(model.inputs.names, errors[1:], strict=True)
    lost = [{"name": name, figure: (error - errors[0]) / whole} for name, error in pairs]
    return {"bars": len(scored), "inputs": lost}
