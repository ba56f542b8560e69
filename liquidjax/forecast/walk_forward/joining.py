"""Joins the periods' forecasts, and scores them as one holdout."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from liquidjax.forecast.forecasting import contest
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.tuning import holdout
from liquidjax.forecast.walk_forward.schedule import Period
from liquidjax.market import Universe
from liquidjax.market.scoring import losses, statistics, verdict
from liquidjax.market.scoring.scorecard import Figures, Scorecard
from liquidjax.market.splits import decidable
from liquidjax.market.universe.layout import Layout, times_of
from liquidjax.market.universe.panel import Panel
from liquidjax.store.records import Json


def join(
    first: ForecastModel,
    bars: Universe,
    periods: Sequence[Period],
    tables: Sequence[pd.DataFrame],
    is_updated: bool,
) -> holdout.Findings:
    """From `Contenders.forecast` of each period, under the `first` model's target and rules.

    The summary also has `periods`, the figures of each, and `against_frozen`.
    """
    table = pd.concat(filter(len, tables), join="inner", ignore_index=True)
    span = decidable(periods[0].rows.start, len(bars.time), first.horizon)
    names = [name for name in table if is_updated or not name.startswith("frozen")]
    cards = contest.score(first, panel := Panel.warm(bars, span), table[names])
    sides: dict[str, Scorecard] = {
        name: cards[name] for name in ("model", "frozen") if name in cards
    }
    card = first.unless_leaky(sides["model"], bars.until(span.start))  # As the first search found.
    found = holdout.findings(first, panel, cards | {"model": first.unless_leaky(card, bars)})

    scored = times_of(found.rows)
    edges = scored.searchsorted([period.start for period in periods])
    parts = map(slice, edges, [*edges[1:], len(scored)])
    found.summary["periods"] = [_of_period(sides, found, part, first) for part in parts]
    found.summary["against_frozen"] = _compare(sides, first.horizon) if is_updated else None
    return found


def _of_period(
    sides: Mapping[str, Scorecard],
    whole: holdout.Findings,
    part: slice,
    first: ForecastModel,
) -> Json:
    """Cut from the joined record, so the periods' P&L adds up to the whole's."""
    count, judged = int(part.stop - part.start), part.start + np.flatnonzero(whole.is_judged[part])
    layout = Layout.of_table(whole.rows[part])
    is_credible = len(layout[whole.is_judged[part]].times) >= verdict.fewest_bars(first.horizon)

    def figures(card: Scorecard) -> Figures:
        rows, pnl = card.rows.iloc[judged], layout.total(card.rows["pnl_bps"].to_numpy()[part])
        merit = losses.merit_name(rows)
        found: Figures = dict.fromkeys((merit, "ic", "sharpe", "total_pnl_bps"))
        if is_credible:
            found[merit] = losses.merit(rows, whole.reference[judged])
        if is_credible and "forecast" in rows:
            pair = (rows[name].to_numpy() for name in ("actual", "forecast"))
            found["ic"] = statistics.information_coefficient(*pair)
        if first.target.is_traded:
            found["total_pnl_bps"] = float(pnl.sum())
            if is_credible:
                found["sharpe"] = statistics.sharpe(pnl, card.figures["bars_per_year"])
        return found

    return {"bars": count} | {name: figures(card) for name, card in sides.items()}


def _compare(sides: Mapping[str, Scorecard], horizon: int) -> Json:
    """Whether the updated model's losses were below the frozen one's."""
    p = contest.p_value_against(sides["model"], sides["frozen"], horizon)
    if p is None:
        text = "Too few bars have followed an update to say whether updating helps."
    elif p >= 0.5:
        text = "Updating did not help: the frozen model forecast at least as well."
    elif verdict.is_significant(p):
        text = f"Updating helped: the forecasts were better than the frozen model's (p = {p:.2g})."
    else:
        text = (
            "Updating did not help reliably: its gain over the frozen model could be chance"
            f" (p = {p:.2g})."
        )
    return {"p_value": p, "helped": verdict.is_significant(p), "text": text}
