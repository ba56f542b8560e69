"""Scores forecasts on bars, and explains each figure that does not exist."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from liquidjax.market.bars import Bars
from liquidjax.market.forecast_columns import FORECAST, Forecasts, Values, levels_in, values_in
from liquidjax.market.returns import Series, future_return, hides_bounce, lead
from liquidjax.market.scoring import backtest, breadth, coverage, losses, statistics, verdict
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.universe.absences import leaves
from liquidjax.market.universe.panel import Panel

Figures = dict[str, Any]
Columns = Mapping[str, Series]  # The forecasts, and then `actual` and any other outcome.

OF_FORECASTS = (
    *("r2", "d2", "ic", "rank_ic", "p_value", "hodrick_p_value", "mean_r2", "mean_d2"),
    *breadth.OF_RANKS,
)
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
            universe's have a `symbol` too, and a forecast of risk has its own columns.
        figures: R², the Sharpe ratio and the rest, as in the `holdout` of `summary.json`.
        verdict: `skill`, `edge` and `text`.
    """

    rows: pd.DataFrame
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
    rows = pd.DataFrame({FORECAST: forecast, "actual": actual})
    figures = _accuracy(panel, is_judged, rows, np.zeros(len(actual)), horizon) | {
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
            opens = backtest.next_opens(bars, rules, leaves(panel.universe, bars))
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
    panel: Panel, columns: Columns, horizon: int, har: Series, mean: Series
) -> Scorecard:
    """Scores a forecast of volatility against the training `mean`, and tests it against HAR's."""
    table, figures, _ = _untraded(panel, columns, horizon, mean, [har])
    judged = verdict.judge_untraded(figures, horizon, "the volatility forecasts", "HAR's")
    return Scorecard(table, figures, judged)


def score_quantiles(
    panel: Panel,
    columns: Columns,
    horizon: int,
    har: Forecasts,
    history: Forecasts,
) -> Scorecard:
    """Tests quantiles' pinball loss against both references', and each level's coverage."""
    rivals = [values_in(own) for own in (history, har)]
    table, figures, known = _untraded(panel, columns, horizon, rivals[0], rivals)
    layout, is_apart = panel.layout[known], coverage.apart(panel.layout, known, horizon)
    figures["coverage"] = [
        coverage.of_level((columns["actual"] < columns[name])[known], level, layout, is_apart)
        for name, level in levels_in(columns).items()
    ]
    return Scorecard(table, figures, verdict.judge_quantiles(figures, horizon))


def score_column(
    panel: Panel, forecast: Series, actual: Series, horizon: int, mean: Series, name: str
) -> Scorecard:
    """Scores a forecast of the user's own target against its training mean.

    A better constant would beat the mean too, so the forecast must also move with the target.
    """
    columns = {FORECAST: forecast, "actual": actual}
    table, figures, known = _untraded(panel, columns, horizon, mean, [mean])
    if (beats := figures["p_value"]) is not None:
        given = forecast[known], actual[known], horizon, panel.layout[known]
        follows = statistics.covariance_p_value(*given)
        figures["p_value"] = None if follows is None else max(beats, follows)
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
        if name in ("mean_r2", "mean_d2") and verdict.merit(figures) is not None:
            return f"no instrument has {fewest} bars"
        if name in OF_ALPHA and figures["sharpe"] is not None:
            return "the P&L was the market's own, or the market never moved"
        if name in OF_TRADING:
            return "the P&L never varied" if figures["trades"] else "there were no trades"
        if verdict.merit(figures) is None:
            return (
                "the price never moved"
                if figures["trades"] is not None
                else "the target never varied"
            )
        if figures.get("ic", 0) is None:
            return "the forecast, or its outcome, was constant"
        return "the quantity to be tested never varied"

    return {name: reason(name) for name, value in figures.items() if value is None}


def _untraded(
    panel: Panel,
    columns: Columns,
    horizon: int,
    reference: Values,
    rivals: Sequence[Values],
) -> tuple[pd.DataFrame, Figures, backtest.Flags]:
    """The table and figures of the rows with a forecast and an outcome, and which those are.

    The p-value is that of a lower loss than each of the `rivals` has.
    """
    rows = pd.DataFrame(columns)
    known = rows.notna().all(axis=1).to_numpy()
    figures = _accuracy(panel, known, rows, reference, horizon)
    figures |= {name: float(own.mean()) for name, own in losses.of_risk(rows[known]).items()}
    figures |= dict.fromkeys(("p_value", *OF_TRADING))
    figures["bars_per_year"] = panel.universe.times_per_year
    if verdict.times_judged(figures) >= verdict.fewest_bars(horizon):
        ours, *theirs = (losses.of_rows(rows, values)[known] for values in (None, *rivals))
        layout = panel.layout[known]
        tests = [statistics.compare_losses(ours, own, horizon, layout) for own in theirs]
        figures["p_value"] = None if None in tests else max(cast(list[float], tests))
    table = panel.table(**columns, position=np.nan, pnl_bps=np.nan)
    return table.dropna(subset=list(rows), ignore_index=True), figures, known


def _accuracy(
    panel: Panel, is_judged: backtest.Flags, rows: pd.DataFrame, reference: Values, horizon: int
) -> Figures:
    """`rows` have the forecasts and `actual`, in the panel's order."""
    rows, reference = rows[is_judged], reference[is_judged]
    figures: Figures = {"bars": len(rows), "judged_bars": len(rows)}
    figures[losses.merit_name(rows)] = losses.merit(rows, reference)
    if FORECAST in rows:
        pair = rows["actual"].to_numpy(), rows[FORECAST].to_numpy()
        figures["ic"] = statistics.information_coefficient(*pair)
        figures["rank_ic"] = statistics.rank_information_coefficient(*pair)
    if panel.universe.is_lone:
        return figures
    return figures | breadth.of_forecasts(panel.layout[is_judged], rows, reference, horizon)
