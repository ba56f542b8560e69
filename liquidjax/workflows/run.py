"""A finished run, as its folder has it."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
from ml_collections import ConfigDict

from liquidjax import config
from liquidjax.report.page import summary_html
from liquidjax.report.tables import summary_text
from liquidjax.runs.folder import RunFolder
from liquidjax.workflows.reporting import write_report


class Run:
    """The results in a run folder. Printed, or in a notebook, it shows the closing table.

    It is path-like, so `liquidjax.load(run)` gives its forecaster.

    Attributes:
        path: The folder.
        summary: The content of `summary.json`.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self._folder = RunFolder(path)
        self.path: Path = self._folder.path
        self.summary: dict[str, Any] = self._folder.require_summary()

    @classmethod
    def _with_summary(cls, path: Path, summary: dict[str, Any]) -> "Run":
        """For a host that may not see the folder."""
        run = cls.__new__(cls)
        run._folder, run.path, run.summary = RunFolder(path), path, summary
        return run

    @property
    def config(self) -> ConfigDict:
        """The run's config. Raise its generations and pass it to `tune` to extend the run."""
        return ConfigDict(
            config.nest(config.flatten(self._folder.require_config()["config"]))
        ).lock()

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial, with a column for each hyperparameter."""
        rows = [trial | trial["hyperparameters"] for trial in self._folder.read_trials()]
        return pd.DataFrame(rows).drop(columns=["hyperparameters", "blocks"]).set_index("trial")

    @property
    def holdout(self) -> pd.DataFrame:
        """The content of `holdout.csv`."""
        return self._folder.read_table(self._folder.holdout)

    def write_report(self) -> Path:
        """Writes `report.html` again, and returns its path."""
        return write_report(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return summary_text(self.summary)

    def _repr_html_(self) -> str:
        return summary_html(self.summary)
