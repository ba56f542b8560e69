"""One network's hyperparameters."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from liquidjax import cfc
from liquidjax.errors import ConfigError, check_number, unknown_name

# The scale on which each hyperparameter is searched.
SCALES = {
    **dict.fromkeys(["hidden_size", "backbone_depth", "backbone_width", "batch_size"], "integer"),
    **dict.fromkeys(["learning_rate", "gradient_clip", "weight_decay", "epsilon"], "log"),
    **dict.fromkeys(["tau_min", "tau_max"], "log"),
    **dict.fromkeys(["dropout", "momentum"], "linear"),
}

_SHARED = ("mode", "activation", "mixed_memory", "optimizer", "loss", "schedule", "epochs", "seed")


def check_name(name: str, known: Collection[str]) -> None:
    if name in known:
        return
    if name in _SHARED:
        raise ConfigError(f"{name} holds for the whole swarm: pass it as the keyword {name}=.")
    raise unknown_name("hyperparameter", name, known)


@dataclasses.dataclass(frozen=True)
class Particle:
    learning_rate: float = 1e-3
    hidden_size: int = 128
    backbone_depth: int = 2
    tau_min: float = 0.01
    tau_max: float = 1.0
    dropout: float = 0.1
    gradient_clip: float = 1.0
    batch_size: int = 32
    seed: int = 0
    weight_decay: float = 1e-4
    momentum: float = 0.9
    epsilon: float = 1e-8
    backbone_width: int | None = None

    def __post_init__(self) -> None:
        for name in ("learning_rate", "gradient_clip", "epsilon"):
            check_number(name, getattr(self, name), above=0)
        check_number("batch_size", self.batch_size, whole=True, at_least=1, below=2**30)
        check_number("seed", self.seed, whole=True, at_least=0, below=2**31)
        check_number("weight_decay", self.weight_decay, at_least=0)
        check_number("momentum", self.momentum, at_least=0, below=1)
        self.spec(cfc.Spec(1, 1))  # The spec checks the rest.

    @classmethod
    def parse(cls, values: Mapping[str, Any], seed: int = 0) -> "Particle":
        """From a user's dictionary, in which any name may be left out."""
        if not isinstance(values, Mapping):
            raise ConfigError(f"A particle is a dictionary of hyperparameters; got {values!r}.")
        names = [field.name for field in dataclasses.fields(cls)]
        plain: dict[str, Any] = {}
        for name, value in {"seed": seed, **values}.items():
            check_name(name, names)
            plain[name] = value.item() if hasattr(value, "item") and np.ndim(value) == 0 else value
        return cls(**plain)

    def values(self) -> dict[str, Any]:
        """The inverse of `parse`."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def spec(self, base: cfc.Spec) -> cfc.Spec:
        """This particle's network, with the inputs, outputs and form of `base`."""
        names = ("hidden_size", "backbone_depth", "backbone_width", "dropout", "tau_min", "tau_max")
        return dataclasses.replace(base, **{name: getattr(self, name) for name in names})
