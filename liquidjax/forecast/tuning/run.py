"""A finished run, as its folder has it."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from ml_collections import ConfigDict

from liquidjax import config
from liquidjax.forecast.tuning import diagnostics
from liquidjax.forecast.tuning.conclusion import write_report
from liquidjax.forecast.tuning.manifest import Data
from liquidjax.report.diagnostics import training_text
from liquidjax.report.page import summary_html
from liquidjax.report.tables import summary_text
from liquidjax.store.runs import RunFolder
from liquidjax.swarm import Race, Sensitivity


class Run:
    """The results in a run folder. Printed, or in a notebook, it shows the closing table.

    It is path-like, so `liquidjax.load(run)` gives its forecaster.

    Attributes:
        path: The folder of a finished run.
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
        values = config.flatten(self._folder.require_manifest()["config"])
        return ConfigDict(config.nest(values)).lock()

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial, with a column for each hyperparameter."""
        rows = [{**trial, **trial["hyperparameters"]} for trial in self._folder.read_trials()]
        return pd.DataFrame(rows).drop(columns=["hyperparameters", "blocks"]).set_index("trial")

    @property
    def holdout(self) -> pd.DataFrame:
        """The content of `holdout.csv`."""
        return self._folder.read_table(self._folder.holdout)

    def write_report(self) -> Path:
        """Writes `report.html` again, and returns its path."""
        return write_report(self.path)

    def sensitivity(
        self,
        data: Data = None,
        *,
        leave_out: Collection[str] = (),
        seeds: int = 3,
        points: int = 3,
        change: float = 0.01,
        epochs: int | None = None,
        progress: bool = True,
    ) -> Sensitivity:
        """Measures which hyperparameters matter around the winner, without the holdout.

        The result is saved in `sensitivity.json`, and the report is written again.

        Args:
            data: The run's bars, or their path. Default: where the run read them.
            leave_out, seeds, points, change: As for `swarm.sensitivity`.
            epochs: The most for each network. Default: the run's.
            progress: Whether to show progress on standard error.

        Returns:
            Each hyperparameter's influence, most important first.
        """
        design = {"leave_out": leave_out, "seeds": seeds, "points": points, "change": change}
        return diagnostics.analyse(self._folder, data, epochs, progress, **design)

    def rank_optimizers(
        self,
        data: Data = None,
        *,
        needs: Mapping[str, float] | None = None,
        steps: int = 300,
        progress: bool = True,
    ) -> Race:
        """Races the five optimizers on the winner's network.

        Args:
            data, progress: As for `sensitivity`.
            needs, steps: As for `swarm.rank_optimizers`.

        Returns:
            The race, whose `.ranking` has the best optimizer first.
        """
        return diagnostics.race_winner(self._folder, data, {}, needs, steps, progress)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        training = training_text(self.summary["best"]) if self.summary["trials"] == 1 else ""
        return "\n\n".join(filter(None, [training, summary_text(self.summary)]))

    def _repr_html_(self) -> str:
        return summary_html(self.summary)
