"""A finished walk-forward, as its folder has it."""

import os
import shlex
from pathlib import Path
from typing import Any

import pandas as pd

from liquidjax.forecast.tuning.conclusion import command_line
from liquidjax.report.walk_forward import walk_html, walk_text
from liquidjax.store.atomic import write_atomically
from liquidjax.store.walks import WalkFolder


class Walk:
    """What `walk_forward` found. Printed, it shows the periods, the scorecard and the verdict.

    Attributes:
        path: The folder.
        summary: The content of `summary.json`.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self._folder = WalkFolder(path)
        self.path: Path = self._folder.path
        self.summary: dict[str, Any] = self._folder.require_summary()

    @property
    def holdout(self) -> pd.DataFrame:
        """The content of `holdout.csv`: every period's rows, joined."""
        return self._folder.read_table(self._folder.holdout)

    @property
    def periods(self) -> pd.DataFrame:
        """A row for each period, with columns such as `seconds`, `model.r2` and `frozen.r2`."""
        table = pd.json_normalize(self.summary["periods"])
        return table.assign(start=pd.to_datetime(table["start"], format="ISO8601"))

    @property
    def latest(self) -> tuple[Path, Path | None]:
        """The run and any adapter now in force: `liquidjax.load(*walk.latest)`."""
        run, adapter = (self.summary["latest"][name] for name in ("run", "adapter"))
        return self.path / run, adapter and self.path / adapter

    def write_report(self) -> Path:
        """Writes `report.html` again, and returns its path."""
        summary = self.summary
        flags = " ".join(f"--{name}={shlex.quote(v)}" for name, v in summary["walk"].items())
        stored = self._folder.require_manifest()
        stored["data"] = summary["data"]
        page = walk_html(self._folder, summary, f"{command_line(stored, summary)} \\\n  {flags}")
        write_atomically(self._folder.report, [page.encode(errors="backslashreplace")])
        return self._folder.report

    def __repr__(self) -> str:
        return walk_text(self.summary)
