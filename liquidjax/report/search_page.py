"""The page of a search, and the templates that every page is made from."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jinja2

from liquidjax.errors import ConfigError
from liquidjax.report import diagnostics, results, search_effects
from liquidjax.report.results import Summary
from liquidjax.store.atomic import explaining_failure, write_atomically
from liquidjax.store.records import Json, TrialRecord

_MARK = b": liquidjax report</title>"


def write(path: Path, trials: Sequence[TrialRecord], ensemble: list[int], objective: str) -> None:
    """The page of a search on arrays, whose model averages the trials `ensemble`."""
    with explaining_failure(path):
        if path.is_file() and path.stat().st_size and _MARK not in path.read_bytes()[: 2**10]:
            raise ConfigError(f"{path} is not a report, and would be lost. Name another.")
    summary = {"trials": len(trials), "best": trials[ensemble[0]], "ensemble": ensemble}
    shown = parts(summary, trials, objective)
    page = template("search.html").render(shown, summary=summary, name=path.stem, checks=[])
    write_atomically(path, [page.encode(errors="backslashreplace")])


def parts(summary: Summary, trials: Sequence[TrialRecord], objective: str) -> Json:
    """What any search's page shows of its trials and their training."""
    from liquidjax.report import search_charts  # Matplotlib is slow to import.

    best, space = summary["best"], search_effects.tried_space(trials)
    effects = search_effects.of(trials, space)
    return {
        "objective": objective,
        "title": results.title(summary),
        "winner": results.winner(summary),
        "progress": search_charts.progress(trials, best, objective) if len(trials) > 1 else None,
        "members": results.members(summary, trials),
        "effects": search_effects.ranking(effects),
        "explained": effects.explained,
        "by_hyperparameter": search_charts.by_hyperparameter(trials, best, space, effects.by_name),
        "learning_curves": search_charts.learning_curves(best),
        "health": diagnostics.health(trials, best),
        "flags": diagnostics.flags(trials),
        "convergence": diagnostics.convergence(best),
        "tracking": diagnostics.tracking(best),
        "tracked_advice": diagnostics.recommendations(diagnostics.tracked(best)),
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
