"""One row a config key. A section is a dataclass, and each of its fields a row.

`--help` imports this module, so it must not import JAX. A row whose choices are defined beside JAX
code names them instead, and they are looked up when a value is checked.
"""

import dataclasses
import datetime
import pkgutil
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self, TypeAlias

from ml_collections import ConfigDict, config_dict

from liquidjax.errors import (
    COUNT,
    NON_NEGATIVE,
    PARTICLES,
    POSITIVE,
    SHARE,
    ConfigError,
    Limits,
    check_choice,
    check_number,
    unknown_name,
)
from liquidjax.hyperparameters import HYPERPARAMETERS, Range

Config: TypeAlias = ConfigDict | Mapping[str, Any] | None

_WHOLE: Limits = {"whole": True, "at_least": 0}
_FRACTION: Limits = {"above": 0, "below": 1}
_BARS: Limits = COUNT | {"below": 2**30}
_KEPT: Limits = COUNT | {"below": 2**24}  # Each is an array's length.
_EARLIER_RANGES = {"space.learning_rate": (3e-4, 1e-2), "space.hidden_size": (16, 64)}


@dataclasses.dataclass(frozen=True)
class Row:
    """
    Attributes:
        default: None means that the key may be unset.
        help: What it means, for `--help-config` and the manual's reference.
        limits: Of each number.
        choices: The words that it may be, or their place under `liquidjax` as "module:NAME".
        before: What a stored run that lacks the key meant, or its earlier default.
        unless: Another key. If the user chose a value for that one, this switch is off.
        is_free: Whether a run may be resumed under another value.
        takes_several: Whether one value may stand for a tuple of them.
    """

    default: Any
    help: str
    limits: Limits | None = None
    choices: Collection[str] | str | None = None
    before: Any = ...
    unless: str | None = None
    is_free: bool = False
    takes_several: bool = False
    type: Any = None  # Taken from the field's annotation.

    @property
    def words(self) -> Collection[str] | None:
        """The `choices` themselves. Looking them up may import JAX."""
        if isinstance(self.choices, str):
            return pkgutil.resolve_name(f"liquidjax.{self.choices}")
        return self.choices

    @property
    def default_text(self) -> str:
        """The default, as a flag would give it."""
        if self.default is None or self.default == ():
            return "unset"
        if isinstance(self.default, tuple):
            listed = ",".join(map(str, self.default))
            return listed if isinstance(self.default[0], str) else f"({listed})"
        return str(self.default)

    @property
    def meaning(self) -> str:
        """The `help`, with the choices and with any key that turns it off, as sentences."""
        sentences = [self.help]
        if self.words is not None:
            count = "Any" if typing.get_origin(self.type) is tuple else "One"
            sentences.append(f"{count} of {', '.join(f'`{word}`' for word in self.words)}")
        if self.unless is not None:
            sentences.append(f"Setting `{self.unless}` turns it off")
        return ". ".join(sentences)

    def parse(self, key: str, value: Any) -> Any:
        """The value as the field's type, or an error that names the key."""
        if value is None and self.default is None:
            return None
        if self.type == Range:
            return self._parse_range(key, value)
        if typing.get_origin(self.type) is not tuple:
            return self._parse_one(key, value, self.type)
        kind = typing.get_args(self.type)[0]
        if isinstance(value, str) and kind is str:  # A flag gives a list as `a,b`.
            value = tuple(part.strip() for part in value.split(",") if part.strip())
        if not isinstance(value, tuple) and not self.takes_several:
            raise ConfigError(f"{key} must be a list of names; got {value!r}.")
        if value == () and self.takes_several:
            raise ConfigError(f"{key} is empty. Give one value, or several to choose from.")
        values = value if isinstance(value, tuple) else (value,)
        return tuple(dict.fromkeys(self._parse_one(key, each, kind) for each in values))

    def _parse_one(self, key: str, value: Any, kind: Any) -> Any:
        if self.limits is not None:
            check_number(key, value, **self.limits)
        elif (choices := self.words) is not None:
            if self.type is not kind and value not in tuple(choices):
                raise unknown_name(f"name in {key}:", value, choices)
            check_choice(key, value, choices)
        elif not isinstance(value, kind) or value == "":
            wanted = "True or False" if kind is bool else "a name or other text"
            raise ConfigError(f"{key} must be {wanted}; got {value!r}.")
        return value

    def _parse_range(self, key: str, ends: Any) -> Range:
        if not (isinstance(ends, tuple) and len(ends) == 2):
            raise ConfigError(f"{key} must be a range, (low, high); got {ends!r}.")
        low, high = (self._parse_one(f"Each end of {key}", end, float) for end in ends)
        if low > high:
            raise ConfigError(f"{key} is an impossible range: {low} is above {high}.")
        return low, high


def _row(*given: Any, **named: Any) -> Any:
    return dataclasses.field(metadata={"row": Row(*given, **named)})


def _free(*given: Any, **named: Any) -> Any:
    return _row(*given, is_free=True, **named)


def _unsearched(name: str, help: str = "") -> Any:
    """A hyperparameter that all of a search's trials share."""
    row = HYPERPARAMETERS[name]
    return _row(row.default, help or f"{row.help}, for every trial", row.limits)


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    particles: int = _row(8, "The number of trials in each generation", PARTICLES)
    generations: int = _free(10, "The number of generations. PSO needs about ten to settle", COUNT)
    objective: str = _row(
        "loss", "The validation figure that ranks the trials", choices=("loss", "sharpe")
    )
    method: str = _row(
        "pso",
        "What proposes each generation. `random` shows what PSO adds",
        choices="search.loop:METHODS",
    )
    neighbourhood: str = _row(
        "star",
        "With `star`, each particle follows the whole swarm's best. With `ring`, it follows the"
        " best of itself and its two neighbours, which explores for longer",
        choices="search.pso:NEIGHBOURHOODS",
    )
    prune: bool = _row(False, "Stops trials that trail the earlier ones' median")
    halving: bool = _row(True, "Gives most trials only a few epochs", before=False)
    own_seeds: bool = _row(
        True,
        "Seeds each trial with `seed` plus its number. Otherwise all share `seed`",
        before=False,
    )
    ensemble: int = _row(8, "How many of the best trials the model averages", COUNT, before=1)
    drop_trailing: bool = _row(
        True,
        "Leaves out of the average any trial that is far behind the best",
        before=False,
        unless="search.ensemble",
    )
    tune_decay: bool = _row(
        True,
        "Makes AdamW's weight decay a searched hyperparameter",
        before=False,
        unless="train.weight_decay",
    )


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    cell: str = _row(
        "cfc",
        "The cell. Only the CfC has a backbone, time constants and a mode to set",
        choices="networks:BUILT_IN",
    )
    mode: str = _row("tau", "Which of the CfC's equations is used", choices="cfc.spec:HEADS")
    activation: str = _row(
        "silu",
        "The activation of the CfC's backbone",
        choices="cfc.equations:ACTIVATIONS",
        before="lecun_tanh",
    )


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    epochs: int = _row(15, "The most epochs for which a trial trains", COUNT, before=20)
    patience: int = _row(10, "A trial stops after this many epochs without improvement", COUNT)
    sequence_length: int = _row(
        32, "The number of bars in a training window. At 1 the network has no memory", _BARS
    )
    windows_per_epoch: int | None = _row(
        None,
        "Caps an epoch with a seeded sample. Unset, it is 65,536 over the sequence length",
        COUNT,
    )
    optimizer: str = _row(
        "adamw",
        "The optimizer of `tune`, `train` and `refit`. The default learning rates suit the Adam"
        " family, and `sgd` needs higher ones",
        choices="optim.optimizers:OPTIMIZERS",
    )
    momentum: float = _unsearched("momentum")
    weight_decay: float = _unsearched(
        "weight_decay", "AdamW's decay for every trial, where it is not searched"
    )
    schedule: str = _row(
        "cosine",
        "With `cosine`, the learning rate falls to zero over `train.epochs`, along half a cosine",
        choices=("cosine", "constant"),
        before="constant",
    )
    epsilon: float = _unsearched("epsilon")
    sensitivity: bool = _free(
        False, "Whether `train` measures sensitivity as it goes, as the `sensitivity` keys say"
    )


@dataclasses.dataclass(frozen=True)
class MonitorSettings:
    window: int = _free(100, "Steps over which statistics and flags are taken", _KEPT)
    metrics: tuple[str, ...] | None = _free(
        None,
        "What each step records. Unset, `train` tracks all, and `tune` the two that the flags need",
        choices="optim.monitoring.monitor:METRICS",
    )
    log_frequency: int = _free(
        10, "Steps between the summary lines of `train`, or 0 for none", _WHOLE
    )
    tensorboard: bool = _free(
        False,
        "Also writes the curves to the run's `tensorboard/`. It needs the `tensorboard` extra",
    )
    exploding: float = _free(100.0, "A gradient norm above this explodes", POSITIVE)
    vanishing: float = _free(1e-8, "A gradient norm below this vanishes", NON_NEGATIVE)
    plateau: float = _free(1e-3, "A loss that moves by less than this share is flat", NON_NEGATIVE)
    sigmas: float = _free(2.0, "So is one within this many standard errors", NON_NEGATIVE)
    oscillation: float = _free(
        0.5, "How regular a swing of the loss must be to count as oscillating", SHARE
    )
    swing: float = _free(1e-3, "How large a share of the loss a swing must be", NON_NEGATIVE)
    min_samples: int = _free(
        10, "Fewer losses neither plateau nor oscillate", COUNT | {"at_least": 4}
    )


@dataclasses.dataclass(frozen=True)
class SensitivitySettings:
    dimensions: tuple[str, ...] = _free(
        ("learning_rate", "momentum", "weight_decay", "epsilon"),
        "What is measured during training",
        choices="optim.optimizers:DIMENSIONS",
    )
    every: int = _free(25, "Steps between measurements", COUNT)
    warm_up: int = _free(10, "The first step that may be measured", _WHOLE)
    window: int = _free(50, "Measurements kept", _KEPT)
    change: float = _free(0.01, "The share by which a twin differs", _FRACTION)


@dataclasses.dataclass(frozen=True)
class SwarmSettings:
    layout: str = _row(
        "auto", "How a generation is divided into groups", choices="swarm.training.plan:LAYOUTS"
    )
    memory_mb: int | None = _free(
        None, "What training may use on each device. Unset, it is most of what is free", POSITIVE
    )
    precision: str = _row(
        "default",
        "The precision of matrix products in training. On a recent GPU `default` is"
        " TensorFloat-32, and `highest` is float32",
        choices="swarm.training.plan:PRECISIONS",
    )
    backend: str = _free(
        "auto",
        "What trains the networks. `native` is the CPU kernel",
        choices="swarm.training.plan:BACKENDS",
        before="jax",
    )


@dataclasses.dataclass(frozen=True)
class FeatureSettings:
    columns: tuple[str, ...] = _row((), "Own columns of the data, as further inputs: `flow,spread`")
    builtin: bool = _row(True, "Whether our 51 features are inputs")


@dataclasses.dataclass(frozen=True)
class TargetSettings:
    kind: str = _row("return", "What is forecast", choices="market.targets:KINDS")
    column: str | None = _row(None, "An own column of the data, to forecast instead")
    horizon: int = _row(1, "How many bars ahead the forecast looks", _BARS)
    clip: float = _row(
        6.0,
        "Bounds the target that the networks and baselines learn, in units of recent volatility,"
        " or 0 for no bound. An own target is never bounded",
        NON_NEGATIVE,
        before=0.0,
    )


@dataclasses.dataclass(frozen=True)
class SplitSettings:
    holdout: float = _row(0.2, "The last share of the bars, hidden from the search", _FRACTION)
    holdout_from: str | None = _row(
        None,
        "Or the time at which the holdout starts, as in `2024-01-31`. Without a zone it is UTC",
    )
    folds: int = _row(
        1, "How many validation blocks there are, one after another", COUNT | {"below": 1000}
    )


@dataclasses.dataclass(frozen=True)
class BacktestSettings:
    cost_bps: float = _row(
        1.0, "The cost of changing the position by 1, in basis points", NON_NEGATIVE
    )
    cost_points: float = _row(0.0, "A further cost, in points of the price", NON_NEGATIVE)
    session: str | None = _row(None, "When a position may be held, as in 09:30-16:00")
    timezone: str = _row("UTC", "The zone of the session, and of the report's hours")
    long_only: bool = _row(False, "Whether a short position becomes flat")
    volatility_target: float | None = _row(
        None, "The annual volatility of a whole position: 0.1 is 10%", POSITIVE | {"below": 2}
    )


@dataclasses.dataclass(frozen=True)
class AdapterSettings:
    """Each rank is tried at each rate."""

    rank: tuple[int, ...] = _free(
        4,
        "The rank, or several to choose from: `(1,4,16)`",
        COUNT | {"below": 2**12},
        takes_several=True,
    )
    alpha: float | None = _free(
        None, "An update is scaled by this over the rank. Unset, it is the rank", POSITIVE
    )
    targets: tuple[str, ...] = _free(
        "head", "What is adapted: `head`, `cell`, or names of layers", takes_several=True
    )
    learning_rate: tuple[float, ...] = _free(
        (3e-3, 1e-2, 3e-2), "The rate, or several to choose from", POSITIVE, takes_several=True
    )
    epochs: int = _free(30, "The most epochs for which a candidate trains", COUNT)
    patience: int = _free(8, "A candidate stops after this many epochs without improvement", COUNT)
    batch_size: int = _free(
        16, "The number of windows in each step", HYPERPARAMETERS["batch_size"].limits
    )
    window: int | None = _free(
        None,
        "The number of bars scored in each window. Unset, it is the model's sequence length",
        COUNT | {"below": 2**16},
    )
    holdout: float = _free(0.2, "The share of the new bars that is kept back", _FRACTION)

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
    backtest: BacktestSettings
    adapter: AdapterSettings
    # By dotted key, as a run stores them.
    values: Mapping[str, Any]
    # The keys that the user chose, even if at their defaults.
    chosen: Collection[str] = dataclasses.field(compare=False)

    @classmethod
    def parse(cls, config: Config) -> Self:
        given = flatten(config)
        typed = {key: ROWS[key].parse(key, value) for key, value in given.items()}
        chosen = stated(config)
        typed |= {key: False for key, row in ROWS.items() if row.unless in chosen}
        fields = nest(typed)
        for field in dataclasses.fields(Sections):
            if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
                fields[field.name] = field.type(**fields[field.name])
        as_given = {key: given[key] for key in given if ROWS[key].takes_several}
        return cls(**fields, values=typed | as_given, chosen=chosen)


def _rows(section: Any, prefix: str = "") -> Iterator[tuple[str, Row]]:
    for field in dataclasses.fields(section):
        if row := field.metadata.get("row"):
            kind = field.type if row.default is not None else typing.get_args(field.type)[0]
            yield prefix + field.name, dataclasses.replace(row, type=kind)
        elif dataclasses.is_dataclass(field.type):
            yield from _rows(field.type, f"{field.name}.")
        elif field.name in ("space", "hyperparameters"):
            yield from _searched_rows(field.name)


def _searched_rows(section: str) -> Iterator[tuple[str, Row]]:
    for name, row in HYPERPARAMETERS.items():
        if row.space is not None:
            # A forecaster always has a backbone, so here no size may be zero.
            limits = row.limits | COUNT if row.scale == "integer" else row.limits
            value, kind = (row.space, Range) if section == "space" else (row.default, float)
            key = f"{section}.{name}"
            yield key, Row(value, row.help, limits, before=_EARLIER_RANGES.get(key, ...), type=kind)


ROWS = dict(_rows(Sections))


def default_config() -> ConfigDict:
    """Returns every config key at its default. It is locked, so a mistyped key is an error."""

    def entry(row: Row) -> Any:
        if row.takes_several:  # A `ConfigDict` would otherwise hold the key to its default's type.
            return config_dict.FieldReference(row.default, field_type=object)
        kind = typing.get_origin(row.type) or row.type
        return config_dict.placeholder(kind) if row.default is None else row.default

    return ConfigDict(nest({key: entry(row) for key, row in ROWS.items()})).lock()


def flatten(config: Config) -> dict[str, Any]:
    """Every key, dotted, with `config`'s value where it has one and the default elsewhere."""
    if not isinstance(config, ConfigDict | Mapping | None):
        raise ConfigError(f"A config is a ConfigDict or a dictionary; got {config!r}.")
    values = {key: row.default for key, row in ROWS.items()}
    for key, value in _dotted(config or {}).items():
        if key not in values:
            raise unknown_name("config key", key, values)
        if isinstance(value, datetime.date) or type(value).__name__ == "datetime64":
            value = str(value)
        value = value.tolist() if hasattr(value, "tolist") else value
        values[key] = tuple(value) if isinstance(value, list) else value
    return values


def flatten_stored(config: Mapping[str, Any]) -> dict[str, Any]:
    """As `flatten`, for a run's config, which may be from before some key existed."""
    before = {key: row.before for key, row in ROWS.items() if row.before is not ...}
    return flatten(before | _dotted(config))


def kept_defaults(stored: Mapping[str, Any], wanted: Sections) -> dict[str, Any]:
    """The earlier defaults that a `stored` run keeps, where `wanted` has today's without asking.

    It keeps any size of its average, which decides no trial.
    """
    old = flatten_stored(stored)
    return {
        key: old[key]
        for key, row in ROWS.items()
        if row.before is not ... and old[key] != row.default == wanted.values[key]
        if old[key] == row.before or key == "search.ensemble"
        if row.is_free or key not in wanted.chosen
    }


def own_columns(config: Config) -> tuple[str, ...]:
    """The data's columns that a config names: the inputs, and then any target."""
    keys, values = ("features.columns", "target.column"), flatten(config)
    inputs, target = (ROWS[key].parse(key, values[key]) for key in keys)
    return inputs if target is None else (*inputs, target)


def stated(config: Config) -> set[str]:
    """The keys that the user chose: those given or, in a whole config, those that changed."""
    given = set(_dotted(config or {}))
    if not isinstance(config, ConfigDict) and given != ROWS.keys():
        return given
    return {key for key, value in flatten(config).items() if value != ROWS[key].default}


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
