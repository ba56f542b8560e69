"""The search's loop: ask, evaluate, record, tell."""

from collections.abc import Mapping, Sequence

from liquidjax.report.progress import Display
from liquidjax.runs.folder import Record, RunFolder
from liquidjax.search import PSO, RandomSearch
from liquidjax.search.space import Point
from liquidjax.swarm.training.hosts import Hosts
from liquidjax.swarm.training.monitoring import MonitorOptions
from liquidjax.swarm.training.plan import Plan
from liquidjax.swarm.training.trainer import Progress
from liquidjax.workflows.forecasting.model import ForecastModel
from liquidjax.workflows.settings import THRESHOLDS, Settings, as_space
from liquidjax.workflows.tuning import monitoring
from liquidjax.workflows.tuning.study import Result, Study


class Search:
    """Every host runs the same optimizer on the same trials. Host 0 alone writes."""

    def __init__(
        self,
        study: Study,
        settings: Settings,
        manifest: Record,
        particles: int,
        folder: RunFolder,
        hosts: Hosts,
        display: Display,
        watch: MonitorOptions,
    ) -> None:
        self._study, self._settings, self._particles = study, settings, particles
        self._folder, self._hosts, self._display = folder, hosts, display
        self._space = as_space(manifest["ranges"])
        self._swarm = study.swarm(Plan(**manifest["plan"]))
        self._watch, self._progress = watch, Progress(0, compiling=False)

    def run(self, trials: list[Record], generations: int) -> None:
        """Replays the recorded `trials` to the optimizer, then runs the rest of the generations."""
        optimizer = self._optimizer()
        for first in range(0, generations * self._particles, self._particles):
            if first == len(trials):
                trials = self._next_generation(optimizer.ask(), trials)
            optimizer.tell([_score(trial) for trial in trials[first : first + self._particles]])

    def _optimizer(self) -> PSO | RandomSearch:
        settings, space = self._settings, self._space
        if settings["search.objective"] == "loss":
            space = {name: space[name] for name in space if name not in THRESHOLDS}
        seed, start = settings["seed"], settings.hyperparameters
        if settings["search.method"] == "random":
            return RandomSearch(space, self._particles, seed=seed, start=start)
        neighbourhood = settings["search.neighbourhood"]
        return PSO(space, self._particles, seed=seed, start=start, neighbourhood=neighbourhood)

    def _next_generation(self, points: list[Point], earlier: list[Record]) -> list[Record]:
        first, hosts = len(earlier), self._hosts
        results = self._study.evaluate(
            self._swarm, points, self._space, earlier, self._observe, hosts, self._watch
        )
        shares = hosts.gather_json([[i, result.record] for i, result in results.items()])
        records = dict(pair for share in shares for pair in share)
        latest = [
            {"trial": first + i, "generation": first // self._particles, **records[i]}
            for i in range(len(points))
        ]
        best = best_trials(earlier + latest, self._settings["search.ensemble"])
        leaders = [trial["trial"] for trial in best]
        for leader in (leader for leader in leaders if leader >= first):
            model = self._fetch(results, leader - first)
            if hosts.index == 0 and model is not None:
                model.save(self._folder.leader(leader))
        if hosts.index == 0:
            self._folder.write_trials(earlier + latest)
            self._folder.drop_leaders(keep=leaders)
            if self._settings["monitor.tensorboard"]:
                monitoring.write_epoch_curves(self._folder, latest)
        self._display.count(*map(sum, zip(*hosts.gather_json(self._progress[2:]), strict=True)))
        self._display.finish_step(_standing(latest, best[0] if best else None))
        return earlier + latest

    def _fetch(self, results: Mapping[int, Result], index: int) -> ForecastModel | None:
        """Brings a particle's model to host 0, from whichever host trained it."""
        model = results[index].model if index in results else None
        message = model.to_bytes() if model and self._hosts.index else b""
        sent = b"".join(self._hosts.gather(message, only_to_first=True))
        return ForecastModel.from_bytes(sent) if sent else model

    def _observe(self, progress: Progress) -> None:
        self._hosts.check()
        self._progress = progress
        self._display.update(*progress)


def best_trials(trials: Sequence[Record], count: int) -> list[Record]:
    finished = (trial for trial in trials if trial["status"] == "ok")
    return sorted(finished, key=lambda trial: _score(trial) or ())[:count]


def _score(trial: Record) -> tuple[float, float] | None:
    return None if trial["objective"] is None else (trial["objective"], trial["val_loss"])


def _standing(latest: Sequence[Record], best: Record | None) -> str:
    parts = ["no winner yet"]
    if best is not None:
        parts = [f"best objective {best['objective']:.5g} (trial {best['trial']})"]
    for status in ("pruned", "too_large"):
        if count := sum(trial["status"] == status for trial in latest):
            parts.append(f"{count} {status.replace('_', ' ')}")
    return "; ".join(parts)
