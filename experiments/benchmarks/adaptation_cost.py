"""What adapting costs and gains as new bars arrive in requests, beside a full fine-tune.

    python experiments/benchmarks/adaptation_cost.py [--config FILE] [--json FILE]

The counts are the training loop's own, and the same on every machine. The times are this machine's.
"""

import dataclasses
import itertools
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags, logging
from ml_collections import ConfigDict, config_flags

import liquidjax
from liquidjax import lora, market, swarm
from liquidjax.errors import ConfigError, DataError, check_number
from liquidjax.forecast.adapters.windows import FEWEST_ROWS, Windows
from liquidjax.forecast.forecasting import contest
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import Settings
from liquidjax.market.splits import decidable
from liquidjax.market.universe.panel import Panel
from liquidjax.report.results import shown
from liquidjax.store.atomic import write_atomically

Clock = Callable[[], float]
Record = dict[str, Any]

_SHAPE = ("activation", "hidden_size", "backbone_depth", "tau_min", "tau_max", "dropout")
_COLUMNS = {
    "window": ("window", "{}"),
    "epochs": ("epochs", "{}"),
    "skip_rate": ("skip", "{:.2f}"),
    "adaptations": ("adapts", "{}"),
    "sequences": ("sequences", "{:,}"),
    "steps": ("steps", "{:,}"),
    "positions": ("positions", "{:,}"),
    "compile_ms": ("compile ms", "{:,.0f}"),
    "ms": ("ms", "{:,.1f}"),
    "ms_per_adaptation": ("ms/adapt", "{:,.1f}"),
    "ms_per_thousand_positions": ("ms/1k pos", "{:.2f}"),
    "r2": ("R²", "{:.4f}"),
    "fine_tune_ms": ("full ms", "{:,.1f}"),
    "fine_tune_r2": ("full R²", "{:.4f}"),
}


class Outcome(NamedTuple):
    model: ForecastModel
    trials: list[swarm.Trial]  # One for each adaptation.


@dataclasses.dataclass(frozen=True)
class Service:
    """A model, and the requests that reach it, as rows of `bars`. `trial` has its weights."""

    model: ForecastModel
    trial: swarm.Trial
    bars: market.Bars
    requests: list[slice]
    fewest_bars: int

    def adapt(self, settings: Settings, skip_rate: float) -> Outcome:
        """Starts a fresh adapter, which each request continues."""
        trials: list[swarm.Trial] = []
        for train, _, keywords in self._windows(settings, skip_rate):
            start = trials[-1].adapter if trials else None
            trials.append(swarm.adapt(self.model.unscaled, train, None, start=start, **keywords))
        return self._outcome(trials)

    def fine_tune(self, settings: Settings, skip_rate: float) -> Outcome:
        """Trains every weight instead, on the same loop."""
        trials, own = [], settings.adapter
        particle = {"learning_rate": own.learning_rate[0], "batch_size": own.batch_size}
        budget = {"epochs": own.epochs, "patience": own.patience, "seed": settings.seed}
        for train, *_ in self._windows(settings, skip_rate):
            init = trials[-1] if trials else self.trial
            trials += swarm.evaluate([particle], train, None, init=init, **budget)
        return self._outcome(trials)

    def r2(self, model: ForecastModel) -> float | None:
        """On the bars after the last request's outcomes."""
        rows = decidable(self.requests[-1].stop + model.horizon + 1, len(self.bars), model.horizon)
        return contest.score_models({"model": model}, Panel.warm(self.bars, rows))["model"].figures[
            "r2"
        ]

    def _windows(self, settings: Settings, skip_rate: float) -> Iterator[Windows]:
        """Those of each request that is neither skipped nor too short."""
        for rows in self.requests[: not_skipped(len(self.requests), skip_rate)]:
            if rows.stop - rows.start >= max(self.fewest_bars, FEWEST_ROWS):
                known = self.bars[: rows.stop + self.model.horizon + 1]
                yield Windows.cut(self.model, known, settings, rows, None)

    def _outcome(self, trials: list[swarm.Trial]) -> Outcome:
        return Outcome(self.model.with_params(trials[-1].params) if trials else self.model, trials)


def not_skipped(requests: int, rate: float) -> int:
    """`requests · (1 − rate)`, with halves rounded up. A float would round 5 · (1 − 0.9) down."""
    return math.floor(requests * (1 - Fraction(str(rate))) + Fraction(1, 2))


def prepare(config: ConfigDict) -> Service:
    """Trains the model on the history, and lays the requests out after it."""
    _check(config)
    sizes = itertools.islice(itertools.cycle(config.request_bars), config.requests)
    edges = list(itertools.accumulate(sizes, initial=config.data.history_bars))
    needed = edges[-1] + config.data.later_bars
    if config.data.path is None:
        bars = market.simulate(needed, flip_at=edges[0], seed=config.seed).bars
    elif len(bars := market.read_bars(config.data.path, config.data.symbol)[-needed:]) < needed:
        raise DataError(f"These settings need {needed:,} bars, and there are {bars}.")
    untraded = {"signal_low_bps": 0.0, "signal_high_bps": 0.0}  # Only forecasts are scored here.
    own = {
        "seed": config.seed,
        "hyperparameters": config.model.to_dict() | untraded,
        "train.epochs": config.model_epochs,
    }
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(liquidjax.train(bars[: edges[0]], own, folder, progress=False))
    requests = [slice(*pair) for pair in itertools.pairwise(edges)]
    [network], blank = model.networks, np.zeros((1, 1, len(model.inputs.names)))
    shape = {name: getattr(network.spec, name) for name in _SHAPE}
    data = swarm.Sequences(blank, blank[..., :1])
    [trial] = swarm.evaluate([shape], data, None, epochs=1, scale=False)
    return Service(model, trial.with_weights(network.params), bars, requests, config.fewest_bars)


def measure(service: Service, config: ConfigDict, clock: Clock = time.perf_counter) -> Record:
    weights, own = service.model.params, _settings(config).adapter
    adapter = lora.init(jax.random.key(0), weights, own.rank[0], targets=own.patterns)
    parameters, trainable = _size(weights), _size(adapter)
    grid = itertools.product(config.grid.window, config.grid.epochs, config.grid.skip_rate)
    return {
        "config": config.to_dict(),
        "parameters": parameters,
        "trainable": trainable,
        "trainable_share": trainable / parameters,
        "frozen_r2": service.r2(service.model),
        "points": [_point(service, config, clock, *point) for point in grid],
    }


def table(found: Record) -> str:
    config = found["config"]
    cells = [
        [label, *(shown(point[name], form) for point in found["points"])]
        for name, (label, form) in _COLUMNS.items()
    ]
    columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    header = (
        f"Model: {found['parameters']:,} parameters. Adapter: rank {config['adapter']['rank']} on"
        f" {config['adapter']['targets']}, {found['trainable']:,} trainable"
        f" ({found['trainable_share']:.1%}).\n{config['requests']} requests. R² is on later bars,"
        f" where the frozen model's is {shown(found['frozen_r2'], '{:.4f}')}."
        ' "full" is a full fine-tune.\n'
    )
    return "\n".join([header, *map("  ".join, zip(*columns, strict=True))])


def _point(
    service: Service, config: ConfigDict, clock: Clock, window: int, epochs: int, skip_rate: float
) -> Record:
    settings = _settings(config, window=window, epochs=epochs, patience=epochs)
    rival = Settings.parse(settings.values | {"adapter.learning_rate": config.fine_tune_rate})
    ours, ms, compile_ms = _timed(lambda: service.adapt(settings, skip_rate), config.repeats, clock)
    full, full_ms, _ = _timed(lambda: service.fine_tune(rival, skip_rate), config.repeats, clock)
    names, adaptations = ("sequences", "steps", "positions"), len(ours.trials)
    counts = {name: sum(getattr(trial.work, name) for trial in ours.trials) for name in names}
    return {
        "window": window,
        "epochs": epochs,
        "skip_rate": skip_rate,
        "adaptations": adaptations,
        **counts,
        "compile_ms": compile_ms,
        "ms": ms,
        "ms_per_adaptation": ms / adaptations if adaptations else None,
        "ms_per_thousand_positions": 1000 * ms / counts["positions"] if adaptations else None,
        "r2": service.r2(ours.model),
        "fine_tune_ms": full_ms,
        "fine_tune_r2": service.r2(full.model),
    }


def _timed(work: Callable[[], Outcome], repeats: int, clock: Clock) -> tuple[Outcome, float, float]:
    """The quickest pass's ms, and how many more the warm-up took, which went on compiling."""
    passes = []
    for _ in range(1 + repeats):
        began = clock()
        outcome = work()
        passes.append(1000 * (clock() - began))
    quickest = min(passes[1:])
    return outcome, quickest, max(0.0, passes[0] - quickest)


def _settings(config: ConfigDict, **point: int) -> Settings:
    own = {"seed": config.seed, "adapter": config.adapter.to_dict() | point}
    return Settings.parse(own)


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _check(config: ConfigDict) -> None:
    for name in ("requests", "repeats"):
        check_number(name, config[name], whole=True, at_least=1)
    check_number("data.later_bars", config.data.later_bars, whole=True, at_least=30)
    for size in config.request_bars or [None]:
        check_number("Each of request_bars", size, whole=True, at_least=0)
    for window, epochs in itertools.product(config.grid.window, config.grid.epochs):
        _settings(config, window=window, epochs=epochs)
    if not all(0 <= rate <= 1 for rate in config.grid.skip_rate):
        raise ConfigError(f"Each skip rate must be from 0 to 1; got {config.grid.skip_rate}.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    found = measure(prepare(flags.FLAGS.config), flags.FLAGS.config)
    print(table(found))
    if flags.FLAGS.json:
        text = json.dumps(found, indent=2, allow_nan=False)
        write_atomically(Path(flags.FLAGS.json).expanduser(), [text.encode()])


if __name__ == "__main__":
    default = Path(__file__).parents[2] / "configs/benchmarks/adaptation_cost.py"
    config_flags.DEFINE_config_file("config", str(default), "The grid, the model and the data.")
    flags.DEFINE_string("json", None, "Where to write the results as JSON too.")
    try:
        app.run(main)
    except liquidjax.LiquidJaxError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
