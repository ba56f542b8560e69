"""The files of one run.

`trials.jsonl` is the only record of progress, and it is replaced whole, once a generation. The best
trial's model is saved before the line that names it, and `summary.json` is written last of all. So
whenever a run dies, its folder describes some complete generation.
"""

import contextlib
import importlib.metadata
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

import liquidjax
from liquidjax.errors import RunError
from liquidjax.storage import checkpoint
from liquidjax.storage.atomic import SCRATCH_SUFFIX, explaining_failure, write_atomically

FORMAT = 1
_LOCK = ".lock"
_LIBRARIES = ("jax", "jaxlib", "optax", "orbax-checkpoint", "numpy", "databento-dbn")

Record = dict[str, Any]


def check_format(path: Path, found: Any, newest: int) -> None:
    if not isinstance(found, int):
        raise RunError(f"{path} was not written by liquidjax: it has no format version.")
    if found > newest:
        raise RunError(
            f"{path} has format {found}, and this liquidjax reads up to {newest}. Upgrade it."
        )


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model"

    def read_config(self) -> Record | None:
        """What `write_config` wrote, or None where a run may start."""
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.path} is a file, not a run folder.")
        records = self._read("config.json")
        if records:
            check_format(self.path / "config.json", records[0].get("format"), FORMAT)
            return records[0]
        names = [entry.name for entry in self.path.glob("*")]
        if any(name != _LOCK and not name.endswith(SCRATCH_SUFFIX) for name in names):
            raise RunError(f"{self.path} holds other files and no run. Choose an empty folder.")
        return None

    def require_config(self) -> Record:
        if not (self.path / "config.json").is_file() or (record := self.read_config()) is None:
            raise RunError(f"{self.path} is not a run folder: it has no config.json.")
        return record

    def write_config(self, record: Record) -> None:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        header = {"format": FORMAT, "versions": {"liquidjax": liquidjax.__version__, **versions}}
        self._write("config.json", [header | record | header], indent=2)

    def read_trials(self) -> list[Record]:
        return self._read("trials.jsonl")

    def write_trials(self, trials: Sequence[Record]) -> None:
        self._write("trials.jsonl", trials)

    def read_summary(self) -> Record | None:
        return next(iter(self._read("summary.json")), None)

    def write_summary(self, summary: Record) -> None:
        self._write("summary.json", [summary], indent=2)

    def leader(self, trial: int) -> Path:
        """Where the best model so far waits for the search to end."""
        return self.path / f"leader-{trial}"

    def drop_leaders(self, keep: int | None) -> None:
        for path in [*self.path.glob("leader-*"), *self.path.glob(f".leader-*{SCRATCH_SUFFIX}")]:
            if keep is None or path != self.leader(keep):
                shutil.rmtree(path, ignore_errors=True)

    def crown(self, trial: int) -> None:
        """Makes this trial's model the run's, unless it already is."""
        if self.leader(trial).exists():
            checkpoint.move(self.leader(trial), self.model)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out. The system frees the lock when its holder dies."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        with explaining_failure(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise RunError(
                    f"Another process is using {self.path}. Wait for it, or choose another folder."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def _read(self, name: str) -> list[Record]:
        path = self.path / name
        try:
            text = path.read_text("utf-8")
            records = list(
                map(json.loads, text.splitlines() if path.suffix == ".jsonl" else [text])
            )
            if not all(isinstance(record, dict) for record in records):
                raise ValueError("it should hold JSON objects")
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            raise RunError(f"Cannot read {path}: {error}.") from error
        return records

    def _write(self, name: str, records: Sequence[Record], indent: int | None = None) -> None:
        lines = (json.dumps(record, allow_nan=False, indent=indent) + "\n" for record in records)
        write_atomically(self.path / name, (line.encode() for line in lines))
