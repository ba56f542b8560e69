"""Scores forecasts on bars, and explains each figure that does not exist."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from liquidjax.market.bars import Bars
from liquidjax.market.returns import Series, future_return, hides_bounce, lead
from liquidjax.market.scoring import backtest, breadth, statistics, verdict
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.universe.panel import Panel

Figures = dict[str, Any]

OF_FORECASTS = ("r2", "ic", "rank_ic", "p_value", "hodrick_p_value", "mean_r2", *breadth.OF_RANKS)
OF_ALPHA = ("alpha_t", "beta")
OF_TRADING = (
    *("sharpe", "psr", *OF_ALPHA, "trades"),
    *("max_drawdown", "total_pnl_bps", "total_return", "cost_bps"),
)
NOT_TRADED = "this target is not traded"


class Scorecard(NamedTuple):
    """How some forecasts did.

    Attributes:
        rows: `time`, `forecast`, `actual`, `position` and `pnl_bps`, as in `holdout.csv`. A
            universe's have a `symbol` too.
        figures: R², the Sharpe ratio and the rest, as in the `holdout` of `summary.json`.
        verdict: `skill`, `edge` and `text`.
    """

    rows: pd.DataFrame  # time, forecast, actual, position, pnl_bps
    figures: Figures
    verdict: dict[str, Any]

    def without_verdict(self, reason: str) -> "Scorecard":
        """The same figures, where they cannot be trusted."""
        return self._replace(verdict=verdict.withheld(reason))


def score_returns(
    panel: Panel, forecast: Series, position: Series, horizon: int, rules: Rules
) -> Scorecard:
    """Scores the `forecast`, NaN where none was made, and the `position` at each row.

    Skill is judged on the forecasts that can be acted on, and is tested on what acting earns.
    Bounce makes close-to-close returns predictable, and volatility makes log returns so.
    """
    actual = panel.outcomes(lambda bars: future_return(bars, horizon), horizon)
    fills, layout, per_year = Fills.of(panel, rules), panel.layout, panel.universe.times_per_year
    is_made = ~np.isnan(forecast)
    is_judged = is_made & fills.can_trade & ~np.isnan(actual)
    tests = _TestsOfSkill(panel, forecast, is_judged, horizon, rules)
    pnl, free = fills.profit(position), Fills.of(panel, Rules())
    total, holding = layout.total(pnl), layout.total(free.sizes * free.earned_bps)
    figures = _accuracy(panel, is_judged, actual, forecast, np.zeros(len(actual)), horizon) | {
        "bars": int(is_made.sum()),
        "p_value": tests.covariance(),
        "hodrick_p_value": tests.hodrick(),
        "sharpe": statistics.sharpe(total, per_year),
        "psr": statistics.chance_sharpe_exceeds(total),
        **statistics.against_holding(total, holding, layout.reach(horizon))._asdict(),
        "trades": fills.count_trades(position, pnl),
        "max_drawdown": statistics.max_drawdown(total),
        "total_pnl_bps": float(total.sum()),
        "total_return": float(statistics.gains(total)[-1]),
        "cost_bps": rules.cost_bps,
        "bars_per_year": per_year,
    }
    if not panel.universe.is_lone:
        figures |= breadth.of_portfolio(fills, position, pnl, per_year)
    if verdict.times_judged(figures) < verdict.fewest_bars(horizon):
        figures |= dict.fromkeys(["p_value", "hodrick_p_value", "psr", *OF_ALPHA])
    may_be_bounce = any(hides_bounce(bars[rows]) for bars, rows in panel) and (
        not verdict.is_significant(tests.covariance_a_bar_later())
    )
    table = panel.table(forecast=forecast, actual=actual, position=position, pnl_bps=pnl)
    return Scorecard(table, figures, verdict.judge_returns(figures, horizon, may_be_bounce))


class _TestsOfSkill:
    """The p-values of forecasts against the returns that acting on them earns.

    Where ranks are traded, the ranks are tested, and against the other instruments' returns.
    """

    def __init__(
        self, panel: Panel, forecast: Series, is_judged: backtest.Flags, horizon: int, rules: Rules
    ) -> None:
        self._is_judged, self._horizon, self._across = is_judged, horizon, rules.trades_ranks
        self._forecast = panel.layout.exact.ranks(forecast) if self._across else forecast
        self._layout, self._history = panel.layout, panel.with_history()

        def outcomes(bars: Bars, rows: slice) -> dict[str, np.ndarray]:
            opens = backtest.next_opens(bars, rules, panel.universe.leaves(bars))
            in_session, earned = opens["in_session"], opens["earned_bps"]
            return {
                "next": earned[rows],
                "tradable": backtest.earned_over(in_session, earned, horizon)[rows],
                "can_trade": (in_session & opens["is_filled"])[rows],
            }

        self._found, self._is_scored = (
            self._history.each_named(outcomes),
            self._history.is_in(panel),
        )
        self._tradable = self._found["tradable"][self._is_scored]

    def covariance(self) -> float | None:
        return self._covariance(self._tradable, self._is_judged)

    def covariance_a_bar_later(self) -> float | None:
        has_next = self._is_judged.copy()
        has_next[has_next] = ~np.roll(self._layout[has_next].is_first, -1)
        return self._covariance(lead(self._tradable, 1), has_next)

    def hodrick(self) -> float | None:
        can_trade, is_scored = self._found["can_trade"], self._is_scored
        return statistics.hodrick_p_value(
            np.nan_to_num(self._forecast[can_trade[is_scored]]),
            self._found["next"][can_trade],
            self._horizon,
            self._history.layout[can_trade],
            is_scored[can_trade],
            across=self._across,
        )

    def _covariance(self, outcome: Series, rows: backtest.Flags) -> float | None:
        given = self._forecast[rows], outcome[rows], self._horizon, self._layout[rows]
        return statistics.covariance_p_value(*given, across=self._across)


def score_volatility(
    panel: Panel, forecast: Series, actual: Series, horizon: int, har: Series, mean: Series
) -> Scorecard:
    """Scores a forecast of volatility against the training `mean`, and tests it against HAR's."""
    table, figures, known = _untraded(panel, forecast, actual, mean, horizon)
    if verdict.times_judged(figures) >= verdict.fewest_bars(horizon):
        errors = (actual - forecast)[known], (actual - har)[known]
        figures["p_value"] = statistics.compare_errors(*errors, horizon, panel.layout[known])
    judged = verdict.judge_untraded(figures, horizon, "the volatility forecasts", "HAR's")
    return Scorecard(table, figures, judged)


def score_column(
    panel: Panel, forecast: Series, actual: Series, horizon: int, mean: Series, name: str
) -> Scorecard:
    """Scores a forecast of the user's own target against its training mean.

    A better constant would beat the mean too, so the forecast must also move with the target.
    """
    table, figures, known = _untraded(panel, forecast, actual, mean, horizon)
    actual, forecast, mean, layout = (
        actual[known],
        forecast[known],
        mean[known],
        panel.layout[known],
    )
    if verdict.times_judged(figures) >= verdict.fewest_bars(horizon):
        beats = statistics.compare_errors(actual - forecast, actual - mean, horizon, layout)
        follows = statistics.covariance_p_value(forecast, actual, horizon, layout)
        figures["p_value"] = None if beats is None or follows is None else max(beats, follows)
    subject = f"the forecasts of {name!r}"
    return Scorecard(
        table, figures, verdict.judge_untraded(figures, horizon, subject, "a constant")
    )


def explain_nulls(figures: Mapping[str, Any], horizon: int) -> dict[str, str]:
    """Why each figure that is None does not exist."""

    def reason(name: str) -> str:
        if name in OF_TRADING and figures["trades"] is None:
            return NOT_TRADED
        if name in breadth.OF_SHARES:
            return "there was no profit"
        if (count := verdict.times_judged(figures)) < (fewest := verdict.fewest_bars(horizon)):
            return f"too few bars: {count}, where {fewest} are needed"
        if name in breadth.OF_RANKS:
            return "it takes three instruments at a time, with forecasts that differ"
        if name == "mean_r2" and figures["r2"] is not None:
            return f"no instrument has {fewest} bars"
        if name in OF_ALPHA and figures["sharpe"] is not None:
            return "the P&L was the market's own, or the market never moved"
        if name in OF_TRADING:
            return "the P&L never varied" if figures["trades"] else "there were no trades"
        if figures["r2"] is None:
            return (
                "the price never moved"
                if figures["trades"] is not None
                else "the target never varied"
            )
        if figures["ic"] is None:
            return "the forecast, or its outcome, was constant"
        return "the quantity to be tested never varied"

    return {name: reason(name) for name, value in figures.items() if value is None}


def _untraded(
    panel: Panel, forecast: Series, actual: Series, mean: Series, horizon: int
) -> tuple[pd.DataFrame, Figures, backtest.Flags]:
    """The table and the figures of the rows whose target is known, and which those are."""
    known = ~np.isnan(actual)
    table = panel.table(forecast=forecast, actual=actual, position=np.nan, pnl_bps=np.nan)
    figures = _accuracy(panel, known, actual, forecast, mean, horizon)
    figures |= dict.fromkeys(("p_value", *OF_TRADING))
    figures["bars_per_year"] = panel.universe.times_per_year
    return table.dropna(subset="actual", ignore_index=True), figures, known


def _accuracy(
    panel: Panel,
    is_judged: backtest.Flags,
    actual: Series,
    forecast: Series,
    reference: Series,
    horizon: int,
) -> Figures:
    actual, forecast, reference = actual[is_judged], forecast[is_judged], reference[is_judged]
    figures = {
        "bars": len(actual),
        "judged_bars": len(actual),
        "r2": statistics.r_squared(actual, forecast, reference),
        "ic": statistics.information_coefficient(actual, forecast),
        "rank_ic": statistics.rank_information_coefficient(actual, forecast),
    }
    if panel.universe.is_lone:
        return figures
    layout = panel.layout[is_judged]
    return figures | breadth.of_forecasts(layout, actual, forecast, reference, horizon)
