"""A finished run, as its folder has it."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
from ml_collections import ConfigDict

from liquidjax import config
from liquidjax.errors import RunError
from liquidjax.report.tables import summary_text
from liquidjax.runs.folder import RunFolder


class Run:
    """The results in a run folder. Printing one shows the closing table.

    It is path-like, so `liquidjax.load(run)` gives its forecaster.

    Attributes:
        path: The folder.
        summary: The content of `summary.json`.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self._folder = RunFolder(path)
        command = self._folder.require_config().get("command")
        summary = self._folder.read_summary()
        if summary is None:
            why = "a refit has none" if command == "refit" else "run its command again to finish it"
            raise RunError(f"{self._folder.path} has no results: {why}.")
        self.path: Path = self._folder.path
        self.summary: dict[str, Any] = summary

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
        if not (path := self.path / "holdout.csv").exists():
            raise RunError(f"{path} is missing. Run the same command again to write it.")
        text = pd.read_csv(path, dtype=str)  # So that no digit is lost.
        numbers = text.drop(columns="time").astype(float)
        return pd.concat([pd.to_datetime(text["time"], format="ISO8601"), numbers], axis=1)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return summary_text(self.summary)
