"""Adapters of several ranks as one batch, each padded with zeros to the largest.

A padded component is zero in both `A` and `B`. The gradient of each is a multiple of the other, so
it stays zero through training, with no mask. A padded adapter's own `s` is 1 and its dropout 0: a
member gives its own, traced, to `apply` or `affine`.
"""

import jax.numpy as jnp
import numpy as np

from liquidjax.errors import ConfigError, check_number
from liquidjax.lora.adapter import Adapter, Factors, check_form


def pad(adapter: Adapter, envelope: int) -> Adapter:
    """The same factors, at the rank `envelope`."""
    check_form(adapter)

    def widened(path: str, factors: Factors) -> Factors:
        if factors.rank > envelope:
            raise ConfigError(f"{path} has rank {factors.rank}, which {envelope} cannot hold.")
        none, extra = (0, 0), (0, envelope - factors.rank)
        a, b = jnp.pad(factors.a, (none, extra)), jnp.pad(factors.b, (extra, none))
        return Factors(a, b, float(envelope))

    return {path: widened(path, factors) for path, factors in adapter.items()}


def trim(
    padded: Adapter, rank: int, alpha: float, *, rslora: bool = False, dropout: float = 0.0
) -> Adapter:
    """Copies one member out of its padding, as NumPy arrays, and gives it its own settings."""
    check_form(padded)

    def cut(factors: Factors) -> Factors:
        check_number("rank", rank, whole=True, at_least=1, below=factors.rank + 1)
        a, b = np.array(factors.a[:, :rank]), np.array(factors.b[:rank])
        return Factors(a, b, float(alpha), bool(rslora), float(dropout))

    return {path: cut(factors) for path, factors in padded.items()}
