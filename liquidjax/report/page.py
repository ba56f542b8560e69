"""`report.html`: one page, with nothing to fetch and no script."""

import functools

import jinja2

from liquidjax.report import attribution, diagnostics, results
from liquidjax.report.results import Summary
from liquidjax.store.folder import Record, RunFolder


def report_html(
    folder: RunFolder, summary: Summary, command: str, sensitivity: Record | None
) -> str:
    """`command` reproduces the run."""
    from liquidjax.report import charts  # Matplotlib is slow to import.

    summary, stored = results.complete(summary), folder.require_config()
    trials, best = folder.read_trials()[: summary["trials"]], summary["best"]
    by_loss = stored["config"]["search"]["objective"] == "loss"
    objective = "validation loss" if by_loss else "minus the validation Sharpe ratio"
    return template("report.html").render(
        **_headline(summary),
        **holdout_parts(folder, summary, stored),
        objective=objective,
        importance=summary["importance"] and results.importance(summary),
        progress=charts.progress(trials, best, objective) if len(trials) > 1 else None,
        members=results.members(summary, trials),
        by_hyperparameter=charts.by_hyperparameter(trials, best),
        learning_curves=charts.learning_curves(best),
        health=diagnostics.health(trials, best),
        flags=diagnostics.flags(trials),
        convergence=diagnostics.convergence(best),
        tracking=diagnostics.tracking(best),
        tracked_advice=diagnostics.recommendations(diagnostics.tracked(best)),
        sensitivity=sensitivity and _sensitivity(sensitivity, charts.importance(sensitivity)),
        data=results.bars(stored["data"]),
        command=command,
    )


def holdout_parts(folder: RunFolder, summary: Summary, stored: Record) -> Record:
    """What the page shows of `holdout.csv` and `baselines.csv`."""
    from liquidjax.report import charts

    table = folder.read_table(folder.holdout)
    if summary["baselines"]:
        table = table.join(folder.read_table(folder.baselines).drop(columns="time"))
    return {
        "name": stored["data"]["symbol"] or folder.path.absolute().name,
        "stored": stored,
        "span": [time.isoformat().replace("+00:00", "Z") for time in table["time"].iloc[[0, -1]]],
        "holdout_charts": charts.holdout(summary, table),
        "profits": [charts.profit(*each) for each in attribution.profits(summary, table)],
    }


def summary_html(summary: Summary) -> str:
    """The closing table, for a notebook."""
    return template("summary.html").render(_headline(results.complete(summary)))


def _headline(summary: Summary) -> Record:
    parts = ("notes", "comparison", "title", "winner", "checks")
    return {"summary": summary} | {name: getattr(results, name)(summary) for name in parts}


def _sensitivity(result: Record, chart: object) -> Record:
    return {
        "chart": chart,
        "table": diagnostics.sensitivity(result),
        "advice": diagnostics.recommendations(result["dimensions"]),
        "note": diagnostics.sensitivity_note(result),
    }


@functools.cache
def template(name: str) -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("liquidjax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template(name)
