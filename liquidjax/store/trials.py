"""A locked folder of trials, in which a search of any kind is kept.

`trials.jsonl` is the only record of progress. It grows by a generation at a time, and a generation
that was cut short does not count. The leaders' models are saved before the lines that name them.
So whenever a search dies, its folder describes some complete generation.
"""

import contextlib
import importlib.metadata
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import filelock
import numpy as np

import liquidjax
from liquidjax.errors import RunError
from liquidjax.store import models, records, upgrade
from liquidjax.store.arrays import Stored
from liquidjax.store.atomic import SCRATCH_SUFFIX, append, explaining_failure, write_atomically
from liquidjax.store.paths import local_path
from liquidjax.store.records import Json, TrialRecord

_LOCK = ".lock"
_LIBRARIES = ("jax", "jaxlib", "optax", "orbax-checkpoint", "numpy", "databento-dbn")


class TrialFolder:
    """The files of a search. A subclass says what its manifest is."""

    manifest: ClassVar[str]
    format: ClassVar[int]
    manifest_shape: ClassVar[type | Mapping]
    upgrade_manifest: ClassVar[Callable[[Json], Json]]

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = local_path(path)
        self.trials = self.path / "trials.jsonl"

    def read_manifest(self) -> Any:
        """What `write_manifest` wrote, or None where a search may start."""
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.path} is a file, not a run folder.")
        record = self.read(
            self.manifest, self.manifest_shape, type(self).upgrade_manifest, self.format
        )
        names = [] if record else [entry.name for entry in self.path.glob("*")]
        if any(name != _LOCK and not name.endswith(SCRATCH_SUFFIX) for name in names):
            raise RunError(
                f"{self.path} holds other files and no run: it has no {self.manifest}."
                " Choose an empty folder, or put that file back."
            )
        return record

    def write_manifest(self, record: Mapping[str, Any]) -> None:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        header = {
            "format": self.format,
            "versions": {"liquidjax": liquidjax.__version__} | versions,
        }
        self.write(self.manifest, {**header, **record, **header})

    def read_trials(self) -> list[TrialRecord]:
        return [self._upgraded(line, number) for number, line in enumerate(self._read_lines())]

    def read_generations(self, particles: int) -> list[TrialRecord]:
        """The whole generations, to which the file is cut back. It needs the lock."""
        lines = self._read_lines()
        trials = [self._upgraded(line, number) for number, line in enumerate(lines)]
        spare = len(lines) % particles
        if spare and not upgrade.is_numbered(lines[-1]):  # The lost line may be any of them.
            raise RunError(f"{self.trials} was edited: it ends inside a generation.")
        whole = len(lines) - spare
        if spare or (read_bytes(self.trials) or b"\n")[-1:] != b"\n":
            write_atomically(self.trials, map(records.encode, lines[:whole]))
        return trials[:whole]

    def commit(
        self, new: Sequence[TrialRecord], saved: Mapping[int, Stored], leaders: Collection[int]
    ) -> None:
        """Records a generation, with the models of those of its trials that now lead."""
        for trial, stored in saved.items():
            models.write(self.leader(trial), stored)
        lines = list(map(records.encode, new))
        if new[0]["trial"]:
            append(self.trials, b"".join(lines))
        else:
            write_atomically(self.trials, lines)
        self.drop_leaders(keep=leaders)

    def leader(self, trial: int) -> Path:
        """Where one of the best models so far is kept."""
        return self.path / f"leader-{trial}"

    def read_leader(self, trial: int) -> list[np.ndarray]:
        """A leader's weights, as `models.weights_of` gives them. Any that are lost are left out."""
        try:
            return models.weights_of(models.read(self.leader(trial)), 0)
        except RunError:
            return []

    def drop_leaders(self, keep: Collection[int]) -> None:
        for path in self.path.glob("leader-*"):
            if path not in map(self.leader, keep):
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out. The system frees the lock when its holder dies."""
        if self.path.is_dir() and not os.access(self.path, os.W_OK):  # It can only be read.
            yield
            return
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

    def read(
        self,
        name: str,
        shape: type | Mapping,
        upgraded: Callable[[Json], Json] = dict,
        newest: int | None = None,
    ) -> Json | None:
        """A JSON file of the folder in today's format, if it is there."""
        path = self.path / name
        if (text := read_bytes(path)) is None:
            return None
        record = records.parse(path, text)
        if newest is not None:
            records.check_format(path, record.get("format"), newest)
        with contextlib.suppress(KeyError, TypeError, AttributeError):  # The check says what it is.
            record = upgraded(record)
        records.check_shape(path, record, shape)
        return record

    def write(self, name: str, record: Mapping[str, Any]) -> None:
        write_atomically(self.path / name, [records.encode(record, indent=2)])

    def _read_lines(self) -> list[Json]:
        *lines, rest = (read_bytes(self.trials) or b"").split(b"\n")
        found = [records.parse(self.trials, line, i + 1) for i, line in enumerate(lines)]
        with contextlib.suppress(RunError):  # Without its line end, it may be half written.
            found.append(records.parse(self.trials, rest))
        return found

    def _upgraded(self, line: Json, number: int) -> TrialRecord:
        where, trial = f"Line {number + 1} of {self.trials}", upgrade.trial(line, number)
        records.check_shape(where, trial, TrialRecord)
        if trial["trial"] != number:
            raise RunError(
                f"{where} holds trial {trial['trial']}, not {number}. Remove the lines from there"
                " on, and run the same command again."
            )
        return cast(TrialRecord, trial)


class SearchFolder(TrialFolder):
    """The `workdir` of a search on arrays."""

    manifest, format, upgrade_manifest = "search.json", 4, upgrade.array_search
    manifest_shape: ClassVar = {"search": dict, "memory_mb": float | int, "ensemble": int | None}

    def read_settings(self) -> Json:
        """Those under which the stored trials were made, if there are any."""
        first = self.read_manifest()
        return first["search"] if first and read_bytes(self.trials) else {}

    @contextlib.contextmanager
    def opened(self, wanted: Json) -> Iterator[Json]:
        """Starts the `wanted` search, or takes up the same one. Yields its manifest."""
        self.read_manifest()  # A folder of other things is refused before a lock is put in it.
        with self.locked():
            if (first := self.read_manifest()) is None or not self.read_trials():
                self.write_manifest(first := wanted)
            asked = wanted["search"]
            if changed := [key for key in asked if first["search"].get(key) != asked[key]]:
                raise RunError(
                    f"{self.path} holds a search that differs in: {', '.join(changed)}."
                    " Give the same arguments to resume it, or choose another workdir."
                )
            yield first


def read_bytes(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}.") from error
