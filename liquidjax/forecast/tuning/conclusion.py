"""The end of a search: the model meets the holdout, and the report is written."""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from liquidjax import config, swarm
from liquidjax.errors import DivergenceError, RunError, warn
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import as_space
from liquidjax.forecast.tuning import holdout, importance, manifest, overfitting_checks
from liquidjax.forecast.tuning.rivals import Learners
from liquidjax.forecast.tuning.study import Study
from liquidjax.market.io.csv_writer import write_csv
from liquidjax.market.io.options import OF_EVERY_FILE
from liquidjax.market.universe.panel import Panel
from liquidjax.report.diagnostics import training_text
from liquidjax.report.page import report_html
from liquidjax.store import models
from liquidjax.store.atomic import write_atomically
from liquidjax.store.records import Json, Manifest, TrialRecord
from liquidjax.store.runs import RunFolder


def conclude(
    folder: RunFolder,
    study: Study,
    search: swarm.Search,
    panel: Panel,
    warnings: list[str],
    say: Callable[[str], None],
) -> Json:
    """Writes the model, the holdout's results and the report, unless they are there.

    Returns the summary, which keeps the `warnings` about the data.
    """
    trials, leaders, summary = search.records, search.members, folder.read_summary()
    # Trials that were lost and trained again may have come out otherwise.
    is_scored = (
        summary is not None
        and summary["trials"] == len(trials)
        and [summary["best"]["val_loss"]] == [trial["val_loss"] for trial in leaders[:1]]
    )
    is_waiting = any(models.exists(folder.leader(trial["trial"])) for trial in leaders)
    if summary is not None and is_scored and not is_waiting and folder.has_tables():
        say(f"{folder.path} is finished, with {len(trials)} trials.")
        if not folder.report.exists():
            write_report(folder.path)
        return summary

    if not leaders and len(trials) == 1 and (why := training_text(trials[0])):
        say(why)
    _check_winner(leaders, trials)
    if len(trials) > 1 and len(leaders) < (wanted := study.settings.search.ensemble or 0):
        warn(
            f"search.ensemble is {wanted}, but only {len(leaders)} trials finished to be averaged."
        )
    space = as_space((stored := folder.require_manifest())["ranges"])
    if is_waiting:  # Otherwise every member is in the model already, which stays as it is.
        models.write(folder.model, study.model(search, space).stored())
    folder.drop_leaders(keep=())
    model = ForecastModel.load(folder.model)
    findings = holdout.examine(model, Learners(study, space), panel)
    checks = {
        "deflated_sharpe": overfitting_checks.deflated_sharpe(trials, leaders[0]),
        "pbo": overfitting_checks.overfitting_probability(trials),
    }
    summary = findings.summary | {
        **{name: check.value for name, check in checks.items()},
        "holdout_scored": (summary["holdout_scored"] if summary else 0) + (not is_scored),
        "importance": importance.of_inputs(model, study.dataset, study.folds[-1].validation),
        "trials": len(trials),
        "variants": sum(trial["variants"] for trial in trials),
        "ensemble": [trial["trial"] for trial in leaders],
        "best": leaders[0],
        "warnings": warnings,
    }
    if "market_wide" in stored:
        summary["market_wide"] = stored["market_wide"]
    summary["reasons"] |= {name: check.reason for name, check in checks.items() if check.reason}
    folder.drop_report()
    write_csv(findings.rows, folder.holdout)
    write_csv(findings.baselines, folder.baselines)
    folder.write_summary(summary)
    write_report(folder.path)
    return summary


def _check_winner(leaders: Sequence[TrialRecord], trials: Sequence[TrialRecord]) -> None:
    if not leaders:
        raise DivergenceError(
            f"Every trial diverged: none of {len(trials)} had a finite validation loss."
            " Lower learning_rate, and start again in another folder."
        )
    if leaders[0]["train_loss"] is None or leaders[0]["train_loss"] > 10:
        warn(
            "Training failed: even the winner fits far worse than a forecast of zero. The verdict"
            " says nothing of the market. Lower learning_rate."
        )


def write_report(run: str | os.PathLike) -> Path:
    folder = RunFolder(run)
    summary, stored = folder.require_summary(), folder.require_manifest()
    command = command_line(stored, summary)
    page = report_html(folder, summary, command, _sensitivity(folder, summary))
    write_atomically(folder.report, [page.encode(errors="backslashreplace")])
    return folder.report


def _sensitivity(folder: RunFolder, summary: Json) -> Json | None:
    """The saved analysis, unless the search has since been extended to another winner."""
    try:
        saved = folder.read_sensitivity()
    except RunError as error:
        warn(f"{error} The report leaves it out.")
        return None
    return saved if saved and saved["trial"] == summary["best"]["trial"] else None


def command_line(stored: Manifest, summary: Json) -> str:
    """The shell command that gives these results. It needs no config file."""
    values, defaults = config.flatten(stored["config"]), config.flatten(None)
    if stored["command"] == "tune":  # An extension may be under way.
        values["search.generations"] = summary["trials"] // values["search.particles"]
    data = stored["data"]
    flags = {"data": data["path"] or "BARS", **manifest.reading_options(data)}
    words, before = _as_flags(flags), []
    for number, other in enumerate(data.get("also", ()), 1):
        path, options = other["path"], other["options"]
        shared = {name: flags[name] for name in OF_EVERY_FILE if name in flags}
        if path and {name: options[name] for name in options if name != "symbol"} == shared:
            given = ":".join(filter(None, [path, options.get("symbol")]))
        else:  # No flag says how to read another market alone.
            given = f"other-{number}.parquet"
            convert = ["liquidjax convert", shlex.quote(path or ""), *_as_flags(options)]
            before.append(
                " ".join([*convert, f"--out={given}"])
                if path
                else f"# The other market {other['name']!r} came from no file. Save it as {given}."
            )
        words.append(f"--also={shlex.quote(given)}")
    words += [
        f"--config.{key}={shlex.quote(str(value))}"
        for key, value in values.items()
        if value != defaults[key] or ("symbols" in data and key in stored["stated"])
    ]
    command = "\n".join([*before, " \\\n  ".join([f"liquidjax {stored['command']}", *words])])
    if data["path"]:
        return command
    if "extra" in data:  # DBN has no room for them.
        return f"# These bars came from no file. Save their table as BARS, in Parquet.\n{command}"
    return (
        "# These bars came from no file. Write them with market.write_dbn(bars, BARS) or, for the\n"
        f"# default simulated market, with `liquidjax simulate --out BARS`.\n{command}"
    )


def _as_flags(options: Json) -> list[str]:
    return [f"--{name.replace('_', '-')}={shlex.quote(str(options[name]))}" for name in options]
