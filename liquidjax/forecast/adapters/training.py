"""Trains adapters for a model on the swarm's loop, every rank and rate in one batch."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax import lora
from liquidjax.config import AdapterSettings
from liquidjax.errors import ConfigError, DivergenceError, RunError
from liquidjax.lora.adapter import Adapter, pad, trim
from liquidjax.market import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.swarm import Sequences
from liquidjax.networks import CfC, Family, PaddedNetwork, Spec
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Batch
from liquidjax.swarm.training import Budget, History, Job, Observer, Trainer, loop
from liquidjax.forecast.dataset import Dataset, burn_in
from liquidjax.forecast.forecasting import adapted
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import BARS_PER_EPOCH, Settings

FEWEST_ROWS = 2  # A shorter tail is not worth a window.
_TILE = 16
_FEWEST_PADDED_BARS = 1024


class AdapterData(NamedTuple):
    """The windows to learn from, and any that choose the epoch, the rank and the rate.

    Both are padded with empty windows to one of a few sizes, so that next week's bars find this
    week's program in the compilation cache. `portion` tells the loop which to train on.
    """

    train: Sequences
    validation: Sequences | None
    portion: loop.Portion
    window: int

    @classmethod
    def cut(
        cls,
        model: ForecastModel,
        bars: Bars,
        settings: Settings,
        train: slice,
        validation: slice | None = None,
    ) -> "AdapterData":
        """From the rows `train` and `validation` of `bars`, scaled as the model's were."""
        window = _window(model, settings.adapter)
        skipped = max(0, train.start - burn_in(window) - WARM_UP)
        bars = bars[skipped:]
        features = model.inputs.compute(bars)
        dataset = Dataset.scaled(bars, model.inputs, features, model.scaler, model.target, window)

        def windows(rows: slice, size: int) -> Sequences:
            return _windows(dataset, rows.start - skipped, rows.stop - skipped, size)

        count, size = _count_windows(train, window), max(1, _FEWEST_PADDED_BARS // window)
        while count > 4 * size or (validation and _count_windows(validation, window) > size):
            size *= 4 if size * window < BARS_PER_EPOCH else 2  # Memory matters more by then.
        held_out = validation and windows(validation, size)
        every = np.arange(len(held_out or ()), dtype=np.int32)
        portion = loop.Portion._make([np.int32(0), np.int32(0), np.int32(count), every])
        return cls(windows(train, 4 * size), held_out, portion, window)


class Candidate(NamedTuple):
    """One start, trained at one rate. `trained` is its best epoch's."""

    trained: PyTree
    learning_rate: float
    history: History

    @property
    def val_loss(self) -> float | None:
        best = self.history.best_epoch
        return self.history.val_losses[best - 1] if best else None


class Start(NamedTuple):
    """What sets one member apart: its first weights, and for an adapter each target's `s`."""

    params: PyTree
    scales: dict[str, float] | None = None


@dataclasses.dataclass(frozen=True)
class Forecast:
    """For the loop: the squared error of the networks' mean output.

    It trains an adapter or, from a start without scales, every weight. `W + s A B` is formed once
    for a tile of windows, which costs less than two more products at each of their steps.
    """

    family: Family
    specs: tuple[Spec, ...]

    def init(self, key: PRNGKeyArray, start: Start) -> PyTree:
        return _widened(start.params)

    def loss(
        self, params: PyTree, frozen: PyTree, start: Start, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, ""], None]:
        def outputs(spec: Spec, own: PyTree) -> Any:
            alone = PaddedNetwork(self.family, spec, keeps_outputs=True)
            return alone.loss(own, None, self.family.traced(spec, [spec])[0], batch, keys)[1]

        weights = params if start.scales is None else _widened(frozen)
        for path, scale in (start.scales or {}).items():
            weights = lora.apply(weights, {path: params[path]}, scale)
        mean = jnp.stack(list(map(outputs, self.specs, adapted.by_network(weights)))).mean(axis=0)
        return (batch.weight * (mean[..., 0].T - batch.y[..., 0]) ** 2).sum(), None


def new_adapters(model: ForecastModel, settings: Settings) -> list[Adapter]:
    """One of each rank."""
    leaves, tree = jax.tree.flatten(adapted.weights(model))
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    widest = _draw(
        settings.seed, tree, shapes, max(settings.adapter.rank), tuple(settings.adapter.patterns)
    )
    widest = jax.device_get(widest)
    return [trim(widest, rank, settings.adapter.alpha or rank) for rank in settings.adapter.rank]


def train_adapters(
    model: ForecastModel,
    starts: Sequence[Adapter],
    data: AdapterData,
    settings: Settings,
    observe: Observer | None = None,
) -> list[Candidate]:
    """Trains each of `starts`, which must have the same targets, at each of the rates."""
    envelope = max(factors.rank for start in starts for factors in start.values())
    padded = [
        Start(pad(start, envelope), {path: f.scale for path, f in start.items()})
        for start in starts
    ]
    candidates = _train(model, padded, data, settings, observe)
    origins = (start for start in starts for _ in settings.adapter.learning_rate)
    return [
        candidate._replace(trained=_like(start, candidate.trained))
        for start, candidate in zip(origins, candidates, strict=True)
    ]


def fine_tune(model: ForecastModel, data: AdapterData, settings: Settings) -> list[Candidate]:
    """Trains every weight instead, which is what an adapter has to be measured against."""
    return _train(model, [Start(adapted.weights(model))], data, settings)


def best(candidates: Sequence[Candidate]) -> Candidate:
    trained = [candidate for candidate in candidates if candidate.val_loss is not None]
    if not trained:
        raise DivergenceError(
            "Adapting diverged, so nothing was saved. Lower adapter.learning_rate."
        )
    return min(trained, key=lambda candidate: candidate.val_loss or 0.0)


def _train(
    model: ForecastModel,
    starts: Sequence[Start],
    data: AdapterData,
    settings: Settings,
    observe: Observer | None = None,
) -> list[Candidate]:
    pairs = list(itertools.product(starts, settings.adapter.learning_rate))
    particle = Particle.parse({"batch_size": settings.adapter.batch_size}, CfC(), settings.seed)
    members = [
        particle.replace(learning_rate=rate).member(start, data.portion) for start, rate in pairs
    ]
    specs = tuple(network.spec for network in model.networks)
    forecast = Forecast(model.networks[0].family, specs)
    job = Job(forecast, min(settings.adapter.batch_size, _TILE), members)
    budget = Budget(
        settings.adapter.epochs, settings.adapter.patience, max(1, BARS_PER_EPOCH // data.window)
    )
    trainer = Trainer(data.train, data.validation, adapted.weights(model))
    [histories] = trainer.run([job], budget, observe)
    if histories is None:
        raise RunError(
            "Adapting ran out of memory. Try fewer ranks and rates at once, or a smaller"
            " adapter.window or adapter.batch_size."
        )
    return [
        Candidate(history.params, rate, history)
        for (_, rate), history in zip(pairs, histories, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _draw(seed: int, tree: Any, shapes: tuple, rank: int, patterns: tuple[str, ...]) -> Adapter:
    """One program, where `lora.init` alone would compile a dozen."""
    return lora.init(jax.random.key(seed), jax.tree.unflatten(tree, shapes), rank, targets=patterns)


def _widened(tree: PyTree) -> PyTree:
    """The loop works in JAX's default float, which need not be the one that was stored."""
    return jax.tree.map(lambda leaf: leaf.astype(float), tree)


def _like(start: Adapter, padded: Adapter) -> Adapter:
    """The trained factors at each target's own rank, and with its own settings."""
    return {
        path: dataclasses.replace(
            f,
            a=padded[path].a[:, : f.rank].astype(f.a.dtype),
            b=padded[path].b[: f.rank].astype(f.b.dtype),
        )
        for path, f in start.items()
    }


def _window(model: ForecastModel, adapter: AdapterSettings) -> int:
    window = adapter.window or model.sequence_length
    if (window == 1) != (model.sequence_length == 1):
        has = "no memory" if model.sequence_length == 1 else "a memory, which one bar cannot train"
        raise ConfigError(f"adapter.window is {window}, but the model has {has}. Leave it unset.")
    return window


def _count_windows(rows: slice, window: int) -> int:
    whole, tail = divmod(rows.stop - rows.start, window)
    return whole + (tail >= FEWEST_ROWS)


def _windows(dataset: Dataset, start: int, stop: int, size: int) -> Sequences:
    """`size` windows that meet end to end, each warmed up on the unscored bars before it."""
    window = dataset.length
    count = _count_windows(slice(start, stop), window)
    stop = min(stop, start + count * window)
    firsts = start + window * np.arange(size)
    steps = np.arange(-burn_in(window), window)
    rows = firsts[:, None] + steps
    exists = (rows >= WARM_UP) & (rows < stop)
    rows = rows.clip(WARM_UP, stop - 1)
    x, y, dt = dataset.x[rows], dataset.y[rows, None], dataset.dt[rows]
    return Sequences(x, y, dt, mask=exists, weight=exists & (steps >= 0) & ~np.isnan(y[..., 0]))
