"""`report.html`: one page, with nothing to fetch and no script."""

import collections
import functools
from collections.abc import Mapping, Sequence

import jinja2

from liquidjax.report import results
from liquidjax.report.results import Row, Summary
from liquidjax.runs.folder import Record, RunFolder


def report_html(
    folder: RunFolder, summary: Summary, scales: Mapping[str, str], command: str
) -> str:
    """`scales` has each hyperparameter's scale, and `command` reproduces the run."""
    from liquidjax.report import holdout_charts, search_charts  # Matplotlib is slow to import.

    summary, stored = results.complete(summary), folder.require_config()
    trials, best = folder.read_trials()[: summary["trials"]], summary["best"]
    table = folder.read_table(folder.holdout)
    if summary["baselines"]:
        table = table.join(folder.read_table(folder.baselines).drop(columns="time"))
    by_loss = stored["config"]["search"]["objective"] == "loss"
    objective = "validation loss" if by_loss else "minus the validation Sharpe ratio"
    return _template("report.html").render(
        **_headline(summary),
        name=stored["data"]["symbol"] or folder.path.absolute().name,
        stored=stored,
        span=[time.isoformat().replace("+00:00", "Z") for time in table["time"].iloc[[0, -1]]],
        objective=objective,
        holdout_charts=holdout_charts.charts(summary, table),
        progress=search_charts.progress(trials, best, objective) if len(trials) > 1 else None,
        by_hyperparameter=search_charts.by_hyperparameter(trials, best, scales),
        learning_curves=search_charts.learning_curves(best),
        health=_health(trials, best),
        data=results.bars(stored["data"]),
        command=command,
    )


def summary_html(summary: Summary) -> str:
    """The closing table, for a notebook."""
    return _template("summary.html").render(_headline(results.complete(summary)))


def _headline(summary: Summary) -> Record:
    parts = ("notes", "comparison", "title", "winner", "checks")
    return {"summary": summary} | {name: getattr(results, name)(summary) for name in parts}


def _health(trials: Sequence[Record], best: Record) -> list[Row]:
    statuses = collections.Counter(trial["status"] for trial in trials)
    flags = collections.Counter(flag for trial in trials for flag in trial["health"])
    return [
        *((f"trials with status {status}", str(count)) for status, count in statuses.most_common()),
        *((f"trials flagged {flag}", str(count)) for flag, count in flags.most_common()),
        ("the winner's flags", ", ".join(best["health"]) or "none"),
    ]


@functools.cache
def _template(name: str) -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("liquidjax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template(name)
