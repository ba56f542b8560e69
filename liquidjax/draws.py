"""Keys whose draws are NumPy's arrays, so that first weights need nothing compiled."""

import abc
import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike


class HostKey(abc.ABC):
    """Stands for a key of JAX's, or for an array of them, in code that takes either."""

    @abc.abstractmethod
    def fold_in(self, data: ArrayLike) -> Self:
        """`jax.random.fold_in`, of each key with each of `data`, whose axes come last."""

    @abc.abstractmethod
    def uniform(
        self, columns: int, low: float = 0.0, high: float = 1.0
    ) -> Float[np.ndarray, "*keys columns"]:
        """`jax.random.uniform`, with a row for each key."""

    def split(self) -> tuple[Self, Self]:
        """`jax.random.split`."""
        return self.fold_in(0), self.fold_in(1)


@dataclasses.dataclass(frozen=True)
class BlankKey(HostKey):
    """Draws zeros that take no memory, for when only the shapes are wanted."""

    shape: tuple[int, ...] = ()

    def fold_in(self, data: ArrayLike) -> Self:
        return dataclasses.replace(self, shape=self.shape + np.shape(data))

    def uniform(
        self, columns: int, low: float = 0.0, high: float = 1.0
    ) -> Float[np.ndarray, "*keys columns"]:
        return np.broadcast_to(0.0, (*self.shape, columns))
