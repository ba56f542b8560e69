"""Joins the periods' forecasts, and scores them as one holdout."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool

from liquidjax.market import Bars, trees
from liquidjax.market.returns import Series, mean
from liquidjax.market.scoring import scorecard, statistics, verdict
from liquidjax.market.scoring.scorecard import Figures, Scorecard
from liquidjax.market.scoring.summary import passive_baselines
from liquidjax.market.splits import decidable
from liquidjax.store.folder import Record
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.tuning import holdout
from liquidjax.forecast.walk_forward.schedule import Period

_CONTENDERS = ("model", "frozen", "mean", "har", "ridge", "trees")


def join(
    first: ForecastModel,
    bars: Bars,
    periods: Sequence[Period],
    tables: Sequence[pd.DataFrame],
    is_updated: bool,
) -> holdout.Findings:
    """From `Contenders.forecast` of each period, under the `first` model's target and rules.

    The summary also has `periods`, the figures of each, and `against_frozen`.
    """
    table = pd.concat(tables, join="inner", ignore_index=True)
    table = table if is_updated else table.drop(columns="frozen")
    rows = decidable(periods[0].rows.start, len(bars), first.horizon)
    cards = {name: _score(first, bars, rows, table, name) for name in _CONTENDERS if name in table}
    sides = {name: cards.pop(name) for name in _CONTENDERS[:2] if name in cards}
    card = first.unless_leaky(sides["model"], bars[: rows.start])  # As the first search found.
    card, scored = first.unless_leaky(card, bars), card.rows["time"]
    reference = np.zeros(len(scored))
    if first.target.is_traded:
        cards = passive_baselines(bars, rows, first.horizon, first.rules) | cards
    else:
        reference = cards["mean"].rows["forecast"].to_numpy()
    frozen = {"frozen": sides["frozen"]} if "frozen" in sides else {}
    found = holdout.findings(first, bars, rows, card, frozen | cards, reference)
    if "trees" not in cards:
        why = trees.why_unavailable() or "LightGBM was missing when some periods were forecast"
        found.summary["reasons"]["trees"] = why

    edges = scored.dt.tz_localize(None).to_numpy().searchsorted([p.start for p in periods])
    parts = map(slice, edges, [*edges[1:], len(scored)])
    is_judged = holdout.judged_rows(first, bars, rows, card)
    found.summary["periods"] = [_of_period(sides, reference, is_judged, p, first) for p in parts]
    found.summary["against_frozen"] = _compare(sides, first.horizon) if frozen else None
    return found


def _score(
    first: ForecastModel, bars: Bars, rows: slice, table: pd.DataFrame, name: str
) -> Scorecard:
    # The table begins with the requests, made just before, that the first positions take in.
    own = slice(first.horizon - 1, first.horizon - 1 + rows.stop - rows.start)

    def column(name: str) -> Series:
        return table[name].to_numpy()[own]

    if first.column is not None:
        return scorecard.score_column(bars, rows, column(name), first.target, column("mean"))
    if first.har is not None:
        rivals = column("har"), column("mean")
        return scorecard.score_against_har(bars, rows, column(name), first.target, *rivals)
    asked = mean(table[f"{name}_request"].to_numpy(), first.horizon)[own]
    position = first.rules.allowed(asked, first.rules.sizes(bars)[rows])
    return first.score(bars, rows, column(name), position)


def _of_period(
    sides: Mapping[str, Scorecard],
    reference: Series,
    is_judged: Bool[np.ndarray, " rows"],
    part: slice,
    first: ForecastModel,
) -> Record:
    """Cut from the joined record, so the periods' P&L adds up to the whole's."""
    count, judged = int(part.stop - part.start), part.start + np.flatnonzero(is_judged[part])

    def figures(card: Scorecard) -> Figures:
        actual, forecast = (card.rows[name].to_numpy()[judged] for name in ("actual", "forecast"))
        pnl = card.rows["pnl_bps"].to_numpy()[part]
        found: Figures = dict.fromkeys(("r2", "ic", "sharpe", "total_pnl_bps"))
        if is_credible := len(judged) >= verdict.fewest_bars(first.horizon):
            found["r2"] = statistics.r_squared(actual, forecast, reference[judged])
            found["ic"] = statistics.information_coefficient(actual, forecast)
        if first.target.is_traded:
            found["total_pnl_bps"] = float(pnl.sum())
            if is_credible:
                found["sharpe"] = statistics.sharpe(pnl, card.figures["bars_per_year"])
        return found

    return {"bars": count} | {name: figures(card) for name, card in sides.items()}


def _compare(sides: Mapping[str, Scorecard], horizon: int) -> Record:
    """Whether the updated model's squared errors were below the frozen one's."""
    ours, theirs = (
        (card.rows["actual"] - card.rows["forecast"]).to_numpy() ** 2 for card in sides.values()
    )
    test = statistics.diebold_mariano(ours, theirs, horizon)
    p = test.p_value if test and len(ours) >= verdict.fewest_bars(horizon) else None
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
