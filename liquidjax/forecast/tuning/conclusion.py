"""The end of a search: the model meets the holdout, and the report is written."""

import dataclasses
import os
import shlex
from pathlib import Path

from liquidjax import config
from liquidjax.errors import DivergenceError, RunError, warn
from liquidjax.market import Bars
from liquidjax.market.io.csv_writer import write_csv
from liquidjax.market.io.options import OF_EVERY_FILE
from liquidjax.report.diagnostics import training_text
from liquidjax.report.page import report_html
from liquidjax.report.progress import Display
from liquidjax.store.folder import Record, RunFolder
from liquidjax.search.space import Space
from liquidjax.store import checkpoint
from liquidjax.store.atomic import write_atomically
from liquidjax.forecast.forecasting.model import ForecastModel, Network
from liquidjax.forecast.settings import as_space
from liquidjax.forecast.tuning import (
    averaging,
    holdout,
    importance,
    manifest,
    monitoring,
    overfitting_checks,
)
from liquidjax.forecast.tuning.study import Study, score


def conclude(
    folder: RunFolder, study: Study, bars: Bars, rows: slice, warnings: list[str], display: Display
) -> Record:
    """Writes the model, the holdout's results and the report, unless they are there.

    No leader may be lost. Returns the summary, which keeps the `warnings` about the data.
    """
    trials, summary = folder.read_trials(), folder.read_summary()
    if study.settings.monitor.tensorboard:
        monitoring.write_epoch_curves(folder, trials)
    leaders = averaging.members(trials, study)
    # Trials that were lost and trained again may have come out otherwise.
    is_scored = (
        summary is not None
        and summary["trials"] == len(trials)
        and [score(summary["best"])] == list(map(score, leaders[:1]))
    )
    is_waiting = any(checkpoint.exists(folder.leader(t["trial"])) for t in leaders)
    if summary is not None and is_scored and not is_waiting and folder.has_tables():
        display.say(f"{folder.path} is finished, with {len(trials)} trials.")
        if not folder.report.exists():
            write_report(folder.path)
        return summary

    if not leaders and len(trials) == 1 and (why := training_text(trials[0])):
        display.say(why)
    _check_winner(leaders, trials)
    wanted = 0 if study.settings.search.drop_trailing else study.settings.search.ensemble
    if len(trials) > 1 and len(leaders) < wanted:
        warn(
            f"search.ensemble is {wanted}, but only {len(leaders)} trials finished to be averaged."
        )
    space = as_space(folder.require_config()["ranges"])
    model = _save_model(folder, leaders, study, space)
    findings = holdout.examine(model, study, space, bars, rows)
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
    summary["reasons"] |= {name: check.reason for name, check in checks.items() if check.reason}
    folder.drop_report()
    write_csv(findings.rows, folder.holdout)
    write_csv(findings.baselines, folder.baselines)
    folder.write_summary(summary)
    write_report(folder.path)
    return summary


def lost_leaders(folder: RunFolder, trials: list[Record], study: Study) -> list[int]:
    """The best trials whose networks are neither in a folder of their own nor in the model."""
    leaders = averaging.members(trials, study)
    absent = [t for t in leaders if not checkpoint.is_whole(folder.leader(t["trial"]))]
    has_model = absent and checkpoint.is_whole(folder.model)
    model = ForecastModel.load(folder.model) if has_model else None
    return [t["trial"] for t in absent if model is None or _network_of(t, model) is None]


def _network_of(trial: Record, model: ForecastModel) -> Network | None:
    for network in model.networks:
        # A model of format 1 does not have its trial's number.
        is_alike = network.trial is None and network.hyperparameters == trial["hyperparameters"]
        if is_alike or network.trial == trial["trial"]:
            return network
    return None


def _check_winner(leaders: list[Record], trials: list[Record]) -> None:
    if not leaders:
        again = "and start again in another folder."
        if all(trial["status"] == "too_large" for trial in trials):
            raise RunError(
                f"No trial fitted in memory. Lower hidden_size or raise swarm.memory_mb, {again}"
            )
        raise DivergenceError(
            f"Every trial diverged: none of {len(trials)} had a finite validation loss."
            f" Lower learning_rate, {again}"
        )
    if leaders[0]["train_loss"] is None or leaders[0]["train_loss"] > 10:
        warn(
            "Training failed: even the winner fits far worse than a forecast of zero. The verdict"
            " says nothing of the market. Lower learning_rate."
        )


def _save_model(
    folder: RunFolder, leaders: list[Record], study: Study, space: Space
) -> ForecastModel:
    """Makes these trials' networks the run's model.

    Each waits in a folder of its own or, if it led before the run was extended, is in the model.
    """
    own = [folder.leader(trial["trial"]) for trial in leaders]
    paths = [path if checkpoint.is_whole(path) else folder.model for path in own]
    models = {path: ForecastModel.load(path) for path in set(paths)}
    model = models[paths[0]]
    if set(paths) == {folder.model}:
        folder.drop_leaders(keep=())
        return model
    networks = []
    for trial, path in zip(leaders, paths, strict=True):
        network = _network_of(trial, models[path])
        if network is None:
            raise RunError(f"{path} does not hold trial {trial['trial']}. Remove it.")
        networks.append(network._replace(trial=trial["trial"]))
    model = dataclasses.replace(model, networks=tuple(networks))
    if len(leaders) > 1 and model.target.is_traded:
        model = study.with_own_thresholds(model, space)
    model.save(folder.model)
    folder.drop_leaders(keep=())
    return model


def write_report(run: str | os.PathLike) -> Path:
    folder = RunFolder(run)
    summary, stored = folder.require_summary(), folder.require_config()
    command = command_line(stored, summary)
    page = report_html(folder, summary, command, _sensitivity(folder, summary))
    write_atomically(folder.report, [page.encode(errors="backslashreplace")])
    return folder.report


def _sensitivity(folder: RunFolder, summary: Record) -> Record | None:
    """The saved analysis, unless the search has since been extended to another winner."""
    try:
        saved = folder.read_sensitivity()
    except RunError as error:
        warn(f"{error} The report leaves it out.")
        return None
    return saved if saved and saved["trial"] == summary["best"]["trial"] else None


def command_line(stored: Record, summary: Record) -> str:
    """The shell command that gives these results. It needs no config file."""
    values, defaults = config.flatten_stored(stored["config"]), config.flatten(None)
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
        if value != defaults[key]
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


def _as_flags(options: Record) -> list[str]:
    return [f"--{name.replace('_', '-')}={shlex.quote(str(options[name]))}" for name in options]
