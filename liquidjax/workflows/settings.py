"""What a config asks of the swarm and of the market."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Self

from liquidjax import config, optim
from liquidjax.errors import ConfigError
from liquidjax.hyperparameters import HYPERPARAMETERS, Range, ordered_pairs
from liquidjax.market.splits import Splits, purged_splits
from liquidjax.search import Dimension
from liquidjax.swarm.models import CfC
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import Budget, Plan

THRESHOLDS = ("signal_low_bps", "signal_high_bps")
BARS_PER_EPOCH = 2**16


@dataclasses.dataclass(frozen=True)
class Settings(config.Sections):
    def __post_init__(self) -> None:
        """Each key has been checked by itself. These are the rules between keys."""
        self.monitor_of(())
        if self.search.objective == "sharpe" and self.target.kind != "return":
            raise ConfigError(
                "search.objective=sharpe needs target.kind=return: volatility is not traded."
            )
        for low, high in ordered_pairs(self.family.hyperparameters):
            for section, least, most in (
                ("space", self.space[low][0], self.space[high][1]),
                ("hyperparameters", self.hyperparameters[low], self.hyperparameters[high]),
            ):
                if least > most:
                    raise ConfigError(
                        f"{section}.{low} ({least}) is above {section}.{high} ({most})."
                    )

    @classmethod
    def of_run(cls, stored: Mapping[str, Any]) -> Self:
        """From the content of a run's `config.json`."""
        return cls.parse(config.flatten_stored(stored["config"]))

    @property
    def family(self) -> CfC:
        return CfC(self.model.mode)

    @property
    def budget(self) -> Budget:
        train = self.train
        windows = train.windows_per_epoch or max(1, BARS_PER_EPOCH // train.sequence_length)
        return Budget(train.epochs, train.patience, windows)

    def particle(self, point: Mapping[str, float]) -> Particle:
        """The network at a point of the space, with the hyperparameters that every trial shares."""
        own = {name: point[name] for name in point if name not in THRESHOLDS}
        shared = {name: v for name, v in vars(self.train).items() if name in HYPERPARAMETERS}
        return Particle.parse(own | shared, self.family, self.seed)

    def monitor_of(self, usual_metrics: Collection[str]) -> optim.Monitor:
        own, names = self.monitor, [field.name for field in dataclasses.fields(optim.Thresholds)]
        try:
            thresholds = optim.Thresholds(**{name: getattr(own, name) for name in names})
        except ConfigError as error:  # Its message starts with the name.
            raise ConfigError(f"monitor.{error}") from error
        metrics = usual_metrics if own.metrics is None else own.metrics
        return optim.Monitor(own.window, metrics, thresholds)

    def splits(self, bars: int) -> Splits:
        length, split = self.train.sequence_length, self.split
        return purged_splits(bars, split.holdout, self.target.horizon, length, split.folds)

    def plan(self, **changes: Any) -> Plan:
        return Plan.for_this_machine(**vars(self.swarm) | changes)

    def ranges(self, fixed: bool) -> dict[str, Range]:
        """`config.space`, or if `fixed` the one point `config.hyperparameters`."""
        unused = [*self.family.unused({}), *(() if self.target.kind == "return" else THRESHOLDS)]
        return {
            name: (value, value) if fixed else self.space[name]
            for name, value in self.hyperparameters.items()
            if name not in unused
        }


def as_space(ranges: Mapping[str, Any]) -> dict[str, Dimension]:
    rows = HYPERPARAMETERS.items()
    return {name: Dimension(*row.on_scale(*ranges[name])) for name, row in rows if name in ranges}
