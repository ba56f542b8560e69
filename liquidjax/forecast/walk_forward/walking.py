"""Takes a walk from period to period: an update on the earlier bars, and then the forecasts."""

import contextlib
import dataclasses
import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from liquidjax import config as config_module
from liquidjax.config import Config
from liquidjax.errors import (
    ConfigError,
    DataError,
    DivergenceError,
    LiquidJaxError,
    RunError,
    keeping_warnings,
    warn,
)
from liquidjax.forecast.adapters.adapting import adapt
from liquidjax.forecast.forecasting import adapted
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import Settings, as_space
from liquidjax.forecast.tuning import manifest
from liquidjax.forecast.tuning.refitting import refit
from liquidjax.forecast.tuning.searching import default_folder, tune
from liquidjax.forecast.walk_forward import joining
from liquidjax.forecast.walk_forward.contenders import Contenders, enough_history
from liquidjax.forecast.walk_forward.result import Walk
from liquidjax.forecast.walk_forward.schedule import Period, Schedule, known_before
from liquidjax.market import Bars, Universe
from liquidjax.market.io.csv_writer import write_csv
from liquidjax.market.splits import decidable
from liquidjax.market.times import iso, to_time
from liquidjax.market.universe.members import fingerprint, fingerprint_of, reading_warnings
from liquidjax.market.universe.panel import Panel
from liquidjax.report.progress import Display
from liquidjax.report.walk_forward import progress_text
from liquidjax.store.atomic import check_apart
from liquidjax.store.records import Json, Manifest
from liquidjax.store.runs import RunFolder
from liquidjax.store.walks import WalkFolder

_COMMAND = "walk-forward"


def walk_forward(
    bars: Bars | Universe,
    config: Config = None,
    workdir: str | os.PathLike | None = None,
    *,
    first: Any,
    every: str,
    update: str = "none",
    progress: bool = True,
) -> Walk:
    """Tunes on the bars before `first`, and forecasts each later period from earlier bars only.

    The periods are scored as one holdout. Called again with the same folder, it resumes, and with
    more bars it does only the new periods.

    Args:
        bars: From `market.read_bars` or `read_universe`.
        config: As for `tune`. The `adapter` keys are those of each `adapt`.
        workdir: Its folder. Default: `runs/SYMBOL-walk-UPDATE`.
        first: When the first period begins.
        every: A period's length, as in "12h", "90d", "2w", "3mo" or "1y".
        update: What is done between periods: "none", "adapt", "refit" or "tune".
        progress: Whether to show progress on standard error.

    Returns:
        `.summary`, `.holdout`, `.periods`, `.latest` and `.path`. Printed, it shows the results.

    Examples:
        >>> bars, config = market.simulate(8000).bars, {"search.generations": 1}
        >>> walk = liquidjax.walk_forward(bars, config, "runs/walk", first="2020-01-13", every="1d")
    """
    settings, schedule = Settings.parse(config), Schedule.parse(first, every, update)
    bars = Universe.of(bars)
    if update == "tune" and settings.split.holdout_from is not None:
        raise ConfigError(
            "With split.holdout_from, every search would train on the same bars. Leave it unset,"
            " and give split.holdout."
        )
    periods = schedule.periods(bars, settings.target.horizon)
    known = known_before(bars, periods[0], settings)
    settings = settings.suited_to(known)
    try:
        settings.splits(known)
    except DataError as error:
        raise DataError(f"Cannot tune on the bars before {schedule.first}. {error}") from error
    folder = WalkFolder(default_folder(f"walk-{update}", bars) if workdir is None else workdir)
    check_apart(folder.path, map(Path, filter(None, [bars.source, *(b.source for b in bars.also)])))

    folder.read_manifest()  # A folder of other things is refused before a lock is put in it.
    with folder.locked(), _each_warning_once():
        records = folder.read_periods()
        if folder.has_begun():
            settings = settings.continuing(folder.require_manifest())
            _check_settings(folder, schedule, known, settings)
        walker = Walker(folder, bars, settings, schedule, records, progress)
        walker.check_bars(periods)
        identity = {**manifest.identity(_COMMAND, known, settings), "walk": schedule._asdict()}
        if not folder.has_second_period():
            folder.write_manifest(identity)
        walker.walk(periods)
        return Walk(folder.path)


def _check_settings(folder: WalkFolder, schedule: Schedule, known: Universe, own: Settings) -> None:
    """A walk's periods must be alike. But the first is the same however later ones are updated."""
    stored = folder.require_manifest()
    earlier, keys = Schedule(**stored["walk"]), ["search.generations"]
    if not folder.has_second_period():
        earlier = earlier._replace(update=schedule.update)
    elif earlier.update == "adapt":
        keys.append("adapter.")
    if changes := schedule.changes(earlier) + _changes(stored, own, tuple(keys)):
        raise RunError(
            f"{folder.path} holds a walk-forward with other settings ({'; '.join(changes)})."
            " Choose another folder with --workdir."
        )
    manifest.check_same(folder, stored, manifest.identity(_COMMAND, known, own))


def _changes(stored: Manifest, settings: Settings, keys: tuple[str, ...]) -> list[str]:
    old, new = config_module.flatten(stored["config"]), settings.values
    return [
        f"{key} was {old[key]}, not {new[key]}"
        for key, row in config_module.KEYS.items()
        if key.startswith(keys) and row.parse(key, old[key]) != row.parse(key, new[key])
    ]


@dataclasses.dataclass
class Walker:
    """A walk under way.

    Every model is read back from the folder, so a resumed walk is like one that never stopped.
    It keeps only the first model and the one in force.
    """

    folder: WalkFolder
    bars: Universe
    settings: Settings
    schedule: Schedule
    records: list[Json]
    progress: bool

    def __post_init__(self) -> None:
        self._columns = config_module.own_columns(self.settings.values)
        self._in_force: tuple[int, Contenders] | None = None  # With the period that made it.

    def check_bars(self, periods: Sequence[Period]) -> None:
        """Refuses bars that do not continue those that the folder was made from."""
        ends = [(r["forecasts"] or {}).get("last_time", r["start"]) for r in self.records]
        if ends and to_time(ends[-1]) > self.bars.time[-1]:
            raise RunError(
                f"{self.folder.path} already goes on to {ends[-1]}, and there are only"
                f" {self.bars}. For a shorter walk, choose another folder with --workdir."
            )
        for period, record in zip(periods, self.records, strict=False):
            if record["known"] != fingerprint(self._known(period), self._columns):
                raise RunError(
                    f"The bars before {record['start']} are not those that {self.folder.path} was"
                    " made from. Choose another folder with --workdir or, if the data was revised,"
                    f" remove {self.folder.period(period.number)} and the later periods."
                )

    def walk(self, periods: Sequence[Period]) -> None:
        begun = zip(periods, self.records, strict=False)
        done = {period.number for period, record in begun if self._is_forecast(period, record)}
        waiting = [period for period in periods if period.number not in done]
        say = Display(1, visible=self.progress).say
        say(
            f"{'Resuming' if self.records else 'Starting'} {self.folder.path} on {self.bars}."
            f" Periods to forecast: {len(waiting):,} of {len(periods):,}."
        )
        if not self.records:
            self._update(periods[0], "tune")
        self._first = first = self._load(0, "tune")
        span = decidable(periods[0].rows.start, len(self.bars.time), first.horizon)
        first.target.check_known([panel := Panel.warm(self.bars, span)])
        with keeping_warnings() as warned:
            first.inputs.warn_of_gaps(panel)

        if 0 not in done:  # Its time says nothing of the others', so the estimate leaves it out.
            self._forecast(periods[0], periods)
            say(f"Period 1/{len(periods)}: {progress_text(self.records[0])}")
        display = Display(len(periods), done=len(done | {0}), visible=self.progress, unit="period")
        for period in (period for period in waiting if period.number):
            if period.number == len(self.records):
                self._update(period, self.schedule.update)
            self._forecast(period, periods)
            display.finish_step(progress_text(self.records[period.number]))
        self._conclude(periods, warned)

    def _update(self, period: Period, update: str) -> None:
        number, known = period.number, self._known(period)
        out = self.folder.saved(number, update)
        if update != "tune":  # A search resumes. Anything else is quick to do again, and to time.
            self.folder.discard(number, update)
        record: Json = {"start": iso(period.start), "known": fingerprint(known, self._columns)}
        record |= {"update": "none", "skipped": None, "seconds": 0, "bytes": 0, "forecasts": None}
        if update != "none":
            is_timed, began = not out.exists(), time.perf_counter()
            try:
                self._train(update, known, out)
                seconds = round(time.perf_counter() - began, 3) if is_timed else None
                self._in_force = number, self._contenders(period, update)
            except (DataError, DivergenceError) as error:  # The next period's bars may do better.
                if number == 0:
                    raise
                self.folder.discard(number, update)
                record["skipped"] = str(error)
                warn(f"The model stays as it was at {record['start']}. {error}")
            else:
                size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
                record |= {"update": update, "seconds": seconds, "bytes": size}
        self.folder.write_period(number, record)
        self.records.append(record)

    def _train(self, update: str, known: Universe, out: Path) -> None:
        config, first = self.settings.values, self.folder.saved(0, "tune")
        if update == "tune":
            # A key that the user set to its usual default would otherwise get a universe's.
            chosen = {*self.settings.stated, *config_module.stated(config)}
            tune(known, {key: config[key] for key in chosen}, out, progress=self.progress)
        elif update == "refit":
            refit(first, known, out, progress=self.progress)
        else:
            maker = self._maker(len(self.records) - 1)
            made = maker, self.records[maker]["update"]
            (run, earlier), model = self._paths(*made), self._load(*made)
            new = int(known.time.searchsorted(model.cut_off, "right"))
            recent = known.recent(new, enough_history(model))
            adapt(run, recent, out, config, adapter=earlier, progress=self.progress)

    def _forecast(self, period: Period, periods: Sequence[Period]) -> None:
        number, rows, maker = period.number, period.rows, self._maker(period.number)
        if self._in_force is None or self._in_force[0] != maker:
            self._in_force = maker, self._contenders(periods[maker], self.records[maker]["update"])
        contenders = self._in_force[1]
        frozen = contenders.model if maker == 0 else self._first
        table = contenders.forecast(frozen, self.bars, rows, is_first=number == 0)
        self.folder.drop_report()  # Its absence says that the results are out of date.
        self.records[number]["forecasts"] = {
            "last_time": iso(self.bars.time[rows.stop - 1]),
            "inputs": self._fingerprint_inputs(period),
            "sha256": self.folder.write_forecasts(number, table),
        }
        self.folder.write_period(number, self.records[number])

    def _conclude(self, periods: Sequence[Period], warned: Sequence[str]) -> None:
        folder, data = self.folder, manifest.identity(_COMMAND, self.bars, self.settings)["data"]
        maker, walk = self._maker(len(periods) - 1), self.schedule._asdict()
        self._load(maker, self.records[maker]["update"])  # The result names it as ready for use.
        summary = folder.read_summary() if folder.report.exists() else None
        is_current = summary and summary["data"]["fingerprint"] == data["fingerprint"]
        if summary and is_current and summary["walk"] == walk and folder.has_tables():
            return
        tables = [folder.read_forecasts(period.number) for period in periods]
        found = joining.join(self._first, self.bars, periods, tables, walk["update"] != "none")
        for figures, record in zip(found.summary["periods"], self.records, strict=True):
            figures |= {k: record[k] for k in ("start", "update", "skipped", "seconds", "bytes")}
        paths = self._paths(maker, self.records[maker]["update"])
        names = [path and path.relative_to(folder.path).as_posix() for path in paths]
        latest = dict(zip(("run", "adapter"), names, strict=True))
        searched = RunFolder(folder.saved(0, "tune")).read_summary()
        kept = [*reading_warnings(self.bars), *(searched["warnings"] if searched else ()), *warned]
        found.summary["warnings"] = list(dict.fromkeys(kept))
        folder.drop_report()
        write_csv(found.rows, folder.holdout)
        write_csv(found.baselines, folder.baselines)
        folder.write_summary(found.summary | {"walk": walk, "latest": latest, "data": data})
        Walk(folder.path).write_report()

    def _is_forecast(self, period: Period, record: Json) -> bool:
        stored = record["forecasts"] or {}
        is_current = stored.get("inputs") == self._fingerprint_inputs(period)
        return is_current and self.folder.has_forecasts(period.number, stored.get("sha256"))

    def _fingerprint_inputs(self, period: Period) -> str:
        panel, columns = Panel.warm(self.bars, period.rows), self.settings.features.columns
        own = [bars[rows.start - 1 : rows.stop] for bars, rows in panel]  # That one shows a roll.
        return fingerprint_of(own, columns, self.bars.is_lone)

    def _known(self, period: Period) -> Universe:
        return known_before(self.bars, period, self.settings)

    def _maker(self, number: int) -> int:
        """The latest period, up to this one, in which the model changed."""
        return next(n for n in range(number, -1, -1) if self.records[n]["update"] != "none")

    def _paths(self, number: int, update: str) -> tuple[Path, Path | None]:
        """The run and any adapter that a period's update left in force."""
        own = self.folder.saved(number, update)
        return (self.folder.saved(0, "tune"), own) if update == "adapt" else (own, None)

    def _load(self, number: int, update: str) -> ForecastModel:
        run, adapter = self._paths(number, update)
        try:
            if adapter is None:
                return load_model(run)
            return adapted.merge(self._first, [adapted.restore(self._first, adapter)])[0]
        except LiquidJaxError as error:
            raise RunError(
                f"{error} The walk makes it again only if you remove {self.folder.period(number)}"
                " and the later periods."
            ) from error

    def _contenders(self, period: Period, update: str) -> Contenders:
        model = self._load(period.number, update)
        space = as_space(RunFolder(self.folder.saved(0, "tune")).require_manifest()["ranges"])
        return Contenders(model, update, self._known(period), self.settings, space)


@contextlib.contextmanager
def _each_warning_once() -> Iterator[None]:
    """Every period would repeat the first one's warnings, with only other counts and times."""
    show, said = warnings.showwarning, set()

    def show_if_new(message: Warning | str, *details: Any, **named: Any) -> None:
        if (words := re.sub(r"\b\d[\d,.:TZ-]*", "", str(message))) not in said:
            said.add(words)
            show(message, *details, **named)

    with warnings.catch_warnings():
        warnings.showwarning = show_if_new
        yield
