"""The files of a walk-forward.

A period's record is written once its model is whole, and again once its forecasts are. So whenever
a walk dies, each record describes files that are there, and what has no record is done again.
"""

import hashlib
import io
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from liquidjax.errors import RunError
from liquidjax.store.atomic import write_atomically
from liquidjax.store.records import Json, Manifest
from liquidjax.store.runs import WALK_MANIFEST, RunFolder

_PERIOD: Mapping[str, Any] = {
    **dict.fromkeys(("start", "known", "update"), str),
    "skipped": str | None,
    "seconds": float | int | None,
    "bytes": int,
    "forecasts": dict | None,
}


class WalkFolder(RunFolder):
    """The files of one walk."""

    manifest, format = WALK_MANIFEST, 4
    summary_shape: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(("verdict", "walk", "latest"), dict),
        "holdout": {"bars": int},
        "data": {"fingerprint": str},
        "periods": list,
    }

    def require_manifest(self) -> Manifest:
        if (record := self.read_manifest()) is None:
            raise RunError(f"{self.path} holds no walk-forward: it has no {self.manifest}.")
        return record

    def period(self, number: int) -> Path:
        return self.path / "periods" / f"{number:04}"

    def saved(self, number: int, update: str) -> Path:
        """Where a period's update puts its run, or its adapter."""
        return self.period(number) / ("adapter" if update == "adapt" else "run")

    def discard(self, number: int, update: str) -> None:
        shutil.rmtree(self.saved(number, update), ignore_errors=True)

    def has_begun(self) -> bool:
        """Until the first search has started, there is nothing to lose."""
        return any(self.path.glob("periods/*/*/*"))

    def has_second_period(self) -> bool:
        """Whether it has come as far as a record of one, or files of a search for one."""
        return any(self.period(1).glob("period.json")) or self.saved(1, "tune").exists()

    def read_periods(self) -> list[Json]:
        records: list[Json] = []
        while record := self.read(self._name(len(records)), _PERIOD):
            records.append(record)
        if len(list(self.path.glob("periods/*/period.json"))) > len(records):
            raise RunError(
                f"{self.path / self._name(len(records))} is missing, and later periods rest on it."
                " Put it back, or remove their folders too to have them done again."
            )
        return records

    def write_period(self, number: int, record: Json) -> None:
        self.write(self._name(number), record)

    def write_forecasts(self, number: int, table: pd.DataFrame) -> str:
        """Returns the file's checksum."""
        content = table.to_parquet(index=False)
        write_atomically(self._forecasts(number), [content])
        return hashlib.sha256(content).hexdigest()

    def has_forecasts(self, number: int, checksum: str | None) -> bool:
        path = self._forecasts(number)
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == checksum

    def read_forecasts(self, number: int) -> pd.DataFrame:
        return pd.read_parquet(io.BytesIO(self._forecasts(number).read_bytes()))

    def _forecasts(self, number: int) -> Path:
        return self.period(number) / "forecasts.parquet"

    def _name(self, number: int) -> str:
        return str((self.period(number) / "period.json").relative_to(self.path))
