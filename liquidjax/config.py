"""The config: a dataclass for each section, and in it a field for each key."""

import dataclasses
import datetime
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self, TypeAlias

from ml_collections import ConfigDict, config_dict

from liquidjax import keys
from liquidjax.errors import (
    COUNT,
    NON_NEGATIVE,
    PARTICLES,
    POSITIVE,
    SHARE,
    ConfigError,
    Limits,
    unknown_name,
)
from liquidjax.hyperparameters import HYPERPARAMETERS, Range
from liquidjax.keys import Key
from liquidjax.market.scoring.rules import Rules

if typing.TYPE_CHECKING:
    from liquidjax.market.targets import Target

Config: TypeAlias = ConfigDict | Mapping[str, Any] | None

_WHOLE: Limits = {"whole": True, "at_least": 0}
_FRACTION: Limits = {"above": 0, "below": 1}
_LEVELS = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
_BARS: Limits = COUNT | {"below": 2**30}
_KEPT: Limits = COUNT | {"below": 2**24}  # Each is an array's length.


def _unsearched(name: str, help: str = "") -> Any:
    """A hyperparameter that all of a search's trials share."""
    row = HYPERPARAMETERS[name]
    return keys.key(row.default, help or f"{row.help}, for every trial", row.limits)


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    """The `search` keys: how trials are proposed, ranked and averaged."""

    particles: int = keys.key(8, "The number of trials in each generation", PARTICLES)
    generations: int = keys.free_key(10, "The number of generations", COUNT)
    objective: str = keys.key(
        "loss", "The validation figure that ranks the trials", choices=("loss", "sharpe")
    )
    method: str = keys.key(
        "guided",
        "What proposes each generation. `random` shows what the search adds",
        choices="search.methods:METHODS",
    )
    neighbourhood: str = keys.key(
        "star",
        "With `star`, each particle follows the whole swarm's best. With `ring`, it follows the"
        " best of itself and its two neighbours, which explores for longer",
        choices="search.pso:NEIGHBOURHOODS",
    )
    prune: bool = keys.key(False, "Stops trials that trail the earlier ones' median")
    halving: bool = keys.key(True, "Gives most trials only a few epochs")
    ensemble: int | None = keys.key(
        None,
        "How many of the best trials the model averages. Unset, it is up to 8, without any that is"
        " far behind the best",
        COUNT,
    )


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """The `model` keys: the form that all the networks share."""

    cell: str = keys.key(
        "cfc",
        "The cell. Only the CfC has a backbone, time constants and a mode to set",
        choices="networks:BUILT_IN",
    )
    mode: str = keys.key("tau", "Which of the CfC's equations is used", choices="cfc.spec:HEADS")
    activation: str = keys.key(
        "silu",
        "The activation of the CfC's backbone",
        choices="cfc.equations:ACTIVATIONS",
    )


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    """The `train` keys: how each trial trains."""

    epochs: int = keys.key(15, "The most epochs for which a trial trains", COUNT)
    patience: int = keys.key(10, "A trial stops after this many epochs without improvement", COUNT)
    sequence_length: int = keys.key(
        32, "The number of bars in a training window. At 1 the network has no memory", _BARS
    )
    windows_per_epoch: int | None = keys.key(
        None,
        "Caps an epoch with a seeded sample. Unset, it is 65,536 over the sequence length, and more"
        " for a universe",
        COUNT,
    )
    optimizer: str = keys.key(
        "adamw",
        "The optimizer of `tune`, `train` and `refit`. The default learning rates suit the Adam"
        " family, and `sgd` needs higher ones",
        choices="optim.optimizers:OPTIMIZERS",
    )
    momentum: float = _unsearched("momentum")
    weight_decay: float | None = keys.key(
        None,
        "AdamW's decay for every trial. Unset, it is a hyperparameter like the others",
        NON_NEGATIVE,
    )
    schedule: str = keys.key(
        "cosine",
        "With `cosine`, the learning rate falls to zero over `train.epochs`, along half a cosine",
        choices=("cosine", "constant"),
    )
    epsilon: float = _unsearched("epsilon")
    sensitivity: bool = keys.free_key(
        False, "Whether `train` measures sensitivity as it goes, as the `sensitivity` keys say"
    )


@dataclasses.dataclass(frozen=True)
class MonitorSettings:
    """The `monitor` keys: what is watched during training, and what raises a flag."""

    window: int = keys.free_key(100, "Steps over which statistics and flags are taken", _KEPT)
    metrics: tuple[str, ...] | None = keys.free_key(
        None,
        "What each step records. Unset, `train` tracks all, and `tune` the two that the flags need",
        choices="optim.monitoring.monitor:METRICS",
    )
    log_frequency: int = keys.free_key(
        10, "Steps between the summary lines of `train`, or 0 for none", _WHOLE
    )
    tensorboard: bool = keys.free_key(
        False,
        "Also writes the curves to the run's `tensorboard/`. It needs the `tensorboard` extra",
    )
    exploding: float = keys.free_key(100.0, "A gradient norm above this explodes", POSITIVE)
    vanishing: float = keys.free_key(1e-8, "A gradient norm below this vanishes", NON_NEGATIVE)
    plateau: float = keys.free_key(
        1e-3, "A loss that moves by less than this share is flat", NON_NEGATIVE
    )
    sigmas: float = keys.free_key(2.0, "So is one within this many standard errors", NON_NEGATIVE)
    oscillation: float = keys.free_key(
        0.5, "How regular a swing of the loss must be to count as oscillating", SHARE
    )
    swing: float = keys.free_key(
        1e-3, "How large a share of the loss a swing must be", NON_NEGATIVE
    )
    min_samples: int = keys.free_key(
        10, "Fewer losses neither plateau nor oscillate", COUNT | {"at_least": 4}
    )


@dataclasses.dataclass(frozen=True)
class SensitivitySettings:
    """The `sensitivity` keys: how `train` measures it as it goes."""

    dimensions: tuple[str, ...] = keys.free_key(
        ("learning_rate", "momentum", "weight_decay", "epsilon"),
        "What is measured during training",
        choices="optim.optimizers:DIMENSIONS",
    )
    every: int = keys.free_key(25, "Steps between measurements", COUNT)
    warm_up: int = keys.free_key(10, "The first step that may be measured", _WHOLE)
    window: int = keys.free_key(50, "Measurements kept", _KEPT)
    change: float = keys.free_key(0.01, "The share by which a twin differs", _FRACTION)


@dataclasses.dataclass(frozen=True)
class SwarmSettings:
    """The `swarm` keys: how training uses the machine."""

    layout: str = keys.key(
        "auto", "How a generation is divided into groups", choices="swarm.training.plan:LAYOUTS"
    )
    memory_mb: int | None = keys.free_key(
        None, "What training may use on each device. Unset, it is most of what is free", POSITIVE
    )
    precision: str = keys.key(
        "default",
        "The precision of matrix products in training. On a recent GPU `default` is"
        " TensorFloat-32, and `highest` is float32",
        choices="swarm.training.plan:PRECISIONS",
    )
    backend: str = keys.free_key(
        "auto",
        "What trains the networks. `native` is the CPU kernel",
        choices="swarm.training.plan:BACKENDS",
    )


@dataclasses.dataclass(frozen=True)
class FeatureSettings:
    """The `features` keys: the networks' inputs."""

    columns: tuple[str, ...] = keys.key(
        (), "Own columns of the data, as further inputs: `flow,spread`"
    )
    builtin: bool = keys.key(True, "Whether our 51 features are inputs")
    market_wide: bool | None = keys.key(
        None, "Whether means over a universe are inputs. Unset, validation decides"
    )


@dataclasses.dataclass(frozen=True)
class TargetSettings:
    """The `target` keys: what is forecast."""

    kind: str = keys.key("return", "What is forecast", choices="market.targets:KINDS")
    column: str | None = keys.key(None, "An own column of the data, to forecast instead")
    horizon: int = keys.key(1, "How many bars ahead the forecast looks", _BARS)
    quantiles: tuple[float, ...] = keys.key(
        _LEVELS, "The levels, if the kind is `quantiles`", _FRACTION, takes_several=True
    )
    clip: float = keys.key(
        6.0,
        "Bounds the target that the networks and baselines learn, in units of recent volatility,"
        " or 0 for no bound. Quantiles and an own target are never bounded",
        NON_NEGATIVE,
    )

    def __post_init__(self) -> None:
        if self.column is not None and self.kind != "return":
            raise ConfigError(f"Set target.column or target.kind={self.kind}, not both.")
        if self.quantiles != _LEVELS and self.kind != "quantiles":
            raise ConfigError("target.quantiles has no effect without target.kind=quantiles.")

    @property
    def levels(self) -> tuple[float, ...]:
        """Of the quantiles that are forecast, the lowest first."""
        return tuple(sorted(self.quantiles)) if self.kind == "quantiles" else ()

    def unfitted(self) -> "Target":
        from liquidjax.market import targets  # SciPy is slow to import.

        given: dict[str, Any] = {"horizon": self.horizon, "levels": self.levels, "clip": self.clip}
        if self.column is None:
            return targets.TARGETS[self.kind](**given)
        return targets.Column(name=self.column, **given)


@dataclasses.dataclass(frozen=True)
class SplitSettings:
    """The `split` keys: which bars validate, and which are held out."""

    holdout: float = keys.key(0.2, "The last share of the bars, hidden from the search", _FRACTION)
    holdout_from: str | None = keys.key(
        None,
        "Or the time at which the holdout starts, as in `2024-01-31`. Without a zone it is UTC",
    )
    folds: int = keys.key(
        1, "How many validation blocks there are, one after another", COUNT | {"below": 1000}
    )


@dataclasses.dataclass(frozen=True)
class AdapterSettings:
    """The `adapter` keys. Each rank is tried at each rate."""

    rank: tuple[int, ...] = keys.free_key(
        4,
        "The rank, or several to choose from: `(1,4,16)`",
        COUNT | {"below": 2**12},
        takes_several=True,
    )
    alpha: float | None = keys.free_key(
        None, "An update is scaled by this over the rank. Unset, it is the rank", POSITIVE
    )
    targets: tuple[str, ...] = keys.free_key(
        "head", "What is adapted: `head`, `cell`, or names of layers", takes_several=True
    )
    learning_rate: tuple[float, ...] = keys.free_key(
        (3e-3, 1e-2, 3e-2), "The rate, or several to choose from", POSITIVE, takes_several=True
    )
    epochs: int = keys.free_key(30, "The most epochs for which a candidate trains", COUNT)
    patience: int = keys.free_key(
        8, "A candidate stops after this many epochs without improvement", COUNT
    )
    batch_size: int = keys.free_key(
        16, "The number of windows in each step", HYPERPARAMETERS["batch_size"].limits
    )
    window: int | None = keys.free_key(
        None,
        "The number of bars scored in each window. Unset, it is the model's sequence length",
        COUNT | {"below": 2**16},
    )
    holdout: float = keys.free_key(0.2, "The share of the new bars that is kept back", _FRACTION)

    @property
    def patterns(self) -> list[str]:
        """`targets`, as `lora.init` takes them."""
        return [{"head": "readout", "cell": "*"}.get(name, name) for name in self.targets]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sections:
    """A whole config, checked and typed."""

    seed: int = _unsearched(
        "seed", "Seeds the search, the weights, the order of the windows and dropout"
    )
    search: SearchSettings
    space: Mapping[str, Range]
    hyperparameters: Mapping[str, float]
    model: ModelSettings
    train: TrainSettings
    monitor: MonitorSettings
    sensitivity: SensitivitySettings
    swarm: SwarmSettings
    features: FeatureSettings
    target: TargetSettings
    split: SplitSettings
    backtest: Rules
    adapter: AdapterSettings
    # By dotted key, as a run stores them.
    values: Mapping[str, Any]
    # The keys that the user chose, even if at their defaults.
    stated: Collection[str] = dataclasses.field(compare=False)

    @classmethod
    def parse(cls, config: Config) -> Self:
        given = flatten(config)
        typed = {key: KEYS[key].parse(key, value) for key, value in given.items()}
        fields = nest(typed)
        for field in dataclasses.fields(Sections):
            if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
                fields[field.name] = field.type(**fields[field.name])
        as_given = {key: given[key] for key in given if KEYS[key].takes_several}
        return cls(**fields, values=typed | as_given, stated=stated(config))


def _rows(section: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    for field in dataclasses.fields(section):
        if row := field.metadata.get("key"):
            kind = field.type if row.default is not None else typing.get_args(field.type)[0]
            yield prefix + field.name, dataclasses.replace(row, type=kind)
        elif dataclasses.is_dataclass(field.type):
            yield from _rows(field.type, f"{field.name}.")
        elif field.name in ("space", "hyperparameters"):
            yield from _searched_rows(field.name)


def _searched_rows(section: str) -> Iterator[tuple[str, Key]]:
    for name, row in HYPERPARAMETERS.items():
        if row.space is not None:
            # A forecaster always has a backbone, so here no size may be zero.
            limits = row.limits | COUNT if row.scale == "integer" else row.limits
            value, kind = (row.space, Range) if section == "space" else (row.default, float)
            key = f"{section}.{name}"
            yield key, Key(value, row.help, limits, type=kind)


KEYS = dict(_rows(Sections))


def default_config() -> ConfigDict:
    """Returns every config key at its default. It is locked, so a mistyped key is an error."""

    def entry(row: Key) -> Any:
        if row.takes_several:  # A `ConfigDict` would otherwise hold the key to its default's type.
            return config_dict.FieldReference(row.default, field_type=object)
        kind = typing.get_origin(row.type) or row.type
        return config_dict.placeholder(kind) if row.default is None else row.default

    return ConfigDict(nest({key: entry(row) for key, row in KEYS.items()})).lock()


def flatten(config: Config) -> dict[str, Any]:
    """Every key, dotted, with `config`'s value where it has one and the default elsewhere."""
    if not isinstance(config, ConfigDict | Mapping | None):
        raise ConfigError(f"A config is a ConfigDict or a dictionary; got {config!r}.")
    values = {key: row.default for key, row in KEYS.items()}
    for key, value in _dotted(config or {}).items():
        if key not in values:
            raise unknown_name("config key", key, values)
        if isinstance(value, datetime.date) or type(value).__name__ == "datetime64":
            value = str(value)
        value = value.tolist() if hasattr(value, "tolist") else value
        values[key] = tuple(value) if isinstance(value, list) else value
    return values


def own_columns(config: Config) -> tuple[str, ...]:
    """The data's columns that a config names: the inputs, and then any target."""
    names, values = ("features.columns", "target.column"), flatten(config)
    inputs, target = (KEYS[key].parse(key, values[key]) for key in names)
    return inputs if target is None else (*inputs, target)


def stated(config: Config) -> set[str]:
    """The keys that the user chose: those given or, in a whole config, those that changed."""
    given = set(_dotted(config or {}))
    if not isinstance(config, ConfigDict) and given != KEYS.keys():
        return given
    return {key for key, value in flatten(config).items() if value != KEYS[key].default}


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def _dotted(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            values |= _dotted(value, f"{prefix}{name}.")
        else:
            values[f"{prefix}{name}"] = value
    return values
