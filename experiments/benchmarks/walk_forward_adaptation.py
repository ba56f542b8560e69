"""Frozen, head adapter, full adapter, full fine-tune and retrained: quality, time and bytes.

    python experiments/benchmarks/walk_forward_adaptation.py [--data BARS] [--out DIR]

One search gives the model. Then each method learns from a period of new bars, and is scored on the
next. It runs on a simulated change of regime and, with `--data`, on those bars too.
"""

import dataclasses
import functools
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags, logging
from matplotlib.figure import Figure
from ml_collections import ConfigDict, config_flags

import liquidjax
from liquidjax import lora, market
from liquidjax.config import flatten
from liquidjax.errors import DataError, check_number
from liquidjax.market.returns import Series
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.scoring.statistics import r_squared
from liquidjax.market.splits import decidable
from liquidjax.report.results import shown
from liquidjax.report.tables import columns, render
from liquidjax.storage.atomic import check_vacant, creating
from liquidjax.workflows.adapters import adapting
from liquidjax.workflows.adapters import training as training
from liquidjax.workflows.forecasting import adapted, inference
from liquidjax.workflows.forecasting.forecaster import load_model
from liquidjax.workflows.forecasting.model import ForecastModel
from liquidjax.workflows.settings import Settings

Record = dict[str, Any]

_COLUMNS = {
    "r2": ("R²", "{:.4f}"),
    "share_of_signal": ("of signal", "{:.0%}"),
    "ic": ("IC", "{:.3f}"),
    "sharpe": ("Sharpe", "{:.2f}"),
    "first_seconds": ("first s", "{:.1f}"),
    "seconds": ("mean s", "{:.1f}"),
    "weight_bytes": ("weights B", "{:,}"),
    "disk_bytes": ("disk B", "{:,}"),
}


@dataclasses.dataclass(frozen=True)
class Walk:
    """A finished search. Each method yields its model, and what it stored, after each period."""

    run: Path
    known: list[market.Bars]  # The bars up to each period's end.
    config: ConfigDict

    def frozen(self, outs: Iterator[Path]) -> Iterator[tuple[ForecastModel, Any]]:
        return itertools.repeat((load_model(self.run), None), len(self.known))

    def adapter(self, targets: str, outs: Iterator[Path]) -> Iterator[tuple[ForecastModel, Any]]:
        config, last = flatten(self.config.liquidjax) | {"adapter.targets": targets}, None
        for bars in self.known:
            last = liquidjax.adapt(self.run, bars, next(outs), config, adapter=last, progress=False)
            record = lora.load(last)
            yield adapted.merge(load_model(self.run), [record])[0], record.adapter

    def fine_tune(self, outs: Iterator[Path]) -> Iterator[tuple[ForecastModel, Any]]:
        """On the same bars as the adapters, and chosen in the same way."""
        rates = {"adapter.learning_rate": self.config.fine_tune_rates}
        settings = Settings.parse(flatten(self.config.liquidjax) | rates)
        model = load_model(self.run)
        first = int(self.known[0].time.searchsorted(model.cut_off, "right"))
        for bars in self.known:
            parts = adapting.split(bars, first, settings.adapter.holdout, model.horizon)
            data = training.AdapterData.cut(model, bars, settings, parts.train, parts.validation)
            weights = training.best(training.fine_tune(model, data, settings)).trained
            model, first = adapted.with_weights(model, weights), parts.holdout.start
            model.save(next(outs))
            yield model, weights

    def retrained(self, outs: Iterator[Path]) -> Iterator[tuple[ForecastModel, Any]]:
        for bars in self.known:
            recent = bars[-self.config.retrain_bars :]
            liquidjax.refit(self.run, recent, out := next(outs), progress=False)
            yield (model := load_model(out)), adapted.weights(model)

    def methods(self) -> dict[str, Callable[[Iterator[Path]], Iterator[tuple[ForecastModel, Any]]]]:
        return {
            "frozen": self.frozen,
            "head adapter": functools.partial(self.adapter, "head"),
            "full adapter": functools.partial(self.adapter, "cell"),
            "full fine-tune": self.fine_tune,
            "retrained": self.retrained,
        }


def walk_forward(
    bars: market.Bars,
    config: ConfigDict,
    signal: Series | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> Record:
    """The last `updates + 1` periods are new. `signal` is the best possible forecast, if known."""
    edges = _edges(bars, config)
    with tempfile.TemporaryDirectory() as folder:
        began = clock()
        run = liquidjax.tune(
            bars[: edges[0]], config.liquidjax, Path(folder, "run"), progress=False
        )
        seconds, frozen = clock() - began, load_model(run)
        periods = [slice(*pair) for pair in itertools.pairwise(edges[1:])]
        periods[-1] = decidable(edges[-2], edges[-1], frozen.horizon)
        walk, methods = Walk(run.path, [bars[:end] for end in edges[1:-1]], config), {}
        for name, method in walk.methods().items():
            print(f"{bars.symbol}: {name}", file=sys.stderr, flush=True)
            outs = [Path(folder, f"{name} {i}") for i in range(config.updates)]
            updates = list(_timed(method(iter(outs)), clock))
            models, stored, times = zip(*updates, strict=True)
            methods[name] = _quality(models, bars, periods) | {
                "first_seconds": times[0],
                "seconds": float(np.mean(times)),
                "weight_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(stored[-1])),
                "disk_bytes": sum(f.stat().st_size for f in outs[-1].rglob("*") if f.is_file()),
            }
    true = _true_r2(frozen, bars, slice(periods[0].start, periods[-1].stop), signal)
    for figures in methods.values():
        figures["share_of_signal"] = true and figures["r2"] / true
    return {
        "bars": str(bars),
        "search_seconds": seconds,
        "signal_r2": true,
        "signal_r2_by_period": [_true_r2(frozen, bars, rows, signal) for rows in periods],
        "methods": methods,
    }


def table(found: Record) -> str:
    rows = [
        (method, *(shown(figures[name], form) for name, (_, form) in _COLUMNS.items()))
        for method, figures in found["methods"].items()
    ]
    return render(
        f"{found['bars']}.",
        f"The search took {found['search_seconds']:.0f} s. Times and bytes are for one update,"
        " with any compiling.",
        columns([("", *(label for label, _ in _COLUMNS.values())), *rows]),
    )


def plot(markets: Mapping[str, Record]) -> Figure:
    figure = Figure(figsize=(5.5 * len(markets), 3.8), layout="constrained")
    panels = figure.subplots(1, len(markets), squeeze=False)[0]
    for axes, (title, found) in zip(panels, markets.items(), strict=True):
        updates = range(1, len(found["signal_r2_by_period"]) + 1)
        for method, figures in found["methods"].items():
            axes.plot(updates, figures["r2_by_period"], marker="o", label=method)
        if found["signal_r2"] is not None:
            axes.plot(updates, found["signal_r2_by_period"], "k:", label="true signal")
        axes.axhline(0, color="grey", linewidth=0.5)
        axes.set(title=title, xlabel="updates", ylabel="R² on the next period", xticks=updates)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _edges(bars: market.Bars, config: ConfigDict) -> list[int]:
    for name in ("updates", "period_bars", "retrain_bars"):
        check_number(name, config[name], whole=True, at_least=1)
    if (new := (config.updates + 1) * config.period_bars) >= len(bars):
        raise DataError(f"The periods take {new:,} bars, and there are {bars}. Shorten them.")
    return list(range(len(bars) - new, len(bars) + 1, config.period_bars))


def _timed(updates: Iterator[tuple], clock: Callable[[], float]) -> Iterator[tuple]:
    began = clock()
    for update in updates:
        yield (*update, clock() - began)
        began = clock()


def _quality(models: tuple[ForecastModel, ...], bars: market.Bars, periods: list[slice]) -> Record:
    """Each model's decisions in its own period, scored apart and as one series."""

    def score(rows: slice, forecast: Series, position: Series) -> Scorecard:
        return models[0].score(bars, rows, forecast, position)

    pairs = zip(models, periods, strict=True)
    decisions = [(rows, *inference.decide(model, bars, rows)) for model, rows in pairs]
    _, forecasts, positions = zip(*decisions, strict=True)
    span = slice(periods[0].start, periods[-1].stop)
    whole = score(span, np.concatenate(forecasts), np.concatenate(positions)).figures
    return {name: whole[name] for name in ("bars", "r2", "ic", "sharpe")} | {
        "r2_by_period": [score(*decision).figures["r2"] for decision in decisions]
    }


def _true_r2(
    model: ForecastModel, bars: market.Bars, rows: slice, signal: Series | None
) -> float | None:
    if signal is None or (model.kind, model.horizon) != ("return", 1):
        return None
    return r_squared(model.target.actual(bars)[rows], signal[rows])


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    config, out = flags.FLAGS.config, Path(flags.FLAGS.out).expanduser()
    check_vacant(out)
    own, new = config.simulated, (config.updates + 1) * config.period_bars
    simulated = market.simulate(
        own.search_bars + new, strength=own.strength, flip_at=own.search_bars, seed=own.seed
    )
    sources: dict[str, tuple] = {"A simulated change of regime": simulated}
    if flags.FLAGS.data:
        bars = market.read_bars(flags.FLAGS.data, flags.FLAGS.symbol)
        _edges(bars, config)  # Too few are refused now, not after the simulated market.
        sources[bars.symbol or "Your bars"] = (bars, None)
    else:
        print("No --data: using only the simulated market.", file=sys.stderr)
    markets = {}
    for title, (bars, signal) in sources.items():
        markets[title] = walk_forward(bars, config, signal)
        print(f"{title}\n{table(markets[title])}\n", flush=True)
    with creating(out) as folder:
        folder.mkdir()
        results = {"config": config.to_dict(), "markets": markets}
        (folder / "results.json").write_text(json.dumps(results, indent=2, allow_nan=False))
        plot(markets).savefig(folder / "walk_forward.png", dpi=120)
    print(f"Wrote results.json and walk_forward.png in {out}.")


if __name__ == "__main__":
    default = Path(__file__).parents[2] / "configs/benchmarks/walk_forward_adaptation.py"
    config_flags.DEFINE_config_file("config", str(default), "The search, periods and methods.")
    flags.DEFINE_string("data", None, "Real bars, to run after the simulated ones.")
    flags.DEFINE_string("symbol", None, "Which instrument of --data.")
    flags.DEFINE_string("out", "runs/walk-forward", "A new folder for the JSON and the plot.")
    try:
        app.run(main)
    except liquidjax.LiquidJaxError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
