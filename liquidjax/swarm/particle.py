"""One network to train: its family and its hyperparameters."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Self

import jax
import numpy as np

from liquidjax.errors import ConfigError, check_number, unknown_name
from liquidjax.hyperparameters import HYPERPARAMETERS, Catalogue, of
from liquidjax.networks import Family, Spec
from liquidjax.optim.optimizers import Recipe
from liquidjax.swarm.training import loop

_SHARED = ("loss", "metric", "schedule", "epochs", "seed")


def check_name(name: str, known: Collection[str]) -> None:
    if name in known:
        return
    if name in _SHARED:
        raise ConfigError(f"{name} holds for the whole swarm: pass it as the keyword {name}=.")
    raise unknown_name("hyperparameter", name, known)


def as_mapping(given: Any, what: str = "A particle") -> Mapping[str, Any]:
    """A `ConfigDict` will do."""
    given = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(given, Mapping):
        raise ConfigError(f"{what} is a dictionary of hyperparameters; got {given!r}.")
    return given


def plain(name: str, value: Any) -> Any:
    """NumPy's and JAX's scalars as Python's."""
    if isinstance(value, jax.core.Tracer):
        raise ConfigError(
            f"{name} is traced, but this call stops and picks epochs on the host, so it cannot go"
            " under jax.grad, jit or vmap. swarm.fit can."
        )
    return value.item() if hasattr(value, "item") and np.ndim(value) == 0 else value


@dataclasses.dataclass(frozen=True)
class Particle:
    """One network to train.

    Attributes:
        values: Each hyperparameter of the family and of training, but for any left unset.
        optimizer: None leaves it to the swarm.
        form: What the user set beside numbers, such as the cell, just as it was given.
    """

    family: Family
    values: Mapping[str, Any]
    optimizer: str | Recipe | None = None
    form: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        rows = self.rows
        for name, value in self.values.items():
            check_number(name, value, **rows[name].limits)
        self.spec(1, 1)  # The spec checks what holds between them.

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.values.items())))

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {**self.form, **self.values}

    @property
    def rows(self) -> Catalogue:
        """Of the hyperparameters that it may have."""
        return self.catalogue(self.family)

    @classmethod
    def catalogue(cls, family: Family) -> Catalogue:
        own, rows = dict(family.hyperparameters), HYPERPARAMETERS.items()
        return {name: row for name, row in rows if row.part == "training" or name in own} | own

    @classmethod
    def parse(
        cls, given: Mapping[str, Any], family: Family, seed: int = 0, others: Collection[str] = ()
    ) -> Self:
        """Any name may be left out. A mistyped one may have meant one of the `others`."""
        catalogue = cls.catalogue(family)
        values = {name: row.default for name, row in catalogue.items()}
        for name, value in {"seed": seed, **as_mapping(given)}.items():
            check_name(name, [*values, *others])
            values[name] = plain(name, value)
        unset = [name for name in catalogue if values[name] is None is catalogue[name].default]
        return cls(family, {name: values[name] for name in catalogue if name not in unset})

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, values={**self.values, **changes})

    def spec(self, inputs: int, outputs: int) -> Spec:
        own = {name: self[name] for name in self.family.hyperparameters if name in self.values}
        return self.family.spec(own, inputs, outputs)

    def member(self, traced: Any = None, portion: loop.Portion | None = None) -> loop.Member:
        """As the training loop takes it."""
        values: dict[str, Any] = {
            name: (np.int32 if row.limits.get("whole") else float)(self.values.get(name, 0))
            for name, row in of("training").items()
        }
        return loop.Member(values, traced, portion)
