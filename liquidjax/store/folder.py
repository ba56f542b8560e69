"""The files of one run.

`trials.jsonl` is the only record of progress. It grows by a generation at a time, and a generation
that was cut short does not count. The best trials' models are saved before the lines that name
them, and `summary.json` after all that it sums up. So whenever a run dies, its folder describes
some complete generation.
"""

import contextlib
import hashlib
import importlib.metadata
import io
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import filelock
import pandas as pd

import liquidjax
from liquidjax.errors import RunError
from liquidjax.store.atomic import SCRATCH_SUFFIX, append, explaining_failure, write_atomically
from liquidjax.store.paths import local_path

FORMAT = 2
SENSITIVITY_FORMAT = 1
WALK_MANIFEST = "walk.json"
_LOCK = ".lock"
_LIBRARIES = ("jax", "jaxlib", "optax", "orbax-checkpoint", "numpy", "databento-dbn")

Record = dict[str, Any]
# The keys that a record has in every format. Each has a type, or a schema of its own.
Schema = dict[str, Any]

_FIGURE = float | int | None
_TRIAL: Schema = {
    **dict.fromkeys(("trial", "generation", "epochs", "variants"), int),
    **dict.fromkeys(("objective", "val_loss", "train_loss", "best_epoch"), _FIGURE),
    **dict.fromkeys(("sharpe", "trades", "seconds"), _FIGURE),
    "hyperparameters": dict,
    "status": str,
    "health": list,
    "blocks": dict | None,
    "curves": {"train_loss": list, "val_loss": list},
}
_CONFIGS: dict[str, Schema] = {
    "config.json": {
        "command": str,
        "config": dict,
        "data": {
            **dict.fromkeys(("fingerprint", "first_time", "last_time"), str),
            **dict.fromkeys(("path", "symbol"), str | None),
            **dict.fromkeys(("bars", "interval_seconds"), float | int),
        },
        "plan": {"layout": str, "accelerator": bool, "memory_mb": _FIGURE, "precision": str},
    },
    "search.json": {"search": dict, "memory_mb": _FIGURE},
}
_CONFIGS[WALK_MANIFEST] = {
    **{key: _CONFIGS["config.json"][key] for key in ("command", "config", "data")},
    "walk": dict.fromkeys(("first", "every", "update"), str),
}
_SUMMARY: Schema = {
    "verdict": {"skill": bool, "edge": bool, "text": str},
    "holdout": {"bars": int},
    "holdout_scored": int,
    "trials": int,
    "best": _TRIAL,
}
_SENSITIVITY: Schema = dict.fromkeys(
    ("dimensions", "figure", "loss", "noise_floor", "seed_noise", "seeds", "trial", "trials"),
    object,
)


def check_format(path: Path, found: Any, newest: int) -> None:
    if not isinstance(found, int):
        raise RunError(f"{path} was not written by liquidjax: it has no format version.")
    if found > newest:
        raise RunError(
            f"{path} has format {found}, and this liquidjax reads up to {newest}. Upgrade it."
        )


def _check_keys(where: object, record: Any, schema: Schema, prefix: str = "") -> None:
    for key, kind in schema.items():
        name, is_nested = prefix + key, isinstance(kind, dict)
        if key not in record:
            raise RunError(f"{where} is damaged: it has no {name!r}.")
        if not isinstance(record[key], dict if is_nested else kind):
            raise RunError(f"{where} is damaged: its {name!r} is {record[key]!r}.")
        if is_nested:
            _check_keys(where, record[key], kind, f"{name}.")


def _read_bytes(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}.") from error


def _parse(path: Path, text: bytes, line: int = 1) -> Record:
    """The JSON object `text`, which starts on that `line` of its file."""
    try:
        record = json.loads(text.decode())
    except json.JSONDecodeError as error:
        where = f"line {line + error.lineno - 1}, column {error.colno}"
        raise RunError(f"Cannot read {path}: {error.msg} ({where}).") from error
    except UnicodeDecodeError as error:
        line += text.count(b"\n", 0, error.start)
        raise RunError(f"Cannot read {path}: line {line} is not UTF-8.") from error
    if not isinstance(record, dict):
        raise RunError(f"Cannot read {path}: line {line} should hold a JSON object.")
    return record


def _encode(record: Record, indent: int | None = None) -> bytes:
    return (json.dumps(record, allow_nan=False, indent=indent) + "\n").encode()


def _sha256(table: bytes) -> str:
    """Git may change a table's line ends, which changes no number."""
    return hashlib.sha256(table.replace(b"\r\n", b"\n")).hexdigest()


class RunFolder:
    manifest, format = "config.json", FORMAT
    trial_schema: ClassVar[Schema] = _TRIAL
    summary_schema: ClassVar[Schema] = _SUMMARY

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = local_path(path)
        self.model = self.path / "model"
        self.trials = self.path / "trials.jsonl"
        self.holdout = self.path / "holdout.csv"
        self.baselines = self.path / "baselines.csv"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"

    def read_config(self) -> Record | None:
        """What `write_config` wrote, or None where a run may start."""
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.path} is a file, not a run folder.")
        if (record := self._read(self.manifest, _CONFIGS[self.manifest], self.format)) is not None:
            if record.get("command") in ("tune", "train"):
                _check_keys(self.path / self.manifest, record, {"ranges": dict})
            return record
        names = [entry.name for entry in self.path.glob("*")]
        if any(name != _LOCK and not name.endswith(SCRATCH_SUFFIX) for name in names):
            raise RunError(
                f"{self.path} holds other files and no run: it has no {self.manifest}."
                " Choose an empty folder, or put that file back."
            )
        return None

    def require_config(self) -> Record:
        if (self.path / WALK_MANIFEST).is_file():
            raise RunError(
                f"{self.path} holds a walk-forward, which has many models. Give one of the runs in"
                " its periods/. `latest`, in its summary.json, names the newest."
            )
        if not (self.path / "config.json").is_file() or (record := self.read_config()) is None:
            raise RunError(f"{self.path} is not a run folder: it has no config.json.")
        return record

    def write_config(self, record: Record) -> None:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        header = {
            "format": self.format,
            "versions": {"liquidjax": liquidjax.__version__, **versions},
        }
        self._write(self.manifest, header | record | header)

    def read_trials(self) -> list[Record]:
        """The trials so far, which include all that the summary counts."""
        trials, counted = self._read_lines(), self.count_concluded()
        if len(trials) < counted:
            raise RunError(
                f"{self.trials} was cut: it has {len(trials)} of the run's {counted} trials."
                " Run the same command again to train the rest."
            )
        return trials

    def count_concluded(self) -> int:
        """How many trials the run had when it last finished."""
        return summary["trials"] if (summary := self.read_summary()) else 0

    def read_generations(self, particles: int) -> list[Record]:
        """The whole generations, to which the file is cut back. It needs the lock."""
        trials = self._read_lines()
        spare = len(trials) % particles
        if spare and "trial" not in trials[-1]:  # The lost line may then be any of them.
            raise RunError(f"{self.trials} was edited: it ends inside a generation.")
        del trials[len(trials) - spare :]
        if spare or (_read_bytes(self.trials) or b"\n")[-1:] != b"\n":
            write_atomically(self.trials, map(_encode, trials))
        return trials

    def commit(
        self, trials: Sequence[Record], new: int, leaders: list[int], save: Callable[[int], None]
    ) -> None:
        """Records a generation, the last `new` of `trials`. `save` writes a new leader's model."""
        first = len(trials) - new
        for leader in leaders:
            if leader >= first:
                save(leader)
        lines = [_encode({"trial": i} | trials[i]) for i in range(first, len(trials))]
        if first:
            append(self.trials, b"".join(lines))
        else:
            write_atomically(self.trials, lines)
        self.drop_leaders(keep=leaders)

    def read_summary(self) -> Record | None:
        try:
            return self._read("summary.json", self.summary_schema)
        except RunError as error:
            if isinstance(error.__cause__, OSError):
                raise
            raise RunError(f"{error} Remove it, and run the same command again.") from error

    def require_summary(self) -> Record:
        command = self.require_config().get("command")
        if (summary := self.read_summary()) is None:
            why = "run its command again to finish it"
            if {trial["status"] for trial in self.read_trials()} == {"diverged"}:
                why = "every trial diverged. Lower learning_rate, and start again in another folder"
            why = f"a {command} has none" if command in ("refit", "merge") else why
            raise RunError(f"{self.path} has no results: {why}.")
        return summary

    def write_summary(self, summary: Record) -> None:
        """Adds to `summary` the checksums of the tables, which are written first, and saves it."""
        tables = {path.name: _read_bytes(path) for path in (self.holdout, self.baselines)}
        summary["sha256"] = {name: _sha256(text) for name, text in tables.items() if text}
        self._write("summary.json", summary)

    def read_sensitivity(self) -> Record | None:
        return self._read("sensitivity.json", _SENSITIVITY, SENSITIVITY_FORMAT)

    def write_sensitivity(self, record: Record) -> None:
        self._write("sensitivity.json", {"format": SENSITIVITY_FORMAT} | record)

    def read_table(self, path: Path) -> pd.DataFrame:
        """`holdout` or `baselines`, if it is the one that the summary describes."""
        remedy = "Run the same command again to write it."
        summary = self.require_summary()
        rows, checksum = summary["holdout"]["bars"], summary.get("sha256", {}).get(path.name)
        if (content := _read_bytes(path)) is None:
            raise RunError(f"{path} is missing. {remedy}")
        if (found := max(0, content.count(b"\n") - 1)) != rows:
            raise RunError(f"{path} is damaged: it has {found} whole rows of {rows}. {remedy}")
        if checksum not in (None, _sha256(content)):
            raise RunError(f"{path} is damaged: it does not match its checksum. {remedy}")
        try:
            text = pd.read_csv(io.BytesIO(content), dtype=str)  # So that no digit is lost.
            numbers = text.drop(columns="time").astype(float)
            return pd.concat([pd.to_datetime(text["time"], format="ISO8601"), numbers], axis=1)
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

    def _read(self, name: str, schema: Schema, newest: int | None = None) -> Record | None:
        path = self.path / name
        if (text := _read_bytes(path)) is None:
            return None
        record = _parse(path, text)
        if newest is not None:
            check_format(path, record.get("format"), newest)
        _check_keys(path, record, schema)
        return record

    def _read_lines(self) -> list[Record]:
        *lines, rest = (_read_bytes(self.trials) or b"").split(b"\n")
        trials = [_parse(self.trials, line, i + 1) for i, line in enumerate(lines)]
        with contextlib.suppress(RunError):  # Without its line end, it may be half written.
            trials.append(_parse(self.trials, rest))
        for i, trial in enumerate(trials):
            where = f"Line {i + 1} of {self.trials}"
            _check_keys(where, trial, self.trial_schema)
            if trial.get("trial", i) != i:
                raise RunError(
                    f"{where} holds trial {trial['trial']}, not {i}. Remove the lines from there"
                    " on, and run the same command again."
                )
        return trials

    def _write(self, name: str, record: Record) -> None:
        write_atomically(self.path / name, [_encode(record, indent=2)])
