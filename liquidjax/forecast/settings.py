"""What a config asks of the swarm and of the market."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from liquidjax import config, optim
from liquidjax.errors import ConfigError, DataError
from liquidjax.hyperparameters import HYPERPARAMETERS, Range, ordered_pairs
from liquidjax.market import Bars
from liquidjax.market.bars import plain_name
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.splits import Splits, purged_splits
from liquidjax.market.times import to_time
from liquidjax.search import Dimension
from liquidjax.networks import BUILT_IN, CfC, Family
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import Budget, Plan

THRESHOLDS = ("signal_low_bps", "signal_high_bps")
BARS_PER_EPOCH = 2**16


@dataclasses.dataclass(frozen=True)
class Settings(config.Sections):
    def __post_init__(self) -> None:
        """Each key has been checked by itself. These are the rules between keys."""
        self.monitor_of(())
        self._check_target()
        for low, high in ordered_pairs(self.family.hyperparameters):
            for section, least, most in (
                ("space", self.space[low][0], self.space[high][1]),
                ("hyperparameters", self.hyperparameters[low], self.hyperparameters[high]),
            ):
                if least > most:
                    raise ConfigError(
                        f"{section}.{low} ({least}) is above {section}.{high} ({most})."
                    )

    def _check_target(self) -> None:
        column = self.target.column
        if column is not None and self.target.kind != "return":
            raise ConfigError(f"Set target.column or target.kind={self.target.kind}, not both.")
        if column is not None and plain_name(column) in map(plain_name, self.features.columns):
            raise ConfigError(f"{column!r} is target.column, so it cannot be in features.columns.")
        trading = [f"backtest.{name}" for name in self.rules.beyond_cost()]
        trading += ["search.objective=sharpe"] * (self.search.objective == "sharpe")
        if trading and not self.is_traded:
            subject = "volatility" if column is None else "target.column"
            raise ConfigError(f"{trading[0]} needs a forecast of returns: {subject} is not traded.")

    @classmethod
    def of_run(cls, stored: Mapping[str, Any]) -> Self:
        """From the content of a run's `config.json`."""
        return cls.parse(config.flatten_stored(stored["config"]))

    @property
    def family(self) -> Family:
        form = {name: value for name, value in vars(self.model).items() if name != "cell"}
        if self.model.cell == CfC.name:
            return CfC(**form)
        for name, value in form.items():
            row = config.ROWS[f"model.{name}"]
            if value not in (row.default, row.before):
                raise ConfigError(f"model.{name} is the CfC's; the {self.model.cell} has none.")
        return BUILT_IN[self.model.cell]

    @property
    def is_traded(self) -> bool:
        return self.target.kind == "return" and self.target.column is None

    @property
    def rules(self) -> Rules:
        return Rules(**vars(self.backtest))

    @property
    def budget(self) -> Budget:
        train = self.train
        windows = train.windows_per_epoch or max(1, BARS_PER_EPOCH // train.sequence_length)
        decay = functools.partial(_cosine, train.epochs) if train.schedule == "cosine" else None
        return Budget(train.epochs, train.patience, windows, schedule=decay)

    def particle(self, point: Mapping[str, float], trial: int = 0) -> Particle:
        """The network at a point of the space, with the hyperparameters that every trial shares."""
        own = {name: point[name] for name in point if name not in THRESHOLDS}
        shared = {name: v for name, v in vars(self.train).items() if name in HYPERPARAMETERS}
        seed = (self.seed + trial * self.search.own_seeds) % 2**31
        return Particle.parse(shared | own, self.family, seed)

    def monitor_of(self, usual_metrics: Collection[str]) -> optim.Monitor:
        own, names = self.monitor, [field.name for field in dataclasses.fields(optim.Thresholds)]
        try:
            thresholds = optim.Thresholds(**{name: getattr(own, name) for name in names})
        except ConfigError as error:  # Its message starts with the name.
            raise ConfigError(f"monitor.{error}") from error
        metrics = usual_metrics if own.metrics is None else own.metrics
        return optim.Monitor(own.window, metrics, thresholds)

    def splits(self, bars: Bars) -> Splits:
        split, count = self.split, len(bars)
        sizes = self.target.horizon, self.train.sequence_length, split.folds
        if split.holdout_from is None:
            return purged_splits(count, split.holdout, *sizes)
        try:
            first = int(bars.time.searchsorted(to_time(split.holdout_from)))
        except DataError as error:
            raise ConfigError(f"split.holdout_from: {error}") from error
        if 0 < first < count:
            with contextlib.suppress(DataError):
                return purged_splits(count, 1 - first / count, *sizes)
        side = "from then on" if count - first <= self.target.horizon + 1 else "before it"
        raise DataError(
            f"split.holdout_from is {split.holdout_from}, which leaves too few bars {side}:"
            f" {first:,} are earlier and {count - first:,} are not. There are {bars}."
        )

    def plan(self, **changes: Any) -> Plan:
        if self.swarm.backend == "auto" and self.model.cell != CfC.name:
            changes = {"backend": "jax"} | changes  # The kernel has no other cell.
        return Plan.for_this_machine(**vars(self.swarm) | changes)

    def ranges(self, fixed: bool) -> dict[str, Range]:
        """`config.space`, or if `fixed` the one point `config.hyperparameters`."""
        used = {*Particle.table(self.family), *(THRESHOLDS if self.is_traded else ())}
        used -= {*self.family.unused({})}
        if not self.search.tune_decay or self.train.optimizer != "adamw":
            used.remove("weight_decay")
        return {
            name: (value, value) if fixed else self.space[name]
            for name, value in self.hyperparameters.items()
            if name in used
        }


def _cosine(epochs: int, done: Float[np.ndarray, " steps"]) -> Float[np.ndarray, " steps"]:
    return (1 + np.cos(np.pi * done / epochs)) / 2


def as_space(ranges: Mapping[str, Any]) -> dict[str, Dimension]:
    rows = HYPERPARAMETERS.items()
    return {name: Dimension(*row.on_scale(*ranges[name])) for name, row in rows if name in ranges}
