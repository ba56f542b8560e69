"""A particle swarm search for a network, on any sequences."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import PyTree

from liquidjax.errors import ConfigError, RunError, check_number, warn
from liquidjax.report.progress import Display
from liquidjax.store.folder import Record
from liquidjax.search import Choice, loop
from liquidjax.search.pso import Score
from liquidjax.search.space import Point
from liquidjax.store import packing
from liquidjax.swarm import search_folder, trial_folder
from liquidjax.swarm.evaluation import Swarm, evaluate, set_up, with_defaults, with_pruning
from liquidjax.swarm.forms import label
from liquidjax.swarm.search_folder import SearchFolder
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.spaces import SearchSpace
from liquidjax.swarm.training import Budget, Hosts, Plan, Progress
from liquidjax.hosts import connected_hosts
from liquidjax.swarm.trial import Trial, from_record, to_record

_RESULTS = ("val_loss", "train_loss", "status", "epochs", "best_epoch", "seconds")


class Retrained(NamedTuple):
    """One network, trained on several seeds.

    Attributes:
        mean, std: The mean of the scores, and their sample standard deviation.
        scores: Each seed's score, or NaN if it has no weights.
        trials: Each seed's trial.
    """

    mean: float
    std: float
    scores: list[float]
    trials: list[Trial]


@dataclasses.dataclass(frozen=True, eq=False)
class Search:
    """What `tune` found.

    Attributes:
        best: The finished trial with the best validation loss or metric, with its weights.
        trials: Every trial, in order. They keep their curves, and only the best its weights.
    """

    best: Trial
    trials: list[Trial] = dataclasses.field(repr=False)
    _data: tuple[Sequences, Sequences] = dataclasses.field(repr=False)
    _settings: Mapping[str, Any] = dataclasses.field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each trial: its hyperparameters, and how it did."""
        results = ("val_metric", *_RESULTS) if self.best.metric else _RESULTS
        given = [{n: label(v) for n, v in trial.hyperparameters.items()} for trial in self.trials]
        found = [{name: getattr(trial, name) for name in results} for trial in self.trials]
        return pd.concat(map(pd.DataFrame, (given, found)), axis=1).rename_axis("trial")

    def retrain(
        self, test: Sequences | None = None, *, seeds: int = 5, **settings: Any
    ) -> Retrained:
        """Trains the best network afresh on several seeds, counting up from the search's.

        Args:
            test: What to score them on, by the search's metric or loss. Default: validation.
            seeds: How many.
            **settings: Keywords of `evaluate` that are to differ from the search's.

        Returns:
            The scores, with their mean and spread.
        """
        check_number("seeds", seeds, whole=True, at_least=2)
        scored = self._data[1] if test is None else test
        self.best._check_sizes(scored)
        settings = with_defaults({**self._settings, **settings})
        first = settings.pop("seed")
        particles = [self.best.particle | {"seed": (first + k) % 2**31} for k in range(seeds)]
        trials = evaluate(particles, *self._data, **settings)
        if failed := [trial.status for trial in trials if trial.params is None]:
            warn(f"{len(failed)} of {seeds} seeds are {failed[0]}, so the mean is NaN.")
        scores = [t.score(scored, settings["metric"]) if t.params else math.nan for t in trials]
        return Retrained(float(np.mean(scores)), float(np.std(scores, ddof=1)), scores, trials)


def tune(
    space: Mapping[str, Any],
    train: Sequences,
    validation: Sequences,
    workdir: str | os.PathLike | None = None,
    *,
    particles: int = 8,
    generations: int = 10,
    method: str = "pso",
    prune: bool = False,
    halving: bool = False,
    on_generation: Callable[[list[Trial]], Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Search:
    """Searches `space` for the best validation loss or metric, a generation at a time.

    Under `jax.distributed`, call it alike on every host; only host 0 uses the folder.

    Args:
        space: For each hyperparameter, a range `(low, high)` on its usual scale, a
            `search.Dimension`, a `search.Choice`, or a fixed value.
            Those left out take their defaults.
        train: The sequences to train on.
        validation: The sequences that rank the trials.
        workdir: Where each generation is saved. The same call then resumes, or with more
            `generations`, extends the search.
        particles: Trials a generation.
        generations: How many.
        method: "pso", or its control, "random".
        prune: Whether a trial that trails the earlier generations' median is stopped.
        halving: Whether to use successive halving. After a ninth of the epochs, and again after a
            third, a trial goes on only if it is in the best third of those that came as far.
        on_generation: Is given each generation's trials, once they are trained and saved.
        progress: Whether to show progress on standard error.
        **settings: Keywords of `evaluate`, such as `mode`, `epochs` and `seed`.

    Returns:
        The `.best` trial, all the `.trials`, and a `.table` of them.
    """
    check_number("generations", generations, whole=True, at_least=1)
    settings = with_defaults(settings)
    parser, swarm, budget = set_up(train, validation, settings)
    region = SearchSpace(space, parser)
    swarm.check_init(region.examples)
    searcher = loop.searcher(method, region.dimensions, particles, settings["seed"], region.start)

    @functools.cache
    def identity() -> Record:
        asked = settings | {"particles": particles, "method": method, "prune": bool(prune)}
        asked |= {"halving": bool(halving) or None}
        asked |= {"loss": swarm.loss, "output_weights": swarm.output_weights}
        shared = train, validation, asked, budget.metric
        return search_folder.identity(region.dimensions, region.examples, *shared)

    with connected_hosts() as hosts, contextlib.ExitStack() as stack:
        if hosts.count > 1:
            hosts.check_agree(identity() | {"generations": generations})
        run = _Run(region, swarm, budget, hosts, prune, halving, on_generation)

        def open_folder() -> tuple[Record, list[Record]]:
            plan, earlier = swarm.plan, []
            if workdir is not None:
                opened = search_folder.opened(workdir, identity(), plan)
                run.folder, plan = stack.enter_context(opened)
                plan.check_resumes(settings["backend"])
                earlier = run.folder.read_generations(particles)
                if len(earlier) < particles * generations:
                    plan.check_can_train()
            return vars(plan) | {"memory_mb": settings["memory_mb"] or plan.memory_mb}, earlier

        plan, earlier = hosts.from_first(open_folder)
        swarm.plan = Plan(**plan)
        run.resume(earlier)
        visible = progress and hosts.index == 0
        with Display(generations, done=len(earlier) // particles, visible=visible) as display:
            loop.run(
                searcher,
                earlier,
                particles=particles,
                generations=generations,
                keep=1,
                evaluate=lambda points, _: run.train(points, display),
                score=run.score,
                commit=lambda records, leaders: run.commit(records, leaders, display),
            )
    return Search(run.best(), run.trials, (train, validation), settings)


@dataclasses.dataclass
class _Run:
    """A search under way. Every host keeps the same trials, and only host 0 has the folder."""

    space: SearchSpace
    swarm: Swarm
    budget: Budget
    hosts: Hosts
    prune: bool
    halving: bool
    on_generation: Callable[[list[Trial]], Any] | None
    folder: SearchFolder | None = None

    def __post_init__(self) -> None:
        self.trials: list[Trial] = []
        self._latest: dict[int, Trial] = {}  # This host's share of the latest generation.
        self._weights: dict[int, PyTree] = {}  # The leader's, by its trial.
        self._progress = Progress(0, compiling=False)

    def resume(self, earlier: list[Record]) -> None:
        try:
            self.trials = list(map(self._trial, earlier))
        except (LookupError, TypeError, ValueError) as error:
            path = self.folder.trials if self.folder else "trials.jsonl"
            raise RunError(f"{path} is damaged: {error!r}.") from error
        for i in loop.leaders(earlier, 1, self.score):
            stored = self.folder and self.folder.load_leader(i, self._shapes(i))
            self._weights[i] = self._shared(i, stored)

    def train(self, points: list[Point], display: Display) -> list[Record]:
        def observe(progress: Progress) -> None:
            self.hosts.check()
            self._progress = progress
            display.update(*progress)

        particles, first = list(map(self.space.particle, points)), len(self.trials)
        self.swarm.warn_of_slips(particles, self.budget)
        budget = with_pruning(self.budget, self.trials, self.prune, self.halving)
        own = self.swarm.evaluate(particles, budget, observe, self.hosts)
        self._latest = {first + i: trial for i, trial in own.items()}
        shares = self.hosts.gather_json([[i, self._record(trial)] for i, trial in own.items()])
        by_index = dict(pair for share in shares for pair in share)
        records = [by_index[i] for i in range(len(points))]
        if not first and all(record["status"] == "too_large" for record in records):
            raise ConfigError(
                f"No network of the first generation fits in {self.swarm.plan.memory_mb:,} MB."
                " Raise memory_mb, or search smaller ones."
            )
        return records

    def commit(self, records: list[Record], leaders: list[int], display: Display) -> None:
        new = range(len(self.trials), len(records))
        # Trials are the same whether they were just trained or read back.
        self.trials += [self._trial(records[i]) for i in new]
        for i in set(leaders) & set(new):
            self._weights = {i: self._shared(i, getattr(self._latest.get(i), "params", None))}
        if (folder := self.folder) is not None:
            save = folder.save_leader
            folder.commit(
                records, len(new), leaders, lambda i: save(i, records[i], self._weights[i])
            )
        display.count(*map(sum, zip(*self.hosts.gather_json(self._progress[2:]), strict=True)))
        display.finish_step(self._standing(leaders))
        if self.on_generation is not None:
            self.on_generation([self._latest.get(i, self.trials[i]) for i in new])

    def score(self, record: Record) -> Score:
        if self.budget.metric is None or record["val_loss"] is None:
            return record["val_loss"]
        return self.budget.metric.as_cost(record["val_metric"]), record["val_loss"]

    def best(self) -> Trial:
        if not self._weights:
            statuses = ", ".join(sorted({trial.status for trial in self.trials}))
            raise RunError(f"No trial finished ({statuses}). Try lower rates, or smaller networks.")
        [(i, params)] = self._weights.items()
        self.trials[i] = dataclasses.replace(self.trials[i], params=params)
        return self.trials[i]

    def _record(self, trial: Trial) -> Record:
        """A cell, wiring or function is stored as its place in the space's options."""
        places = {
            name: choice.options.index(value)
            for name, value in trial.hyperparameters.items()
            if isinstance(choice := self.space.dimensions.get(name), Choice)
            and label(value) is not value
        }
        return to_record(trial) | ({"options": places} if places else {})

    def _trial(self, record: Record) -> Trial:
        dimensions: Mapping[str, Any] = self.space.dimensions
        live = {name: dimensions[name].options[i] for name, i in record.get("options", {}).items()}
        point = record["hyperparameters"] | live
        particle = self.space.particle({name: point[name] for name in dimensions if name in point})
        context = self.swarm.context(particle, self.budget)
        return from_record(record, particle.family, dict(particle.form), **context)

    def _shapes(self, i: int) -> PyTree:
        return self.trials[i].family.shapes(self.trials[i].spec)

    def _shared(self, i: int, params: PyTree | None) -> PyTree:
        """Trial `i`'s weights on every host, from the one that has them."""
        if self.hosts.count == 1:
            return params
        message = b"" if params is None else packing.pack((trial_folder.numbered(params), {}))
        arrays, _ = packing.unpack(b"".join(self.hosts.gather(message)))
        return trial_folder.shaped(arrays, self._shapes(i))

    def _standing(self, leaders: list[int]) -> str:
        if not leaders:
            return "no winner yet"
        best = self.trials[leaders[0]]
        value = best.val_metric if best.metric else best.val_loss
        return f"best validation {best.metric or 'loss'} {value:.5g} (trial {leaders[0]})"
