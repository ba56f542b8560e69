"""The pinball loss, under which a network learns its targets' quantiles."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from liquidjax.errors import ConfigError, check_number
from liquidjax.swarm.data.scaling import Scaling

_WILD_SHARE = 0.001


@dataclasses.dataclass(frozen=True, init=False)
class Quantiles:
    """A loss that makes a network's outputs the quantiles of its targets.

    It is the mean over the levels τ of the pinball loss, `max(τ (y − q), (1 − τ) (q − y))`
    (Koenker and Bassett 1978). A model sorts its outputs, so they never cross, and the loss that
    is reported is of the sorted ones. With several targets, each one's quantiles lie together.

    Args:
        *levels: Each between 0 and 1, in increasing order, as in `Quantiles(0.05, 0.5, 0.95)`.
    """

    levels: tuple[float, ...]

    def __init__(self, *levels: float) -> None:
        for level in levels or [None]:
            check_number("A quantile's level", level, above=0, below=1)
        if any(low >= high for low, high in itertools.pairwise(levels)):
            raise ConfigError(f"Give each quantile's level once, the lowest first; got {levels}.")
        object.__setattr__(self, "levels", tuple(map(float, levels)))

    def __call__(self, outputs: Float[Array, "*steps outputs"], y: Array) -> Float[Array, "*steps"]:
        """Returns the loss of `outputs` at each of the targets `y`."""
        return pinball(self, y.shape[-1])(outputs, y)

    def __repr__(self) -> str:
        return f"Quantiles({', '.join(map(str, self.levels))})"


@dataclasses.dataclass(frozen=True)
class Pinball:
    """`Quantiles` as training takes it. The kernel has the same formula.

    The gradient is of the outputs as they stand, so that each keeps to its own level in every
    network of an average.

    Attributes:
        offsets: Added to each output.
        reported: Each target's weight in the value. In the gradient all count alike.
    """

    levels: tuple[float, ...]
    offsets: tuple[float, ...]
    reported: tuple[float, ...]

    def __call__(self, outputs: Float[Array, "*steps outputs"], y: Array) -> Float[Array, "*steps"]:
        def along(values: tuple[float, ...], like: Array) -> Array:
            return jnp.broadcast_to(jnp.asarray(values, jnp.result_type(like)), like.shape)

        def by_target(errors: Float[Array, "*steps columns levels"]) -> Array:
            each = (errors * ((errors > 0) - along(self.levels, errors))).mean(axis=-1)
            return jnp.where(is_present, each, 0) / is_present.sum(axis=-1, keepdims=True)

        is_present, fixed = ~jnp.isnan(y), jax.lax.stop_gradient
        quantiles = (outputs + along(self.offsets, outputs)).reshape(*y.shape, len(self.levels))
        errors = quantiles - jnp.nan_to_num(y)[..., None]
        learnt, shown = by_target(errors).sum(axis=-1), by_target(jnp.sort(fixed(errors)))
        return (along(self.reported, shown) * shown).sum(axis=-1) + (learnt - fixed(learnt))


def pinball(loss: Quantiles, count: int) -> Pinball:
    """For so many targets, in their own units."""
    return Pinball(loss.levels, (0.0,) * count * len(loss.levels), (1.0,) * count)


def in_order(loss: Quantiles, outputs: Any) -> Any:
    """Each target's quantiles in order, as a NumPy or a JAX array."""
    by_target = outputs.reshape(*outputs.shape[:-1], -1, len(loss.levels))
    return (jnp if isinstance(outputs, jax.Array) else np).sort(by_target).reshape(outputs.shape)


def centred(loss: Quantiles, y: Float[np.ndarray, "targets columns"]) -> Scaling:
    """Outputs of zero are the quantiles of `y`, so weight decay does not narrow them."""
    y = np.where(np.isnan(y).all(axis=0), 0, y)
    tame = y.clip(*np.nanquantile(y, [_WILD_SHARE, 1 - _WILD_SHARE], axis=0))
    spread = Scaling.of_targets(np.where(np.nanstd(tame, axis=0) > 0, tame, y)).spread
    centres = np.nanquantile(y.astype(float), loss.levels, axis=0).T
    return Scaling(centres.ravel(), spread.repeat(len(loss.levels)), math.inf)
