"""A market's run folder: its trials, and the model and results that they lead to.

`summary.json` is written after all that it sums up.
"""

import contextlib
import hashlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from pyarrow import csv

from liquidjax.errors import RunError
from liquidjax.store import models, records, upgrade
from liquidjax.store.atomic import explaining_failure
from liquidjax.store.records import Json, Manifest, TrialRecord, Verdict
from liquidjax.store.trials import TrialFolder, read_bytes

SENSITIVITY_FORMAT = 1
WALK_MANIFEST = "walk.json"
_SENSITIVITY = dict.fromkeys(
    ("dimensions", "figure", "loss", "noise_floor", "seed_noise", "seeds", "trial", "trials"),
    object,
)


class RunFolder(TrialFolder):
    """The files of one run."""

    manifest, format, upgrade_manifest = "config.json", 5, upgrade.manifest
    manifest_shape = Manifest
    summary_shape: ClassVar[Mapping[str, Any]] = {
        "verdict": Verdict,
        "holdout": {"bars": int},
        "holdout_scored": int,
        "trials": int,
        "best": TrialRecord,
    }

    def __init__(self, path: str | os.PathLike) -> None:
        super().__init__(path)
        self.model = self.path / "model"
        self.holdout = self.path / "holdout.csv"
        self.baselines = self.path / "baselines.csv"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"

    def read_manifest(self) -> Manifest | None:
        record = super().read_manifest()
        if record and record["command"] in ("tune", "train"):
            searched = {"ranges": dict, "memory_mb": float | int}
            records.check_shape(self.path / self.manifest, record, searched)
        return record

    def require_manifest(self) -> Manifest:
        if (self.path / WALK_MANIFEST).is_file():
            raise RunError(
                f"{self.path} holds a walk-forward, which has many models. Give one of the runs in"
                " its periods/. `latest`, in its summary.json, names the newest."
            )
        if not (self.path / self.manifest).is_file() or (record := self.read_manifest()) is None:
            raise RunError(f"{self.path} is not a run folder: it has no {self.manifest}.")
        return record

    def read_trials(self) -> list[TrialRecord]:
        """The trials so far, which include all that the summary counts."""
        trials, counted = super().read_trials(), self.count_concluded()
        if len(trials) < counted:
            raise RunError(
                f"{self.trials} was cut: it has {len(trials)} of the run's {counted} trials."
                " Run the same command again to train the rest."
            )
        return trials

    def read_leader(self, trial: int) -> list[np.ndarray]:
        """One that led when the run last finished has moved into its model."""
        if weights := super().read_leader(trial):
            return weights
        with contextlib.suppress(RunError):
            stored = models.read(self.model)
            numbers = [network["trial"] for network in stored.description["networks"]]
            return models.weights_of(stored, numbers.index(trial)) if trial in numbers else []
        return []

    def count_concluded(self) -> int:
        """How many trials the run had when it last finished."""
        return summary["trials"] if (summary := self.read_summary()) else 0

    def read_summary(self) -> Json | None:
        try:
            return self.read("summary.json", self.summary_shape, upgrade.summary)
        except RunError as error:
            if isinstance(error.__cause__, OSError):
                raise
            raise RunError(f"{error} Remove it, and run the same command again.") from error

    def require_summary(self) -> Json:
        command = self.require_manifest()["command"]
        if (summary := self.read_summary()) is None:
            why = "run its command again to finish it"
            if {trial["status"] for trial in self.read_trials()} == {"diverged"}:
                why = "every trial diverged. Lower learning_rate, and start again in another folder"
            why = f"a {command} has none" if command in ("refit", "merge") else why
            raise RunError(f"{self.path} has no results: {why}.")
        return summary

    def write_summary(self, summary: Json) -> None:
        """Adds to `summary` the checksums of the tables, which are written first, and saves it."""
        tables = {path.name: read_bytes(path) for path in (self.holdout, self.baselines)}
        summary["sha256"] = {name: _sha256(text) for name, text in tables.items() if text}
        self.write("summary.json", summary)

    def read_sensitivity(self) -> Json | None:
        return self.read("sensitivity.json", _SENSITIVITY, newest=SENSITIVITY_FORMAT)

    def write_sensitivity(self, record: Json) -> None:
        self.write("sensitivity.json", {"format": SENSITIVITY_FORMAT} | record)

    def read_table(self, path: Path) -> pd.DataFrame:
        """`holdout` or `baselines`, if it is the one that the summary describes."""
        remedy = "Run the same command again to write it."
        summary = self.require_summary()
        rows, checksum = summary["holdout"]["bars"], summary["sha256"].get(path.name)
        if (content := read_bytes(path)) is None:
            raise RunError(f"{path} is missing. {remedy}")
        if (found := max(0, content.count(b"\n") - 1)) != rows:
            raise RunError(f"{path} is damaged: it has {found} whole rows of {rows}. {remedy}")
        if checksum not in (None, _sha256(content)):
            raise RunError(f"{path} is damaged: it does not match its checksum. {remedy}")
        try:
            # Arrow loses no digit of a number, and the symbol NA stays one.
            texts = csv.ConvertOptions(column_types={"time": "string", "symbol": "string"})
            text = csv.read_csv(io.BytesIO(content), convert_options=texts).to_pandas()
            symbols = [text.pop("symbol").str.removeprefix("'")] if "symbol" in text else []
            time = pd.to_datetime(text.pop("time"), format="ISO8601")
            return pd.concat([time, *symbols, text.astype(float)], axis=1)
        except (ValueError, KeyError) as error:
            raise RunError(f"{path} is damaged. {remedy}") from error

    def has_tables(self) -> bool:
        """Whether `holdout` and `baselines` are both whole."""
        try:
            self.read_table(self.holdout)
            self.read_table(self.baselines)
        except RunError:
            return False
        return True

    def drop_report(self) -> None:
        """Before new results are written, so that no crash leaves the old report beside them."""
        with explaining_failure(self.report):
            self.report.unlink(missing_ok=True)


def _sha256(table: bytes) -> str:
    """Git may change a table's line ends, which changes no number."""
    return hashlib.sha256(table.replace(b"\r\n", b"\n")).hexdigest()
