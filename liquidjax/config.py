"""The default config. docs/config.md describes each key."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict, config_dict

from liquidjax.errors import ConfigError, unknown_name


def default_config() -> ConfigDict:
    """A search that two cores finish in minutes. It is locked, so a mistyped key is an error."""
    config = ConfigDict()
    config.seed = 0
    config.search = {
        "particles": 8,
        "generations": 10,
        "objective": "loss",
        "method": "pso",
        "neighbourhood": "star",
        "prune": False,
        "ensemble": 1,
    }
    config.space = {
        "learning_rate": (3e-4, 1e-2),
        "hidden_size": (16, 64),
        "backbone_depth": (1, 2),
        "tau_min": (1e-3, 0.5),
        "tau_max": (0.5, 10.0),
        "dropout": (0.0, 0.5),
        "gradient_clip": (0.1, 10.0),
        "batch_size": (16, 64),
        "signal_high_bps": (1.0, 30.0),
        "signal_low_bps": (0.5, 15.0),
    }
    config.hyperparameters = {
        "learning_rate": 1e-3,
        "hidden_size": 128,
        "backbone_depth": 2,
        "tau_min": 0.01,
        "tau_max": 1.0,
        "dropout": 0.1,
        "gradient_clip": 1.0,
        "batch_size": 32,
        "signal_high_bps": 10.0,
        "signal_low_bps": 5.0,
    }
    config.model = {"mode": "tau"}
    config.train = {
        "epochs": 20,
        "patience": 10,
        "sequence_length": 32,
        "windows_per_epoch": config_dict.placeholder(int),
        "optimizer": "adamw",
        "momentum": 0.9,
        "weight_decay": 1e-4,
        "epsilon": 1e-8,
        "sensitivity": False,
    }
    config.monitor = {
        "window": 100,
        "metrics": config_dict.placeholder(tuple),
        "log_frequency": 10,
        "tensorboard": False,
        "exploding": 100.0,
        "vanishing": 1e-8,
        "plateau": 1e-3,
        "sigmas": 2.0,
        "oscillation": 0.5,
        "swing": 1e-3,
        "min_samples": 10,
    }
    config.sensitivity = {
        "dimensions": ("learning_rate", "momentum", "weight_decay", "epsilon"),
        "every": 25,
        "warm_up": 10,
        "window": 50,
        "change": 0.01,
    }
    config.swarm = {
        "layout": "auto",
        "memory_mb": config_dict.placeholder(int),
        "precision": "default",
    }
    config.target = {"kind": "return", "horizon": 1}
    config.split = {"holdout": 0.2, "folds": 1}
    config.backtest = {"cost_bps": 1.0}
    config.adapter = {
        "rank": _one_or_several(4),
        "alpha": config_dict.placeholder(float),
        "targets": _one_or_several("head"),
        "learning_rate": _one_or_several((3e-3, 1e-2, 3e-2)),
        "epochs": 30,
        "patience": 8,
        "batch_size": 16,
        "window": config_dict.placeholder(int),
        "holdout": 0.2,
    }
    return config.lock()


def flatten(config: ConfigDict | Mapping[str, Any] | None) -> dict[str, Any]:
    """Every key, dotted, with `config`'s value where it has one and the default elsewhere."""
    if not isinstance(config, ConfigDict | Mapping | None):
        raise ConfigError(f"A config is a ConfigDict or a dictionary; got {config!r}.")
    values = _dotted(default_config())
    for key, value in _dotted(config or {}).items():
        if key not in values:
            raise unknown_name("config key", key, values)
        value = value.tolist() if hasattr(value, "tolist") else value
        values[key] = tuple(value) if isinstance(value, list) else value
    return values


def stated(config: ConfigDict | Mapping[str, Any] | None) -> set[str]:
    """The keys that the user chose: all of a dictionary's, and a `ConfigDict`'s that changed."""
    if not isinstance(config, ConfigDict):
        return set(_dotted(config or {}))
    defaults = flatten(None)
    return {key for key, value in flatten(config).items() if value != defaults[key]}


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def _one_or_several(value: Any) -> config_dict.FieldReference:
    """A `ConfigDict` would otherwise hold the key to its default's type."""
    return config_dict.FieldReference(value, field_type=object)


def _dotted(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            values |= _dotted(value, f"{prefix}{name}.")
        else:
            values[f"{prefix}{name}"] = value
    return values
