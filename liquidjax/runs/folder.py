"""The files of one run.

`trials.jsonl` is the only record of progress, and it is replaced whole, once a generation. The best
trials' models are saved before the lines that name them, and `summary.json` after all that it sums
up. So whenever a run dies, its folder describes some complete generation.
"""

import contextlib
import importlib.metadata
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

import liquidjax
from liquidjax.errors import RunError
from liquidjax.storage.atomic import SCRATCH_SUFFIX, explaining_failure, write_atomically

FORMAT = 2
SENSITIVITY_FORMAT = 1
_SENSITIVITY_KEYS = {
    "trial",
    "dimensions",
    "figure",
    "loss",
    "noise_floor",
    "seed_noise",
    "seeds",
    "trials",
}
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
    manifest, format = "config.json", FORMAT

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model"
        self.holdout = self.path / "holdout.csv"
        self.baselines = self.path / "baselines.csv"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"

    def read_config(self) -> Record | None:
        """What `write_config` wrote, or None where a run may start."""
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.path} is a file, not a run folder.")
        records = self._read(self.manifest)
        if records:
            check_format(self.path / self.manifest, records[0].get("format"), self.format)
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
        header = {
            "format": self.format,
            "versions": {"liquidjax": liquidjax.__version__, **versions},
        }
        self._write(self.manifest, [header | record | header], indent=2)

    def read_trials(self) -> list[Record]:
        return self._read("trials.jsonl")

    def read_generations(self, particles: int) -> list[Record]:
        if len(trials := self.read_trials()) % particles:
            raise RunError(f"{self.path}/trials.jsonl was edited: it ends inside a generation.")
        return trials

    def commit(
        self, trials: Sequence[Record], new: int, leaders: list[int], save: Callable[[int], None]
    ) -> None:
        """Records a generation, the last `new` of `trials`. `save` writes a new leader's model."""
        for leader in leaders:
            if leader >= len(trials) - new:
                save(leader)
        self._write("trials.jsonl", trials)
        self.drop_leaders(keep=leaders)

    def read_summary(self) -> Record | None:
        return next(iter(self._read("summary.json")), None)

    def require_summary(self) -> Record:
        command = self.require_config().get("command")
        if (summary := self.read_summary()) is None:
            why = "run its command again to finish it"
            if {trial.get("status") for trial in self.read_trials()} == {"diverged"}:
                why = "every trial diverged. Lower learning_rate, and start again in another folder"
            why = f"a {command} has none" if command in ("refit", "merge") else why
            raise RunError(f"{self.path} has no results: {why}.")
        return summary

    def write_summary(self, summary: Record) -> None:
        self._write("summary.json", [summary], indent=2)

    def read_sensitivity(self) -> Record | None:
        path = self.path / "sensitivity.json"
        for record in self._read(path.name):
            check_format(path, record.get("format"), SENSITIVITY_FORMAT)
            if missing := _SENSITIVITY_KEYS - record.keys():
                raise RunError(f"{path} is damaged: it has no {min(missing)!r}.")
            return record
        return None

    def write_sensitivity(self, record: Record) -> None:
        self._write("sensitivity.json", [{"format": SENSITIVITY_FORMAT} | record], indent=2)

    def read_table(self, path: Path) -> pd.DataFrame:
        """`holdout` or `baselines`."""
        try:
            text = pd.read_csv(path, dtype=str)  # So that no digit is lost.
            numbers = text.drop(columns="time").astype(float)
            return pd.concat([pd.to_datetime(text["time"], format="ISO8601"), numbers], axis=1)
        except (OSError, ValueError, KeyError) as error:
            fault = "is damaged. Remove it, and run" if path.exists() else "is missing. Run"
            raise RunError(f"{path} {fault} the same command again to write it.") from error

    def leader(self, trial: int) -> Path:
        """Where one of the best models so far waits for the search to end."""
        return self.path / f"leader-{trial}"

    def drop_leaders(self, keep: Collection[int]) -> None:
        for path in [*self.path.glob("leader-*"), *self.path.glob(f".leader-*{SCRATCH_SUFFIX}")]:
            if path not in map(self.leader, keep):
                shutil.rmtree(path, ignore_errors=True)

    def drop_report(self) -> None:
        """Before new results are written, so that no crash leaves the old report beside them."""
        with explaining_failure(self.report):
            self.report.unlink(missing_ok=True)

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
