"""The adapted model against the frozen one, on bars that neither has seen."""

from collections.abc import Mapping
from typing import Any

from liquidjax.market import Bars
from liquidjax.market.scoring import statistics
from liquidjax.market.scoring.scorecard import Scorecard, explain_nulls
from liquidjax.market.scoring.verdict import SIGNIFICANCE
from liquidjax.workflows.forecasting import inference
from liquidjax.workflows.forecasting.model import ForecastModel

_RIVALS = {"frozen": "the frozen model", "earlier": "the earlier adapter"}


def compare(models: Mapping[str, ForecastModel], bars: Bars, rows: slice) -> dict[str, Any]:
    """`models` are "frozen", "adapted" and, if an adapter was continued, "earlier"."""
    cards = {
        name: model.score(bars, rows, *inference.decide(model, bars, rows), model.cost_bps)
        for name, model in models.items()
    }
    ours, horizon = cards["adapted"], models["adapted"].horizon
    p_values = {name: _p_value(ours, cards[name], horizon) for name in _RIVALS if name in cards}
    return {
        "holdout": {name: card.figures for name, card in cards.items()},
        "reasons": explain_nulls(ours.figures, horizon),
        "p_values": p_values,
        "verdict": ours.verdict,
        "helped": all(p < SIGNIFICANCE for p in p_values.values()),
        "text": judge(p_values),
    }


def judge(p_values: Mapping[str, float]) -> str:
    """Says whether the adapted model beat the closer of its rivals."""
    name = max(p_values, key=p_values.__getitem__)
    rival, p = _RIVALS[name], p_values[name]
    if p >= 0.5:
        return (
            f"Adapting did not help: on the bars kept back, {rival} forecast at least as well."
            f" Keep {rival}."
        )
    if p >= SIGNIFICANCE:
        return (
            f"Adapting did not help reliably: on the bars kept back, its gain over {rival} could"
            f" be chance (p = {p:.2g})."
        )
    rivals = " and ".join(_RIVALS[name] for name in p_values)
    return (
        f"Adapting helped: on the bars kept back, it forecast better than {rivals} (p = {p:.2g})."
    )


def _p_value(ours: Scorecard, theirs: Scorecard, horizon: int) -> float:
    """Under a half if our squared errors are the lower."""
    errors, rivals = (
        (c.rows["actual"] - c.rows["forecast"]).to_numpy() ** 2 for c in (ours, theirs)
    )
    test = statistics.diebold_mariano(errors, rivals, horizon)
    return 1.0 if test is None else test.p_value
