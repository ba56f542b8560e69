"""Adapts a run's model to the bars after its cut-off, and says whether that helped."""

import bisect
import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from liquidjax import lora, swarm
from liquidjax.config import AdapterSettings, Config
from liquidjax.errors import ConfigError, DataError, DivergenceError, RunError, keeping_warnings
from liquidjax.forecast.adapters.windows import Windows
from liquidjax.forecast.forecasting import adapted, contest, history
from liquidjax.forecast.forecasting.forecaster import model_path
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import Settings
from liquidjax.lora.adapter import Adapter
from liquidjax.lora.paths import listing, select
from liquidjax.market import Bars, Universe
from liquidjax.market.features import WARM_UP
from liquidjax.market.scoring.scorecard import explain_nulls
from liquidjax.market.scoring.verdict import SIGNIFICANCE, fewest_bars
from liquidjax.market.splits import decidable
from liquidjax.market.times import iso, to_time
from liquidjax.market.universe.members import reading_warnings
from liquidjax.market.universe.panel import Panel
from liquidjax.report.adapters import adaptation_text
from liquidjax.report.progress import Display
from liquidjax.store.atomic import check_apart, check_vacant, creating
from liquidjax.store.paths import local_path

_VALIDATION_SHARE = 0.2  # Of the new bars that are not kept back.
_FEWEST_TRAINING_ROWS, _FEWEST_VALIDATION_ROWS = 64, 16
_RIVALS = {"frozen": "the frozen model", "earlier": "the earlier adapter"}


class Adaptation:
    """What `adapt` saved. Printed, it shows the comparison. It is path-like, for `load`.

    Attributes:
        path: The adapter's folder.
        summary: The figures and the verdict, which the adapter's record keeps too.
    """

    def __init__(self, path: Path, summary: dict[str, Any]) -> None:
        self.path: Path = path
        self.summary: dict[str, Any] = summary

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return adaptation_text(self.summary)


class Parts(NamedTuple):
    """The spans of the new bars. Each part's outcomes are known before the next part begins."""

    train: slice
    validation: slice
    holdout: slice


def adapt(
    run: str | os.PathLike,
    bars: Bars | Universe,
    out: str | os.PathLike,
    config: Config = None,
    *,
    adapter: str | os.PathLike | None = None,
    symbol: str | None = None,
    start: Any = None,
    progress: bool = True,
) -> Adaptation:
    """Trains a low-rank adapter on the bars after the run's cut-off, and saves it in `out`.

    The last of those bars are kept back, and only compare the frozen model with the adapted one.

    Args:
        run: A finished run, which is left as it is.
        bars: Those up to the cut-off only warm up.
        out: A new folder.
        config: Only `seed` and the `adapter` keys are read.
        adapter: An earlier adapter to continue, on the bars after the last that it saw.
        symbol: One instrument of a universe, to give it an adapter of its own. A pooled model has
            never learnt that one by itself, so this trains on its earlier bars too.
        start: A later time from which to train.
        progress: Whether to show progress on standard error.

    Returns:
        The adapter's `.path` and `.summary`. Printed, it shows whether adapting helped.

    Examples:
        >>> newer = market.simulate(10_000).bars
        >>> adapter = liquidjax.adapt("runs/example", newer, "adapters/example")
        >>> forecaster = liquidjax.load("runs/example", adapter=adapter.path)
    """
    settings = Settings.parse(config)
    out, base = local_path(out), model_path(run)
    models = {"frozen": (model := ForecastModel.load(base))}
    bars = history.checked(model, bars, fewest=0)
    bars = bars if symbol is None else bars.only(symbol)
    inputs = (local_path(path) for path in (base, adapter, bars.source) if path is not None)
    check_apart(out, inputs)
    check_vacant(out)

    weights = model.params
    identity = lora.fingerprint(weights, local_path(run).resolve().name or "run")
    begun, latest, continues = None, model, []
    if adapter is not None:
        earlier = adapted.restore(model, adapter)
        _check_continuable(earlier.adapter, weights, settings.adapter, settings.stated)
        begun, latest = earlier.adapter, adapted.merge(model, [earlier])[0]
        models["earlier"], continues = latest, adapted.lineage(earlier)
    bars = history.checked(latest, bars, fewest=0)  # An earlier adapter may be one instrument's.
    is_own = model.is_pooled and len(bars) == 1 and adapter is None
    first = _first_new_row(latest.last_seen if is_own else latest.cut_off, latest, bars, start)
    parts = split(bars, first, settings.adapter.holdout, model.horizon)
    if is_own:
        earliest = 0 if start is None else int(bars.time.searchsorted(to_time(start)))
        parts = parts._replace(train=slice(max(earliest, WARM_UP), parts.train.stop))
    panels = {name: Panel.warm(bars, span) for name, span in parts._asdict().items()}
    if not all(panel.parts for panel in panels.values()):
        raise DataError(
            f"Too few new bars: no instrument has had the {WARM_UP} of warm-up in time."
        )
    model.target.check_known(panels.values())
    train, validation, keywords = Windows.cut(model, bars, settings, parts.train, parts.validation)
    with keeping_warnings() as warned:
        history.warn_of_members(model, bars)
        model.inputs.warn_of_gaps(panels["train"])

    with Display(1, visible=progress) as display:
        display.say(f"Adapting on {bars.recent(parts.train.start, 0)}.")
        keywords |= {"start": begun, "observe": lambda p: display.update(p.fraction, p.compiling)}
        winner = swarm.adapt(model.unscaled, train, validation, **keywords)
    if winner.status == "too_large":
        raise RunError(
            "Adapting ran out of memory. Try a smaller adapter.window or adapter.batch_size."
        )
    if winner.adapter is None:
        raise DivergenceError(
            "Adapting diverged, so nothing was saved. Lower adapter.learning_rate."
        )
    models["adapted"] = model.with_params(winner.params)
    ranks = [max(f.rank for f in begun.values())] if begun else settings.adapter.rank
    tried = itertools.product(ranks, settings.adapter.learning_rate)
    candidates = dict(zip(tried, winner.candidates, strict=True))
    described = [_describe_candidate(*choice, trial) for choice, trial in candidates.items()]
    summary = {
        "last_seen": iso(bars.time[parts.holdout.start - 1]),
        "symbol": bars.symbol,
        "continues": continues,
        "warnings": [*reading_warnings(bars), *warned],
        "parts": {name: _describe_rows(panel) for name, panel in panels.items()},
        "best": next(each for each in described if each["val_loss"] == winner.val_loss),
        "candidates": described,
        **compare(models, panels["holdout"]),
    }
    record = lora.capture(winner.adapter, weights, identity, summary)
    with creating(out) as fresh:
        lora.save(fresh, record)
    return Adaptation(out, record.metadata)


def split(bars: Universe, first: int, holdout: float, horizon: int) -> Parts:
    """Splits the bars from the row `first` on."""

    def cut(count: int) -> Parts:
        sealed = first + count - round(count * holdout)
        edge = sealed - round((sealed - first) * _VALIDATION_SHARE)
        ends = ((first, edge), (edge, sealed), (sealed, first + count))
        return Parts(*(decidable(start, stop, horizon) for start, stop in ends))

    def is_enough(count: int) -> bool:
        fewest = (_FEWEST_TRAINING_ROWS, _FEWEST_VALIDATION_ROWS, fewest_bars(horizon))
        return all(p.stop - p.start >= n for p, n in zip(cut(count), fewest, strict=True))

    if not is_enough(count := len(bars.time) - first):
        needed = bisect.bisect_left(range(2**40), True, lo=count, key=is_enough)
        raise DataError(
            f"Too few new bars: {count} from {iso(bars.time[first])} on, and adapting needs at"
            f" least {needed}. Give more, with {WARM_UP} before them to warm the features up."
        )
    return cut(count)


def _first_new_row(cut_off: np.datetime64, model: ForecastModel, bars: Universe, start: Any) -> int:
    cut_off = max(cut_off, model.last_seen)
    first = int(bars.time.searchsorted(cut_off, "right"))
    if first == len(bars.time):
        raise DataError(
            f"No bar is after the cut-off, {iso(cut_off)}. There are {bars}. Give newer ones."
        )
    history.checked(model, bars, fewest=WARM_UP + 1)
    if start is not None:
        first = max(first, int(bars.time.searchsorted(to_time(start))))
        if first == len(bars.time):
            raise DataError(f"No bar is left from {iso(to_time(start))} on. There are {bars}.")
    return max(first, WARM_UP)


def _check_continuable(
    earlier: Adapter, weights: dict[str, Any], own: AdapterSettings, stated: Collection[str]
) -> None:
    """An adapter keeps its form, so a config that asks for another is refused, not ignored."""
    forms: dict[str, tuple[set, set]] = {
        "rank": ({f.rank for f in earlier.values()}, set(own.rank)),
        "alpha": ({f.alpha for f in earlier.values()}, {own.alpha} - {None}),
        "targets": (set(earlier), set(select(weights, own.patterns))),
    }
    for name, (has, asked) in forms.items():
        fits = has <= asked if name == "rank" else has == asked  # It may have won among several.
        if f"adapter.{name}" in stated and asked and not fits:
            raise ConfigError(
                f"The adapter to continue has {name} {listing(map(str, sorted(has)))}, not"
                f" {listing(map(str, sorted(asked)))}. Leave adapter.{name} out, or start anew."
            )


def _describe_rows(panel: Panel) -> dict[str, Any]:
    return {
        "bars": len(panel),
        "first_time": iso(panel.time.min()),
        "last_time": iso(panel.time.max()),
    }


def _describe_candidate(rank: int, learning_rate: float, trial: swarm.Trial) -> dict[str, Any]:
    figures = {
        name: getattr(trial, name) for name in ("status", "val_loss", "best_epoch", "epochs")
    }
    return {"rank": rank, "learning_rate": learning_rate, **figures, **trial.work._asdict()}


def compare(models: Mapping[str, ForecastModel], panel: Panel) -> dict[str, Any]:
    """`models` are "frozen", "adapted" and, if an adapter was continued, "earlier"."""
    cards = contest.score_models(models, panel)
    ours, horizon = cards["adapted"], models["adapted"].horizon
    found = {n: contest.p_value_against(ours, cards[n], horizon) for n in _RIVALS if n in cards}
    p_values = {name: 1.0 if p is None else p for name, p in found.items()}
    return {
        "holdout": {name: card.figures for name, card in cards.items()},
        "reasons": explain_nulls(ours.figures, horizon),
        "p_values": p_values,
        "verdict": models["adapted"].unless_leaky(ours, panel.universe).verdict,
        "helped": all(p < SIGNIFICANCE for p in p_values.values()),
        "text": judge(p_values),
    }


def judge(p_values: Mapping[str, float]) -> str:
    """Says whether the adapted model beat the closer of its rivals."""
    name = max(p_values, key=p_values.__getitem__)
    rival, p = _RIVALS[name], p_values[name]
    if p >= 0.5:
        return (
            f"Adapting did not help: on the bars kept back, {rival} forecast at least as well."
            f" Keep {rival}."
        )
    if p >= SIGNIFICANCE:
        return (
            f"Adapting did not help reliably: on the bars kept back, its gain over {rival} could"
            f" be chance (p = {p:.2g})."
        )
    rivals = " and ".join(_RIVALS[name] for name in p_values)
    return (
        f"Adapting helped: on the bars kept back, it forecast better than {rivals} (p = {p:.2g})."
    )
