"""The search driver: it asks for points, trains them as a swarm, and tells of their scores."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd
from jaxtyping import PyTree

from liquidjax.errors import ConfigError, RunError, check_number, warn
from liquidjax.hosts import Hosts, connected_hosts
from liquidjax.report import search_page
from liquidjax.report.progress import Display
from liquidjax.search import Choice, Searcher
from liquidjax.search.methods import Method, Outcome
from liquidjax.search.pruning import Curve
from liquidjax.search.space import Point
from liquidjax.store import arrays, models
from liquidjax.store.paths import local_path
from liquidjax.store.records import TrialRecord
from liquidjax.store.trials import SearchFolder, TrialFolder
from liquidjax.swarm import descriptions
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.evaluation import set_up, with_defaults, with_pruning
from liquidjax.swarm.forms import label
from liquidjax.swarm.model import Model
from liquidjax.swarm.objective import Objective
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import Observer, Progress
from liquidjax.swarm.trial import Trial, from_record, to_record
from liquidjax.swarm.tuning import identity, refitting
from liquidjax.swarm.tuning.spaces import SearchSpace

MOST_MEMBERS = 8
_RESULTS = ("val_loss", "train_loss", "status", "epochs", "best_epoch", "seconds")
_KEPT = ("epochs", "patience", "scale")
_ROUNDING = 1e-4  # By this share, a validation loss may differ on another processor.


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


def tune(
    space: Mapping[str, Any],
    train: Sequences,
    validation: Sequences | None,
    workdir: str | os.PathLike | None = None,
    *,
    generations: int = 10,
    on_generation: Callable[[list[Trial]], Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> "Search":
    """Searches `space` for the best validation loss or metric, a generation at a time.

    Under `jax.distributed`, call it alike on every host; only host 0 uses the folder.

    Args:
        space, train, validation: As for `Search`.
        workdir, generations, on_generation, progress: As for `Search.run`.
        **settings: Keywords of `Search`, such as `particles`, and of `evaluate`, such as `epochs`.

    Returns:
        The finished search, with its `.model`, its `.best` trial and a `.table` of all the trials.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(200, 10, 2))
        >>> train, validation = swarm.Sequences(x, x.cumsum(axis=1)).split(0.2)
        >>> result = swarm.tune(swarm.default_space(train), train, validation, generations=1)
        >>> result.model.save("models/sums")
        >>> len(result.table)
        8
    """
    search = Search(space, train, validation, **settings)
    search.run(generations, workdir, on_generation=on_generation, progress=progress)
    search.best.require_model()
    return search


class Search:
    """A search for the best networks, with what it has found so far. `tune` makes one and runs it.

    Args:
        space: For each hyperparameter, a range `(low, high)` on its usual scale, a
            `search.Dimension`, a `search.Choice`, or a fixed value.
            Those left out take their defaults.
        train: The sequences to train on.
        validation: The sequences that rank the trials, or None with `folds`.
        particles: Trials a generation. Each trial's seed is `seed` plus its number.
        method: "guided", "pso", "random", an Optuna sampler, or any `search.Searcher`. Default:
            "guided", but a stored search goes on under its own.
        neighbourhood: As for `search.PSO`.
        prune: Whether a trial that trails the earlier generations' median is stopped.
        halving: Whether to use successive halving. After a ninth of the epochs, and again after a
            third, a trial goes on only if it is in the best third of those that came as far.
        ensemble: How many of the best trials the model averages. Default: 8, or fewer if that
            validates plainly better.
        start: The first particle's values, under a method of ours. Those that `space` leaves out
            hold for every trial.
        objective: Ranks the trials in place of the validation loss or metric.
        **settings: Keywords of `evaluate`, such as `mode`, `epochs` and `seed`.

    Attributes:
        trials: Every trial, in order. They keep their curves, and only the best their models.
        records: The same, as the lines of `trials.jsonl`.
    """

    def __init__(
        self,
        space: Mapping[str, Any],
        train: Sequences,
        validation: Sequences | None,
        *,
        particles: int = 8,
        method: str | Searcher | None = None,
        neighbourhood: str = "star",
        prune: bool = False,
        halving: bool = False,
        ensemble: int | None = None,
        start: Mapping[str, Any] | None = None,
        objective: Objective | None = None,
        **settings: Any,
    ) -> None:
        if ensemble is not None:
            check_number("ensemble", ensemble, whole=True, at_least=1)
        self._data, self._stated = (train, validation), settings
        self._asked_space, self._asked_method = space, method
        self._design = identity.SearchDesign(
            particles, neighbourhood, bool(prune), bool(halving), dict(start or {})
        )
        self._ensemble, self._objective = ensemble, objective
        if not isinstance(objective, Objective | None):
            raise ConfigError(
                f"objective is a swarm.Objective; got {objective!r}. For a name or a function of"
                " the outputs, use metric=."
            )
        if validation is None and with_defaults(settings)["folds"] is None:
            raise ConfigError("A search ranks its trials on validation. Give some, or folds=.")
        self._set_up(settings)
        self._swarm.check_init(self._swarm.bounds)
        self._swarm.check_fits(self._space.least)
        self._swarm.warn_of_slips(self._space.greatest, self._budget)
        self.trials: list[Trial] = []
        self.records: list[TrialRecord] = []

    def run(
        self,
        generations: int = 10,
        workdir: str | os.PathLike | TrialFolder | None = None,
        *,
        on_generation: Callable[[list[Trial]], Any] | None = None,
        progress: bool = True,
    ) -> Self:
        """Trains until the search has so many generations in all.

        Args:
            generations: How many.
            workdir: Where each generation is saved. The same search then resumes from it, or with
                more `generations`, extends it.
            on_generation: Is given each generation's trials, once they are trained and saved.
            progress: Whether to show progress on standard error.

        Returns:
            This search.
        """
        check_number("generations", generations, whole=True, at_least=1)
        with connected_hosts() as hosts, contextlib.ExitStack() as stack:
            if hosts.count > 1:
                hosts.check_agree(self._identity() | {"generations": generations})
            folder = self._open(workdir, hosts, stack)
            done = len(self.records) // self._design.particles
            visible = progress and hosts.index == 0
            with Display(generations, done=done, visible=visible) as display:
                if on_generation is not None:  # It may ask for the model so far.
                    self._fetch_members(folder, hosts, display)
                for _ in range(done, generations):
                    points = self._method.ask(self._outcomes(), hosts.from_first)
                    trained = self._advance(points, folder, hosts, display)
                    if hosts.index == 0:
                        self._method.tell(self._outcomes())
                    if on_generation is not None:
                        on_generation(trained)
                self._fetch_members(folder, hosts, display)
        return self

    @property
    def best(self) -> Trial:
        """The finished trial with the best validation loss or metric."""
        if not (members := self.members):
            statuses = ", ".join(sorted({trial.status for trial in self.trials}))
            raise RunError(f"No trial finished ({statuses}). Try lower rates, or smaller networks.")
        return self.trials[members[0]["trial"]]

    @property
    def members(self) -> Sequence[TrialRecord]:
        """The records of the trials that may join the model, best first."""
        leaders = self._leaders()
        if leaders and self._objective is not None and self._ensemble is None:
            return self._objective.members(leaders)
        return leaders

    @functools.cached_property
    def model(self) -> Model:
        """The average of the best trials. After folds, each is trained again on all of `train`."""
        best = self.best.require_model()
        each = [self.trials[record["trial"]].require_model() for record in self.members]
        if self._ensemble is None and self._objective is None:
            each = each[: self._swarm.best_count(each, self._budget.metric)]
        networks = [model.networks[0] for model in each]
        if self._data[1] is None:
            trials = [self.trials[record["trial"]] for record in self.members[: len(each)]]
            networks = refitting.on_everything(trials, self._data[0], self._settings)
        return dataclasses.replace(best, networks=tuple(networks))

    @property
    def table(self) -> pd.DataFrame:
        """A row for each trial: its hyperparameters, and how it did."""
        results = ("val_metric", *_RESULTS) if self._budget.metric else _RESULTS
        given = [record["hyperparameters"] for record in self.records]
        found = [{name: getattr(trial, name) for name in results} for trial in self.trials]
        judged = [{"objective": r["objective"]} for r in self.records if self._objective]
        return pd.concat(map(pd.DataFrame, (given, judged, found)), axis=1).rename_axis("trial")

    def report(self, path: str | os.PathLike = "search.html") -> None:
        """Writes a page that draws the search, its best trials and their training.

        Args:
            path: The file. It replaces an earlier report, and refuses any other file.
        """
        ensemble = [cast(int, network.trial) for network in self.model.networks]
        search_page.write(local_path(path), self.records, ensemble, self._figure)

    def retrain(
        self, test: Sequences | None = None, *, seeds: int = 5, **settings: Any
    ) -> Retrained:
        """Trains the best network afresh on several seeds, none of which the search has used.

        Args:
            test: What to score them on, by the search's metric or loss. Default: validation.
            seeds: How many.
            **settings: Keywords of `evaluate` that are to differ from the search's.

        Returns:
            The scores, with their mean and spread.
        """
        check_number("seeds", seeds, whole=True, at_least=2)
        if test is not None:
            self.best.require_model().matched(test)
        settings = with_defaults({**self._settings, **settings})
        first, metric = settings["seed"] + len(self.trials), settings["metric"]
        parser, swarm, budget = set_up(*self._data, settings)  # The seed cuts the folds too.
        particles = [self.best.particle | {"seed": (first + k) % 2**31} for k in range(seeds)]
        swarm.warn_of_slips(parsed := list(map(parser.particle, particles)), budget)
        trials = list(swarm.evaluate(parsed, budget).values())
        if failed := [trial.status for trial in trials if trial.model is None]:
            warn(f"{len(failed)} of {seeds} seeds are {failed[0]}, so the mean is NaN.")

        def score(trial: Trial) -> float:
            if trial.model is not None and test is not None:
                return trial.score(test, metric)
            found = trial.val_metric if trial.metric else trial.val_loss
            return math.nan if found is None else found

        scores = list(map(score, trials))
        return Retrained(float(np.mean(scores)), float(np.std(scores, ddof=1)), scores, trials)

    def __repr__(self) -> str:
        return f"Search({len(self.trials)} trials; {self._standing([])})"

    def _set_up(self, settings: Mapping[str, Any]) -> None:
        design, objective = self._design, self._objective
        self._settings = with_defaults(settings)
        parser, self._swarm, self._budget = set_up(*self._data, self._settings, bool(objective))
        self._settings |= {"epochs": self._budget.epochs, "patience": self._budget.patience}
        judged = objective.hyperparameters if objective else {}
        self._space = SearchSpace(self._asked_space, parser, design.start, judged)
        self._swarm.bounds = self._space.least + self._space.greatest
        self._method = Method(
            self._asked_method,
            self._space.dimensions,
            design.particles,
            seed=self._settings["seed"],
            start=self._space.start,
            neighbourhood=design.neighbourhood,
            effective=self._space.effective,
        )

    def _continue(self, stored: Mapping[str, Any]) -> None:
        """A stored search keeps those of its settings that this call leaves to their defaults."""
        kept = {n: stored[n] for n in _KEPT if n in stored and self._stated.get(n) is None}
        data = identity.as_it_began(self._data, stored)
        if data is not self._data or any(self._settings[n] != kept[n] for n in kept):
            self._data = data
            self._set_up({**self._stated, **kept})
        if stored.get("method"):
            self._method.default_to(stored["method"])

    def _outcomes(self) -> list[Outcome]:
        return list(map(self._outcome, self.records, self.trials))

    def _outcome(self, record: TrialRecord, trial: Trial) -> Outcome:
        """Its curve is the objective's. An `Objective` has none, unless it goes by the loss."""
        curve: Sequence[float] = ()
        if self._objective is None and (metric := self._budget.metric):
            curve = list(map(metric.to_minimize, trial.val_metrics))
        elif record["objective"] == record["val_loss"]:
            curve = trial.val_losses
        return Outcome(self._point(record), _score(record), Curve(trial.status, curve))

    def _identity(self) -> dict[str, Any]:
        asked = self._settings | {"method": self._method.name}
        asked["objective"] = self._objective and self._objective.name
        return identity.of(self._design, self._space, self._swarm, self._budget, self._data, asked)

    def _open(
        self,
        workdir: str | os.PathLike | TrialFolder | None,
        hosts: Hosts,
        stack: contextlib.ExitStack,
    ) -> TrialFolder | None:
        """Takes up the folder's trials on every host. A `TrialFolder` is its owner's to lock."""
        folder: TrialFolder | None = None

        def find() -> dict[str, Any]:
            nonlocal folder
            folder = workdir if isinstance(workdir, TrialFolder | None) else SearchFolder(workdir)
            return folder.read_settings() if isinstance(folder, SearchFolder) else {}

        def read() -> dict[str, Any]:
            found = {"memory_mb": self._swarm.plan.memory_mb, "ensemble": self._ensemble}
            if folder is None:
                return found | {"records": self.records}
            if isinstance(folder, SearchFolder):
                cells = identity.own_cells(self._space, self._swarm)
                wanted = {"search": self._identity(), "own_cells": cells, **found}
                first = stack.enter_context(folder.opened(wanted))
                identity.check_cells(first.get("own_cells", {}), cells, folder.path)
                found["memory_mb"] = self._settings["memory_mb"] or first["memory_mb"]
                found["ensemble"] = self._ensemble or first["ensemble"]
            return found | {"records": folder.read_generations(self._design.particles)}

        self._continue(hosts.from_first(find))
        found = hosts.from_first(read)
        self._swarm.plan = dataclasses.replace(self._swarm.plan, memory_mb=found["memory_mb"])
        self._ensemble = found["ensemble"]
        if found["records"] != self.records:
            self.trials, self.records = [], []
            try:
                self._take(found["records"])
            except (LookupError, TypeError, ValueError) as error:
                where = folder.trials if folder else "trials.jsonl"
                raise RunError(f"{where} is damaged: {error!r}.") from error
        return folder

    def _advance(
        self, points: list[Point], folder: TrialFolder | None, hosts: Hosts, display: Display
    ) -> list[Trial]:
        """Trains and records the next generation."""
        first, latest = len(self.records), Progress(0, compiling=False)

        def observe(progress: Progress) -> None:
            nonlocal latest
            latest = progress
            display.update(*progress)

        records, own = self._train(points, first, hosts, observe)
        if not first and all(record["status"] == "too_large" for record in records):
            raise ConfigError(
                f"No network of the first generation fits in {self._swarm.plan.memory_mb:,} MB."
                " Raise memory_mb, or search smaller ones."
            )
        self._take(records)
        leaders = [record["trial"] for record in self._leaders()]
        for number, trial in enumerate(self.trials):
            if number not in leaders and trial.model is not None:
                self.trials[number] = dataclasses.replace(trial, model=None)
        new = [number for number in leaders if number >= first]
        for number in new:
            self._give_weights(number, own[number].params if number in own else None, hosts)
        if folder is not None:
            folder.commit(
                records, {n: self.trials[n].require_model().stored() for n in new}, leaders
            )
        display.count(*map(sum, zip(*hosts.gather_json(latest[2:]), strict=True)))
        display.finish_step(self._standing(records))
        return [own.get(number, self.trials[number]) for number in range(first, len(self.trials))]

    def _train(
        self, points: list[Point], first: int, hosts: Hosts, observe: Observer
    ) -> tuple[list[TrialRecord], dict[int, Trial]]:
        """A generation's records, and this host's share of its trials by their numbers."""

        def checking(progress: Progress) -> None:
            hosts.check()
            observe(progress)

        design = self._design
        budget = with_pruning(self._budget, self.trials[:first], design.prune, design.halving)
        particles = [self._particle(point, number) for number, point in enumerate(points, first)]
        own = self._swarm.evaluate(particles, budget, checking, hosts)
        shares = hosts.gather_json([self._record(own[i], points[i], first + i) for i in own])
        records = sorted((r for share in shares for r in share), key=lambda r: r["trial"])
        return records, {first + i: trial for i, trial in own.items()}

    def _fetch_members(self, folder: TrialFolder | None, hosts: Hosts, display: Display) -> None:
        """Gives weights to the members that led before the search was resumed."""
        absent = [r["trial"] for r in self.members if self.trials[r["trial"]].model is None]
        found = {}
        for number in absent if folder is not None else ():
            trial, weights = self.trials[number], cast(TrialFolder, folder).read_leader(number)
            if params := descriptions.shaped(weights, trial.family.shapes(trial.spec)):
                found[number] = params
        for number in hosts.from_first(lambda: list(found)):
            self._give_weights(number, found.get(number), hosts)
        if lost := sorted(number for number in absent if self.trials[number].model is None):
            self._train_again(lost, folder, hosts, display)

    def _train_again(
        self, lost: list[int], folder: TrialFolder | None, hosts: Hosts, display: Display
    ) -> None:
        """Their whole generations train, to round as they did."""
        *others, last = map(str, lost)
        names = f"trials {', '.join(others)} and {last}" if others else f"trial {last}"
        fault = f"The weights of {names} are missing or damaged in {folder and folder.path}"
        warn(f"{fault}, so they are trained again.")
        particles = self._design.particles
        for first in sorted({number - number % particles for number in lost}):
            points = list(map(self._point, self.records[first : first + particles]))
            records, own = self._train(points, first, hosts, lambda p: display.update(*p))
            for again in (record for record in records if record["trial"] in lost):
                number = again["trial"]
                old, new = self.records[number]["val_loss"] or 0, again["val_loss"] or 0
                if again["status"] != "ok" or not math.isclose(new, old, rel_tol=_ROUNDING):
                    raise RunError(
                        f"{fault}. Trained again, trial {number} has a validation loss of {new} and"
                        f" not {old}. Put its weights back, or start again in another folder."
                    )
                self._give_weights(number, own[number].params if number in own else None, hosts)
                if folder is not None:
                    models.write(
                        folder.leader(number), self.trials[number].require_model().stored()
                    )

    def _give_weights(self, number: int, params: PyTree | None, hosts: Hosts) -> None:
        """To a trial on every host, from the one that has them."""
        trial = self.trials[number]
        if hosts.count > 1:
            own = params and trial.with_weights(params).require_model().stored()
            sent = b"".join(hosts.gather(arrays.encode(own) if own else b""))
            weights = models.weights_of(arrays.decode(sent, f"Trial {number}"), 0)
            params = descriptions.shaped(weights, trial.family.shapes(trial.spec))
        self.trials[number] = trial.with_weights(params, number)

    def _particle(self, point: Point, number: int) -> Particle:
        """A trial that is on record keeps the seed that it had."""
        recorded = self.records[number]["hyperparameters"] if number < len(self.records) else {}
        seed = recorded.get("seed", (int(self._settings["seed"]) + number) % 2**31)
        return self._space.particle(point).replace(seed=seed)

    def _record(self, trial: Trial, point: Point, number: int) -> TrialRecord:
        """A cell, wiring or function is stored as its place in the space's options."""
        record = dict(to_record(trial, number, number // self._design.particles))
        places = {
            name: choice.options.index(point[name])
            for name, choice in self._space.dimensions.items()
            if isinstance(choice, Choice) and label(point[name]) is not point[name]
        }
        record |= {"options": places} if places else {}
        if self._objective is not None:
            judged = {
                name: point[name] for name in point if name in self._objective.hyperparameters
            }
            record["hyperparameters"] = cast(dict, record["hyperparameters"]) | judged
            record |= self._objective.judge(trial, point)
            if not math.isfinite(cast(float, record["objective"] or 0)):
                record["objective"] = None
        return self._scored(cast(TrialRecord, record))

    def _scored(self, record: TrialRecord) -> TrialRecord:
        """With the validation metric or loss as its objective, unless there is an `Objective`."""
        if self._objective is None and record["val_loss"] is not None:
            metric, value = self._budget.metric, cast(float, record.get("val_metric"))
            record["objective"] = metric.to_minimize(value) if metric else record["val_loss"]
        return record

    def _take(self, records: Sequence[TrialRecord]) -> None:
        """A trial is made from its record, so it is the same whether it was trained or read."""
        vars(self).pop("model", None)
        for record in map(self._scored, records):
            self.records.append(record)
            particle = self._particle(self._point(record), record["trial"])
            context = self._swarm.context(particle, self._budget)
            spec, given = particle.spec(*self._swarm.sizes), particle.hyperparameters
            self.trials.append(
                from_record(record, given, family=particle.family, spec=spec, **context)
            )

    def _point(self, record: TrialRecord) -> Point:
        dimensions: Mapping[str, Any] = self._space.dimensions
        live = {name: dimensions[name].options[i] for name, i in record.get("options", {}).items()}
        return self._space.point(record["hyperparameters"] | live)

    def _leaders(self) -> list[TrialRecord]:
        finished = [r for r in self.records if r["status"] == "ok" and r["objective"] is not None]
        return sorted(finished, key=_score)[: self._ensemble or MOST_MEMBERS]

    @property
    def _figure(self) -> str:
        """What a record's `objective` is."""
        if self._objective is not None:
            return self._objective.name
        if (metric := self._budget.metric) is None:
            return "validation loss"
        return f"{'minus the ' * metric.maximize}validation {metric.name}"

    def _standing(self, latest: Sequence[TrialRecord]) -> str:
        parts = ["no winner yet"]
        if leaders := self._leaders():
            name, value = self._figure, cast(float, leaders[0]["objective"])
            if name.startswith("minus the "):
                name, value = name.removeprefix("minus the "), -value
            parts = [f"best {name} {value:.5g} (trial {leaders[0]['trial']})"]
        for status, text in {"pruned": "pruned to save time", "too_large": "too large"}.items():
            if count := sum(record["status"] == status for record in latest):
                parts.append(f"{count} {text}")
        return "; ".join(parts)


def _score(record: TrialRecord) -> Any:
    """Lower is better. The loss breaks the objective's ties."""
    return None if record["objective"] is None else (record["objective"], record["val_loss"])
