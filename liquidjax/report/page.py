"""`report.html`: one page, with nothing to fetch and no script."""

from liquidjax.report import attribution, diagnostics, instruments, results, search_page
from liquidjax.report.results import Summary
from liquidjax.report.search_page import template
from liquidjax.store import upgrade
from liquidjax.store.records import Json, Manifest
from liquidjax.store.runs import RunFolder


def report_html(folder: RunFolder, summary: Summary, command: str, sensitivity: Json | None) -> str:
    """`command` reproduces the run."""
    from liquidjax.report import search_charts  # Matplotlib is slow to import.

    stored, trials = folder.require_manifest(), folder.read_trials()[: summary["trials"]]
    by_loss = stored["config"]["search"]["objective"] == "loss"
    objective = "validation loss" if by_loss else "minus the validation Sharpe ratio"
    return template("report.html").render(
        _headline(summary) | holdout_parts(folder, summary, stored),
        **search_page.parts(summary, trials, objective),
        importance=summary["importance"] and results.importance(summary),
        sensitivity=sensitivity
        and _sensitivity(sensitivity, search_charts.importance(sensitivity)),
        data=results.bars(stored["data"]),
        command=command,
    )


def holdout_parts(folder: RunFolder, summary: Summary, stored: Manifest) -> Json:
    """What the page shows of `holdout.csv` and `baselines.csv`."""
    from liquidjax.report import charts, risk_charts

    table = folder.read_table(folder.holdout)
    if summary["baselines"]:
        keys = list(table.filter(["time", "symbol"]))
        table = table.join(folder.read_table(folder.baselines).drop(columns=keys))
    if summary["target"]["kind"] == "return":
        table = instruments.portfolio(table)
    drawn = risk_charts.quantiles if summary["target"]["kind"] == "quantiles" else charts.holdout
    return {
        "coverage": results.coverage(summary["holdout"], summary["baselines"]),
        "instruments": instruments.tables(summary),
        "instrument_charts": charts.by_instrument(summary),
        "name": stored["data"]["symbol"] or folder.path.absolute().name,
        "stored": stored,
        "span": [time.isoformat().replace("+00:00", "Z") for time in table["time"].iloc[[0, -1]]],
        "holdout_charts": drawn(summary, upgrade.profits(table, summary)),
        "profits": [charts.profit(*each) for each in attribution.profits(summary, table)],
    }


def summary_html(summary: Summary) -> str:
    """The closing table, for a notebook."""
    coverage = results.coverage(summary["holdout"], summary["baselines"])
    return template("summary.html").render(_headline(summary), coverage=coverage)


def _headline(summary: Summary) -> Json:
    parts = ("notes", "comparison", "title", "winner", "checks", "merit")
    return {"summary": summary} | {name: getattr(results, name)(summary) for name in parts}


def _sensitivity(result: Json, chart: object) -> Json:
    return {
        "chart": chart,
        "table": diagnostics.sensitivity(result),
        "advice": diagnostics.recommendations(result["dimensions"]),
        "note": diagnostics.sensitivity_note(result),
    }
