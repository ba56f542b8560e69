"""A summary as rows of words and numbers, for the closing table and the report alike."""

import collections
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from liquidjax import hyperparameters

Summary = Mapping[str, Any]
Row = tuple[str, ...]

LABELS = {
    "bars": ("bars", "{:,}"),
    "judged_bars": ("of them, tradable", "{:,}"),
    "instruments": ("instruments", "{:,}"),
    "times": ("times", "{:,}"),
    "r2": ("R² against zero", "{:.4f}"),
    "mean_r2": ("instruments' mean R²", "{:.4f}"),
    "qlike": ("QLIKE", "{:.4f}"),
    "variance_ratio": ("realised/forecast variance", "{:.3f}"),
    "pinball": ("pinball loss, bps", "{:#,.5g}"),
    "d2": ("D² against history", "{:.4f}"),
    "mean_d2": ("instruments' mean D²", "{:.4f}"),
    "ic": ("IC", "{:.4f}"),
    "rank_ic": ("rank IC", "{:.4f}"),
    "cross_sectional_ic": ("cross-sectional IC", "{:.4f}"),
    "cross_sectional_t": ("its t-statistic", "{:.2f}"),
    "p_value": ("p-value of skill", "{:.2g}"),
    "hodrick_p_value": ("the same, by Hodrick", "{:.2g}"),
    "sharpe": ("Sharpe after costs", "{:.2f}"),
    "psr": ("chance Sharpe > 0", "{:.1%}"),
    "alpha_t": ("t-statistic of alpha", "{:.2f}"),
    "beta": ("beta to holding", "{:.2f}"),
    "trades": ("trades", "{:,}"),
    "max_drawdown": ("max drawdown", "{:.2%}"),
    "total_pnl_bps": ("total P&L, bps", "{:,.0f}"),
    "total_return": ("compounded return", "{:,.2%}"),
    "turnover": ("turnover a year", "{:,.1f}"),
    "gross_exposure": ("gross exposure", "{:.1%}"),
    "net_exposure": ("net exposure", "{:z.1%}"),
    "costs_paid_bps": ("costs paid, bps", "{:,.0f}"),
    "best_days_share": ("P&L in best 5 days", "{:,.0%}"),
    "best_names_share": ("P&L in best 3 names", "{:,.0%}"),
    "cost_bps": ("cost to trade 1, bps", "{:g}"),
    "bars_per_year": ("bars a year", "{:,.0f}"),
}
_UNTRADED = {
    name: LABELS[name]
    for name in (
        *("bars", "instruments", "times", "r2", "mean_r2", "qlike", "variance_ratio"),
        *("pinball", "d2", "mean_d2", "ic", "rank_ic"),
        *("cross_sectional_ic", "cross_sectional_t", "p_value"),
    )
} | {"r2": ("R² against the mean", "{:.4f}")}
_SHARED = ("bars", "judged_bars", "instruments", "times", "cost_bps", "bars_per_year")
_MOST_SYMBOLS, _FEWEST_TO_LOSE_ONE = 12, 20
_PLAUSIBLE_IC = 0.15
_TESTS = {"kupiec_p_value": "Kupiec p", "independence_p_value": "independence p"}
_TESTS |= {"christoffersen_p_value": "Christoffersen p"}
_CHECKS = {"deflated_sharpe": "deflated Sharpe", "pbo": "chance of overfitting (PBO)"}


def shown(value: Any, form: str = "{}") -> str:
    return "n/a" if value is None else form.format(value)


def title(summary: Summary) -> str:
    if summary["trials"] == 1:
        return "Model"
    text = f"Winner of {summary['trials']}: trial {summary['best']['trial']}"
    others = ", ".join(map(str, summary["ensemble"][1:]))
    plural = "s" if len(summary["ensemble"]) > 2 else ""
    return f"{text}, averaged with trial{plural} {others}" if others else text


def winner(summary: Summary) -> list[Row]:
    values = {**summary["best"]["hyperparameters"], "validation loss": summary["best"]["val_loss"]}
    if (metric := summary["best"].get("val_metric")) is not None:
        values["validation metric"] = metric
    return [(name, _value(value)) for name, value in values.items()]


def _value(value: Any) -> str:
    """A hyperparameter may be a name or a switch, and one cell may lack another's."""
    return shown(value, "{:.4g}" if isinstance(value, float) else "{}")


def members(summary: Summary, trials: Sequence[Summary]) -> list[Row]:
    """The networks of an average, under a heading. A single network gives no rows."""
    if len(summary["ensemble"]) < 2:
        return []
    thresholds = hyperparameters.of("trading")
    every = (name for number in summary["ensemble"] for name in trials[number]["hyperparameters"])
    names = [name for name in dict.fromkeys(every) if name not in thresholds]
    ranking = {"val_loss": "validation loss"}
    if summary["best"].get("val_metric") is not None:
        ranking = {"val_metric": "validation metric"} | ranking
    rows: list[Row] = [("trial", *ranking.values(), "best epoch", *names)]
    for trial in (trials[number] for number in summary["ensemble"]):
        values = (_value(trial["hyperparameters"].get(name)) for name in names)
        scores = (f"{trial[name]:.4f}" for name in ranking)
        rows.append((str(trial["trial"]), *scores, str(trial["best_epoch"]), *values))
    return rows


def figures(values: Summary) -> list[Row]:
    return [(label, shown(values[name], form)) for name, (label, form) in _labels(values).items()]


def comparison(summary: Summary, heading: str = "Holdout") -> list[Row]:
    """The holdout's figures, with their intervals and the baselines'. A heading comes first."""
    holdout, baselines = summary["holdout"], summary["baselines"]
    rows: list[Row] = [(heading, "model", "95% interval", *baselines)]
    for name, (label, form) in _labels(holdout).items():
        ends = " to ".join(map(form.format, summary["intervals"].get(name) or ()))
        rivals = ("" if name in _SHARED else shown(b.get(name), form) for b in baselines.values())
        rows.append((label, shown(holdout[name], form), ends, *rivals))
    return rows


def coverage(figures: Summary, baselines: Mapping[str, Summary] | None = None) -> list[Row]:
    """For quantiles, each level's share of returns below and its tests. A heading comes first."""
    if "coverage" not in figures:
        return []
    rivals = baselines or {}
    rows: list[Row] = [("Quantile", "below it", *_TESTS.values(), *rivals)]
    for place, own in enumerate(figures["coverage"]):
        tests = (shown(own[name], "{:.2g}") for name in _TESTS)
        theirs = (f"{rival['coverage'][place]['below']:.2%}" for rival in rivals.values())
        rows.append((f"{100 * own['level']:g}%", f"{own['below']:.2%}", *tests, *theirs))
    return rows


def merit(summary: Summary) -> tuple[str, str]:
    """The name and the label of the share of a reference's loss that was saved."""
    return ("d2", "D²") if summary["target"]["kind"] == "quantiles" else ("r2", "R²")


def checks(summary: Summary) -> list[Row]:
    return [(_CHECKS[name], shown(summary[name], "{:.1%}")) for name in _checks(summary)]


def reasons(values: Summary, why: Mapping[str, str], extra: Mapping[str, str]) -> list[str]:
    """A sentence for each reason why something shown is "n/a". `extra` labels other names."""
    labels = {name: label for name, (label, _) in _labels(values).items()} | dict(extra)
    by_reason = collections.defaultdict(list)
    for name in (name for name in labels if name in why):
        by_reason[why[name]].append(labels[name])
    return [f"Not available ({', '.join(names)}): {reason}." for reason, names in by_reason.items()]


def notes(summary: Summary) -> list[str]:
    """What a reader should know beside the verdict of a run, a walk or a table of forecasts."""
    extra = {name: _CHECKS[name] for name in _checks(summary)}
    extra |= {"intervals": "intervals", "trees": "the trees baseline", "garch": "GARCH"}
    lines = _rules(summary["rules"]) + reasons(summary["holdout"], summary["reasons"], extra)
    lines += _doubts(summary) if summary["verdict"]["skill"] else []
    for name in ("ridge", "trees"):
        if summary["baselines"].get(name, {}).get("trades") == 0:
            lines.append(f"The {name} baseline made no trades, so it has no Sharpe ratio.")
    lines += _of_risk(summary) + _of_universe(summary)
    has_thresholds = "portfolio" not in summary["rules"]  # Ranks are traded without any.
    if (
        has_thresholds
        and summary.get("ensemble", [])[1:]
        and (thresholds := summary["thresholds_bps"])
    ):
        lines.append(
            "The model averages several networks, so it has thresholds of its own:"
            f" {thresholds['low']:.3g} and {thresholds['high']:.3g} bps."
        )
    if (times := summary.get("holdout_scored", 1)) > 1:
        lines.append(f"This holdout has been scored {times} times; each look makes it less fresh.")
    if summary["holdout"].get("total_return") == -1:
        lines.append("The whole equity was lost, and nothing was traded after that.")
    return [*lines, *summary.get("remarks", ()), *warnings(summary)]


def _of_risk(summary: Summary) -> list[str]:
    lines, figures = [], summary["holdout"]
    if (against := summary.get("against_garch")) and against["share"] is not None:
        loss, p = "QLIKE" if "qlike" in figures else "pinball loss", against["p_value"]
        test = "" if p is None else f" (p = {p:.2g} for its being the lower)"
        lines.append(f"The {loss} was {against['share']:.3f} of GARCH's{test}.")
    low, high = summary["intervals"].get("variance_ratio") or (1, 1)
    if not low <= 1 <= high:
        lines.append(
            f"The realised variance was {figures['variance_ratio']:.2f} times the square of"
            " volatility_bps, which is further from 1 than chance explains."
        )
    return lines


def _of_universe(summary: Summary) -> list[str]:
    lines = []
    if leak := (choice := summary.get("market_wide", {})).get("leak"):
        lines.append(f"The market-wide inputs are not used, since they would leak: {leak}.")
    elif choice:
        ours, theirs = (shown(choice[f"val_loss_{side}"], "{:.4g}") for side in ("with", "without"))
        lines.append(
            f"The market-wide inputs are {'used' if choice['is_used'] else 'not used'}: the"
            f" validation loss was {ours} with them, and {theirs} without."
        )
    ends = [datetime.fromisoformat(own["last_time"]) for own in summary.get("instruments", ())]
    all_survived = len(ends) >= _FEWEST_TO_LOSE_ONE and (max(ends) - min(ends)).days < 14
    if all_survived and summary["target"]["kind"] == "return":
        lines.append(
            "No instrument was delisted here. If they were chosen for having survived, that"
            " flatters holding them, and buying their falls."
        )
    return lines


def warnings(summary: Summary) -> list[str]:
    return [f"Warning: {text}" for text in summary["warnings"]]


def _rules(rules: Summary) -> list[str]:
    """A rule that has no phrase here is named by its config key."""
    phrases = {
        "portfolio": "long and short by rank",
        "session": "only in the session {session} {timezone}",
        "long_only": "long only",
        "volatility_target": "sized for a volatility of {volatility_target:.1%} a year",
        "cost_points": "at a further cost of {cost_points:g} points",
    }
    kept = [phrases[n].format_map({"timezone": "UTC", **rules}) for n in phrases if n in rules]
    known = {*phrases, "timezone", "bars_per_year"}  # The last two only serve other rules.
    kept += [f"with backtest.{name}={rules[name]}" for name in rules if name not in known]
    return [f"Traded {', '.join(kept)}."] if kept else []


def importance(summary: Summary) -> list[tuple[str, str, float]]:
    """Each input's name, its figure, and its share of the largest figure. That one comes first."""
    lost = f"{merit(summary)[0]}_lost"
    inputs = sorted(summary["importance"]["inputs"], key=lambda each: -each[lost])
    most = max(inputs[0][lost], 1e-12)
    return [(i["name"], f"{i[lost]:.4f}", max(i[lost], 0) / most) for i in inputs]


def _doubts(summary: Summary) -> list[str]:
    """What weighs against a verdict of skill."""
    holdout, has_edge = summary["holdout"], summary["verdict"]["edge"]
    name, words = ("sharpe", "Sharpe ratio") if has_edge else merit(summary)
    lines = [
        f"The {rival} baseline's {words} was at least as high."
        for rival, figures in summary["baselines"].items()
        if figures[name] is not None and figures[name] >= holdout[name]
    ]
    if has_edge and (summary["intervals"].get("sharpe") or [0])[0] < 0:
        lines.append("The edge is marginal: the Sharpe ratio's 95% interval reaches below zero.")
    if summary["target"]["kind"] == "return" and (holdout["ic"] or 0) > _PLAUSIBLE_IC:
        lines.append("On a real, liquid market, an IC this high is usually a leak or bounce.")
    return lines


def bars(description: Summary) -> list[Row]:
    """What was read, and what was dropped."""
    dropped = "\n".join(f"{n:,} for {reason}" for reason, n in description["dropped"].items())
    rows = {**description, "dropped": dropped or "none"}
    if "extra" in rows:
        rows["extra"] = ", ".join(map(repr, rows["extra"]))
    if symbols := rows.get("symbols"):
        more = f", and {len(symbols) - _MOST_SYMBOLS:,} more" if symbols[_MOST_SYMBOLS:] else ""
        del rows["symbol"], rows["symbols"]
        rows = {"symbols": ", ".join(symbols[:_MOST_SYMBOLS]) + more} | rows
    if "also" in rows:
        rows["also"] = ", ".join(repr(other["name"]) for other in rows["also"])
    return [(name, shown(value)) for name, value in rows.items() if name != "options"]


def _labels(values: Summary) -> dict[str, tuple[str, str]]:
    labels = _UNTRADED if values["trades"] is None else LABELS
    hidden = {"judged_bars"} if values.get("judged_bars") == values["bars"] else set()
    return {name: label for name, label in labels.items() if name in values.keys() - hidden}


def _checks(summary: Summary) -> list[str]:
    names = _CHECKS if summary["target"]["kind"] == "return" else ["pbo"]
    return [name for name in names if name in summary]
