"""Writes a finished run's report."""

import os
import shlex
from pathlib import Path

from liquidjax import config
from liquidjax.errors import RunError, warn
from liquidjax.report.page import report_html
from liquidjax.runs.folder import Record, RunFolder
from liquidjax.storage.atomic import write_atomically
from liquidjax.workflows.settings import SCALES
from liquidjax.workflows.tuning import manifest


def write_report(run: str | os.PathLike) -> Path:
    folder = RunFolder(run)
    summary, stored = folder.require_summary(), folder.require_config()
    command = _command(stored, summary)
    page = report_html(folder, summary, SCALES, command, _sensitivity(folder, summary))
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


def _command(stored: Record, summary: Record) -> str:
    """The shell command that gives these results. It needs no config file."""
    values, defaults = config.flatten(stored["config"]), config.flatten(None)
    if stored["command"] == "tune":  # An extension may be under way.
        values["search.generations"] = summary["trials"] // values["search.particles"]
    data = stored["data"]
    flags = {"data": data["path"] or "BARS", **manifest.reading_options(data)}
    words = [f"--{name.replace('_', '-')}={shlex.quote(str(flags[name]))}" for name in flags]
    words += [
        f"--config.{key}={shlex.quote(str(value))}"
        for key, value in values.items()
        if value != defaults[key]
    ]
    command = " \\\n  ".join([f"liquidjax {stored['command']}", *words])
    if data["path"]:
        return command
    return (
        "# These bars came from no file. Write them with market.write_dbn(bars, BARS) or, for the\n"
        f"# default simulated market, with `liquidjax simulate --out BARS`.\n{command}"
    )
