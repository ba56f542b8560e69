"""The `adapter.*` keys of a config, checked and turned into plain values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from liquidjax.errors import ConfigError, check_number

_COUNT: dict[str, Any] = {"whole": True, "at_least": 1}
_LIMITS: dict[str, dict[str, Any]] = {
    "rank": _COUNT | {"below": 2**12},
    "learning_rate": {"above": 0},
    "alpha": {"above": 0},
    "epochs": _COUNT,
    "patience": _COUNT,
    "batch_size": _COUNT | {"below": 2**30},
    "window": _COUNT | {"below": 2**16},
    "holdout": {"above": 0, "below": 1},
}
_SEVERAL = ("rank", "learning_rate", "targets")
_OPTIONAL = ("alpha", "window")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to train an adapter. Each rank is tried at each rate. docs/config.md has the rest."""

    rank: tuple[int, ...]
    learning_rate: tuple[float, ...]
    targets: tuple[str, ...]
    alpha: float | None
    epochs: int
    patience: int
    batch_size: int
    window: int | None
    holdout: float
    seed: int

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Recipe":
        """From a flattened config."""
        own = {name: values[f"adapter.{name}"] for name in (*_LIMITS, "targets")}
        own |= {name: _several(name, own[name]) for name in _SEVERAL}
        for name, limits in _LIMITS.items():
            for value in own[name] if name in _SEVERAL else [own[name]]:
                if value is not None or name not in _OPTIONAL:
                    check_number(f"adapter.{name}", value, **limits)
        if not all(isinstance(target, str) and target for target in own["targets"]):
            raise ConfigError(
                "adapter.targets must be head, cell, or names of layers;"
                f" got {values['adapter.targets']!r}."
            )
        own |= {name: tuple(dict.fromkeys(own[name])) for name in _SEVERAL}
        return cls(**own, seed=values["seed"])

    @property
    def patterns(self) -> list[str]:
        """`targets`, as `lora.init` takes them."""
        return [{"head": "readout", "cell": "kernel"}.get(name, name) for name in self.targets]


def _several(name: str, value: Any) -> tuple:
    if isinstance(value, str) and name == "targets":
        return tuple(part.strip() for part in value.split(","))
    if value == ():
        raise ConfigError(f"adapter.{name} is empty. Give one value, or several to choose from.")
    return value if isinstance(value, tuple) else (value,)
