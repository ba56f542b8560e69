"""What a config asks of the swarm and of the market."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from liquidjax import config, hyperparameters, optim, swarm
from liquidjax.errors import ConfigError, DataError
from liquidjax.hyperparameters import HYPERPARAMETERS, Range, ordered_pairs
from liquidjax.market import Universe
from liquidjax.market.bars import Timed, plain_name
from liquidjax.market.splits import Splits, purged_splits
from liquidjax.market.targets import TARGETS
from liquidjax.market.times import to_time
from liquidjax.search import Dimension
from liquidjax.store.records import Manifest

THRESHOLDS = ("signal_low_bps", "signal_high_bps")
BARS_PER_EPOCH = 2**16
# A universe with so many bars gains more from long epochs than from many trials, and overfits less.
_POOLED_BARS, _POOLED_BARS_PER_EPOCH = 100_000, 2**18
_POOLED = {
    "search.particles": 4,
    "space.learning_rate": (4e-3, 2e-2),
    "space.hidden_size": (24, 56),
    "space.dropout": (0.0, 0.25),
    "space.weight_decay": (0.03, 0.5),
}


@dataclasses.dataclass(frozen=True)
class Settings(config.Sections):
    """A whole config, in the terms of the swarm and of the market."""

    def __post_init__(self) -> None:
        """Each key has been checked by itself. These are the rules between keys."""
        self.monitor_of(())
        self._check_target()
        self._check_model()
        for low, high in ordered_pairs(hyperparameters.of("cfc") if self._is_cfc else {}):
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
        if column is not None and plain_name(column) in map(plain_name, self.features.columns):
            raise ConfigError(f"{column!r} is target.column, so it cannot be in features.columns.")
        trading = [f"backtest.{name}" for name in self.backtest.beyond_cost()]
        trading += ["search.objective=sharpe"] * (self.search.objective == "sharpe")
        if trading and not self.is_traded:
            subject = self.target.kind if column is None else "target.column"
            raise ConfigError(f"{trading[0]} needs a forecast of returns: {subject} is not traded.")

    def _check_model(self) -> None:
        for name, value in vars(self.model).items():
            if (
                not self._is_cfc
                and name != "cell"
                and value != config.KEYS[f"model.{name}"].default
            ):
                raise ConfigError(f"model.{name} is the CfC's; the {self.model.cell} has none.")

    @classmethod
    def of_run(cls, stored: Manifest) -> Self:
        return cls.parse(stored["config"])

    def suited_to(self, universe: Universe) -> Self:
        """With the defaults of a large universe, for the keys that the user has not chosen."""
        if len(universe) == 1 or sum(map(len, universe)) < _POOLED_BARS:
            return self
        windows = max(1, _POOLED_BARS_PER_EPOCH // self.train.sequence_length)
        suited = _POOLED | {"train.windows_per_epoch": windows}
        return self._with({key: suited[key] for key in suited if key not in self.stated})

    def with_epochs(self, epochs: int) -> Self:
        return dataclasses.replace(self, train=dataclasses.replace(self.train, epochs=epochs))

    def tries_market_wide(self, universe: Universe) -> bool:
        """Whether a search starts with those inputs. If the key is unset, it may drop them."""
        if (wanted := self.features.market_wide) and len(universe.market) < 2:
            raise ConfigError("features.market_wide needs several instruments. Give --universe.")
        return self.features.builtin and len(universe) > 1 if wanted is None else wanted

    def continuing(self, stored: Manifest | None) -> Self:
        """For going on with a run. A key that neither states keeps the value that it began with."""
        if stored is None:
            return self
        first, stated = config.flatten(stored["config"]), {*self.stated, *stored["stated"]}
        return self._with({key: value for key, value in first.items() if key not in stated})

    def _with(self, values: Mapping[str, Any]) -> Self:
        """With other values, which do not count as the user's choice."""
        return dataclasses.replace(self.parse({**self.values, **values}), stated=self.stated)

    @property
    def _is_cfc(self) -> bool:
        return self.model.cell == "cfc"

    @property
    def is_traded(self) -> bool:
        return self.target.column is None and TARGETS[self.target.kind].is_traded

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of `swarm.evaluate`."""
        train = self.train
        windows = train.windows_per_epoch or max(1, BARS_PER_EPOCH // train.sequence_length)
        decay = functools.partial(_cosine, train.epochs) if train.schedule == "cosine" else None
        found = vars(self.swarm) | {
            "seed": self.seed,
            "windows_per_epoch": windows,
            "schedule": decay,
            "scale": False,  # A market's features, targets and times are scaled already.
        }
        if self.swarm.backend == "auto" and self.model.cell == "ltc":
            found["backend"] = "jax"  # The kernel lacks this cell, so it need not be built.
        if self.target.levels:
            found["loss"] = swarm.Quantiles(*self.target.levels)
        return found | {name: getattr(train, name) for name in ("epochs", "patience", "optimizer")}

    @property
    def shared(self) -> dict[str, Any]:
        """What every trial's particle has alike."""
        train, form = (
            vars(self.train),
            vars(self.model) if self._is_cfc else {"cell": self.model.cell},
        )
        return form | {n: train[n] for n in train if n in HYPERPARAMETERS and train[n] is not None}

    def particle(self, point: Mapping[str, Any], trial: int = 0) -> dict[str, Any]:
        """The network at a point of the space, on that trial's seed."""
        own = {name: point[name] for name in point if name not in THRESHOLDS}
        return self.shared | own | {"seed": (self.seed + trial) % 2**31}

    def monitor_of(self, usual_metrics: Collection[str]) -> optim.Monitor:
        own, names = self.monitor, [field.name for field in dataclasses.fields(optim.Thresholds)]
        try:
            thresholds = optim.Thresholds(**{name: getattr(own, name) for name in names})
        except ConfigError as error:  # Its message starts with the name.
            raise ConfigError(f"monitor.{error}") from error
        metrics = usual_metrics if own.metrics is None else own.metrics
        return optim.Monitor(own.window, metrics, thresholds)

    def splits(self, bars: Timed) -> Splits:
        """Of the calendar, so that no instrument trains at a time at which another is scored."""
        split, count = self.split, len(bars.time)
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

    def ranges(self, fixed: bool) -> dict[str, Range]:
        """`config.space`, or if `fixed` the one point `config.hyperparameters`."""
        used = {*swarm.hyperparameters_of(self.shared), *(THRESHOLDS if self.is_traded else ())}
        if self.train.weight_decay is not None or self.train.optimizer != "adamw":
            used.remove("weight_decay")
        ranges = {
            name: (value, value) if fixed else self.space[name]
            for name, value in self.hyperparameters.items()
            if name in used
        }
        return ranges | (
            dict.fromkeys(THRESHOLDS, (0.0, 0.0)) if self.backtest.trades_ranks else {}
        )


def _cosine(epochs: int, done: Float[np.ndarray, " steps"]) -> Float[np.ndarray, " steps"]:
    return (1 + np.cos(np.pi * done / epochs)) / 2


def as_space(ranges: Mapping[str, Any]) -> dict[str, Dimension]:
    rows = HYPERPARAMETERS.items()
    return {name: Dimension(*row.on_scale(*ranges[name])) for name, row in rows if name in ranges}
