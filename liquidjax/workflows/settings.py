"""A config, checked and turned into plain values."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from liquidjax import config as config_module
from liquidjax import optim
from liquidjax.cfc.spec import HEADS
from liquidjax.errors import ConfigError, check_choice, check_number, unknown_name
from liquidjax.market.splits import Splits, purged_splits
from liquidjax.market.targets import KINDS
from liquidjax.optim import catalog
from liquidjax.optim.monitoring.monitor import METRICS
from liquidjax.search import Dimension
from liquidjax.search.pso import NEIGHBOURHOODS
from liquidjax.swarm.training.history import Budget
from liquidjax.swarm.training.plan import LAYOUTS, PRECISIONS, Plan
from liquidjax.workflows.recipe import Recipe

Config: TypeAlias = ConfigDict | Mapping[str, Any] | None

THRESHOLDS = ("signal_low_bps", "signal_high_bps")
TIME_CONSTANTS = ("tau_min", "tau_max")
_BARS_PER_EPOCH = 2**16

_POSITIVE: dict[str, Any] = {"above": 0}
_COUNT: dict[str, Any] = {"whole": True, "at_least": 1}
_HYPERPARAMETERS: dict[str, tuple[str, dict[str, Any]]] = {  # Each one's scale and limits.
    "learning_rate": ("log", _POSITIVE),
    "hidden_size": ("integer", _COUNT),
    "backbone_depth": ("integer", _COUNT),
    "tau_min": ("log", _POSITIVE),
    "tau_max": ("log", _POSITIVE),
    "dropout": ("linear", {"at_least": 0, "below": 1}),
    "gradient_clip": ("log", _POSITIVE),
    "batch_size": ("integer", _COUNT | {"below": 2**30}),
    "signal_high_bps": ("linear", {"at_least": 0}),
    "signal_low_bps": ("linear", {"at_least": 0}),
}
SCALES = {name: scale for name, (scale, _) in _HYPERPARAMETERS.items()}
_NUMBERS: dict[str, dict[str, Any]] = {
    "seed": {"whole": True, "at_least": 0, "below": 2**31},
    "search.particles": _COUNT,
    "search.generations": _COUNT,
    "search.ensemble": _COUNT,
    "train.epochs": _COUNT,
    "train.patience": _COUNT,
    "train.sequence_length": _COUNT,
    "train.windows_per_epoch": _COUNT,
    "train.momentum": {"at_least": 0, "below": 1},
    "train.weight_decay": {"at_least": 0},
    "train.epsilon": _POSITIVE,
    "monitor.window": _COUNT,
    "monitor.log_frequency": {"whole": True, "at_least": 0},
    "sensitivity.every": _COUNT,
    "sensitivity.warm_up": {"whole": True, "at_least": 0},
    "sensitivity.window": _COUNT,
    "sensitivity.change": {"above": 0, "below": 1},
    "swarm.memory_mb": _POSITIVE,
    "target.horizon": _COUNT,
    "split.holdout": {"above": 0, "below": 1},
    "split.folds": _COUNT | {"below": 1000},
    "backtest.cost_bps": {"at_least": 0},
} | {f"hyperparameters.{name}": limits for name, (_, limits) in _HYPERPARAMETERS.items()}
_OPTIONAL = ("train.windows_per_epoch", "swarm.memory_mb")
_SWITCHES = ("search.prune", "train.sensitivity", "monitor.tensorboard")
_CHOICES = {
    "search.objective": ("loss", "sharpe"),
    "search.method": ("pso", "random"),
    "search.neighbourhood": NEIGHBOURHOODS,
    "model.mode": tuple(HEADS),
    "swarm.layout": LAYOUTS,
    "swarm.precision": PRECISIONS,
    "target.kind": KINDS,
    "train.optimizer": tuple(catalog.OPTIMIZERS),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checked values, by dotted key: `settings["target.horizon"]`."""

    values: Mapping[str, Any]

    @classmethod
    def parse(cls, config: Config) -> "Settings":
        values = config_module.flatten(config)
        for key, limits in _NUMBERS.items():
            if values[key] is not None or key not in _OPTIONAL:
                check_number(key, values[key], **limits)
        for key, choices in _CHOICES.items():
            check_choice(key, values[key], choices)
        for key in _SWITCHES:
            if not isinstance(values[key], bool):
                raise ConfigError(f"{key} must be True or False; got {values[key]!r}.")
        if values["monitor.metrics"] is not None:
            values["monitor.metrics"] = _names(values, "monitor.metrics", METRICS)
        values["sensitivity.dimensions"] = _names(
            values, "sensitivity.dimensions", catalog.DIMENSIONS
        )
        _thresholds(values)
        if values["search.objective"] == "sharpe" and values["target.kind"] != "return":
            raise ConfigError(
                "search.objective=sharpe needs target.kind=return: volatility is not traded."
            )
        for name, (_, limits) in _HYPERPARAMETERS.items():
            _check_range(f"space.{name}", values[f"space.{name}"], limits)
        for prefix, least, most in (
            ("space", values["space.tau_min"][0], values["space.tau_max"][1]),
            ("hyperparameters", *(values[f"hyperparameters.{name}"] for name in TIME_CONSTANTS)),
        ):
            if least > most:
                raise ConfigError(f"{prefix}.tau_min ({least}) is above {prefix}.tau_max ({most}).")
        Recipe.parse(values)
        return cls(values)

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    @property
    def budget(self) -> Budget:
        windows = self["train.windows_per_epoch"]
        windows = windows or max(1, _BARS_PER_EPOCH // self["train.sequence_length"])
        return Budget(self["train.epochs"], self["train.patience"], windows)

    @property
    def hyperparameters(self) -> dict[str, float]:
        return {name: self[f"hyperparameters.{name}"] for name in _HYPERPARAMETERS}

    @property
    def unsearched(self) -> dict[str, float]:
        """The optimizer's hyperparameters that every trial shares."""
        return {name: self[f"train.{name}"] for name in ("momentum", "weight_decay", "epsilon")}

    def monitor(self, usual_metrics: Collection[str]) -> optim.Monitor:
        metrics = usual_metrics if self["monitor.metrics"] is None else self["monitor.metrics"]
        return optim.Monitor(self["monitor.window"], metrics, _thresholds(self.values))

    def splits(self, bars: int) -> Splits:
        keys = ("split.holdout", "target.horizon", "train.sequence_length", "split.folds")
        return purged_splits(bars, *(self[key] for key in keys))

    def plan(self) -> Plan:
        keys = ("swarm.layout", "swarm.memory_mb", "swarm.precision")
        return Plan.for_this_machine(*(self[key] for key in keys))

    def ranges(self, fixed: bool) -> dict[str, tuple[float, float]]:
        """`config.space`, or if `fixed` the one point `config.hyperparameters`."""
        return {
            name: (value, value) if fixed else self[f"space.{name}"]
            for name, value in self.hyperparameters.items()
            if self["model.mode"] == "tau" or name not in TIME_CONSTANTS
            if self["target.kind"] == "return" or name not in THRESHOLDS
        }


def as_space(ranges: Mapping[str, Any]) -> dict[str, Dimension]:
    return {
        name: Dimension(ranges[name][0], ranges[name][1], scale)
        for name, scale in SCALES.items()
        if name in ranges
    }


def _thresholds(values: Mapping[str, Any]) -> optim.Thresholds:
    names = [field.name for field in dataclasses.fields(optim.Thresholds)]
    try:
        return optim.Thresholds(**{name: values[f"monitor.{name}"] for name in names})
    except ConfigError as error:  # Its message starts with the name.
        raise ConfigError(f"monitor.{error}") from error


def _names(values: Mapping[str, Any], key: str, known: Collection[str]) -> tuple[str, ...]:
    """A list of names, which a flag may give as `a,b`."""
    names = values[key]
    if isinstance(names, str):
        names = tuple(name.strip() for name in names.split(",") if name.strip())
    if not isinstance(names, tuple):
        raise ConfigError(f"{key} must be a list of names; got {names!r}.")
    for name in names:
        if name not in known:
            raise unknown_name(f"name in {key}:", name, known)
    return tuple(dict.fromkeys(names))


def _check_range(key: str, ends: Any, limits: dict[str, Any]) -> None:
    if not (isinstance(ends, tuple) and len(ends) == 2):
        raise ConfigError(f"{key} must be a range, (low, high); got {ends!r}.")
    for end in ends:
        check_number(f"Each end of {key}", end, **limits)
    if ends[0] > ends[1]:
        raise ConfigError(f"{key} is an impossible range: {ends[0]} is above {ends[1]}.")
