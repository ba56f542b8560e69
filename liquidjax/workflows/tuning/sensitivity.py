"""Which hyperparameters mattered around a run's winner."""

import dataclasses
import math
from collections.abc import Collection, Sequence

from liquidjax.market.scoring.backtest import SignalThresholds
from liquidjax.report.progress import Display
from liquidjax.runs.folder import Record, RunFolder
from liquidjax.search import Dimension
from liquidjax.swarm import Trial
from liquidjax.swarm.diagnostics import sweeps
from liquidjax.swarm.diagnostics.influence import Sensitivity
from liquidjax.swarm.particle import Particle
from liquidjax.workflows.settings import THRESHOLDS, Settings, as_space
from liquidjax.workflows.tuning.recorded_bars import Data, recorded_bars
from liquidjax.workflows.tuning.reporting import write_report
from liquidjax.workflows.tuning.study import Study, as_particle


@dataclasses.dataclass(frozen=True)
class Trader(Particle):
    """A network with its thresholds, which move the Sharpe objective and need no training."""

    signal_low_bps: float = 0.0
    signal_high_bps: float = 0.0

    @property
    def network(self) -> Particle:
        return Particle(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Particle)})


def analyse(
    folder: RunFolder,
    data: Data,
    *,
    leave_out: Collection[str],
    seeds: int,
    points: int,
    change: float,
    epochs: int | None,
    progress: bool,
) -> Sensitivity:
    """Scores twins and sweeps just as the search scored its trials, and saves the result."""
    sweeps.check_design(seeds, points, change)
    folder.require_summary()
    stored = folder.require_config()
    settings = Settings.parse(stored["config"])
    budget = settings.budget
    budget = budget if epochs is None else dataclasses.replace(budget, epochs=epochs)
    bars = recorded_bars(stored["data"], data)
    study = Study(bars, settings.splits(len(bars)), settings)
    swarm, by_sharpe = study.swarm(settings.plan()), settings["search.objective"] == "sharpe"
    trained: dict[Particle, Trial] = {}

    def measure(traders: Sequence[Trader]) -> list[float | None]:
        networks = list(dict.fromkeys(trader.network for trader in traders))
        display.say(f"Training {len(networks)} networks around trial {best['trial']} on {bars}.")
        if len(networks) > 2 * summary["trials"]:
            display.say("That is more than the run trained; --epochs and --leave-out shorten it.")
        trials = swarm.evaluate(networks, budget, lambda p: display.update(*p))
        trained.update(zip(networks, trials.values(), strict=True))
        display.finish_step()
        found = sweeps.losses_of(list(trained.values()), centre.network)
        losses = dict(zip(trained, found, strict=True))
        if not by_sharpe:
            return [losses[trader.network] for trader in traders]
        return [_objective(study, trained[t.network], losses[t.network], t) for t in traders]

    with folder.locked(), Display(1, visible=progress) as display:
        summary = folder.require_summary()  # Again, now that no extension can change it.
        best = summary["best"]
        centre = _trader(best["hyperparameters"] | settings.unsearched, settings["seed"])
        thresholds = {name: _around(getattr(centre, name)) for name in THRESHOLDS if by_sharpe}
        ranges = _searched_ranges(stored, by_sharpe)
        space = sweeps.dimensions(swarm, centre, ranges, leave_out, thresholds)
        figure = "Sharpe objective" if by_sharpe else "loss"
        result = sweeps.experiment(measure, centre, space, seeds, points, change, figure)
        result = dataclasses.replace(result, trials=len(trained))
        folder.write_sensitivity(
            {"trial": best["trial"], "epochs": budget.epochs, **result.to_json()}
        )
        write_report(folder.path)
    return result


def _trader(point: Record, seed: int) -> Trader:
    thresholds = {name: point[name] for name in THRESHOLDS if name in point}
    return Trader(**dataclasses.asdict(as_particle(point, seed)), **thresholds)


def _around(threshold: float) -> Dimension:
    return Dimension(threshold / 2, 2 * threshold)


def _searched_ranges(stored: Record, with_thresholds: bool) -> dict[str, Dimension]:
    """A dimension that a search fixed stays out, unless it is the learning rate."""
    if stored["command"] != "tune":
        return {}
    return {
        name: range_
        for name, range_ in as_space(stored["ranges"]).items()
        if with_thresholds or name not in THRESHOLDS
        if not (name == "learning_rate" and range_.is_fixed)
    }


def _objective(study: Study, trial: Trial, loss: float | None, trader: Trader) -> float | None:
    if loss is None or math.isnan(loss) or trial.outputs is None:
        return loss
    forecast = study.dataset.forecasts(study.validation, trial.outputs, study.rows)
    thresholds = SignalThresholds(*sorted(getattr(trader, name) for name in THRESHOLDS))
    return study.backtester.trade(forecast, thresholds).objective
