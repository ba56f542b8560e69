"""The losses: each gives a figure for every target."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, DataError, check_choice
from liquidjax.swarm.sequences import Sequences, as_floats

Loss = Callable[[Float[Array, "*steps outputs"], Float[Array, "*steps outputs"]], Array]


def mse(outputs: Float[Array, "*steps outputs"], y: Array) -> Float[Array, "*steps"]:
    return jnp.mean((outputs - y) ** 2, axis=-1)


def cross_entropy(logits: Float[Array, "*steps classes"], y: Array) -> Float[Array, "*steps"]:
    """Against each class's probability, or with one output, that of the class 1."""
    if logits.shape[-1] == 1:
        return optax.sigmoid_binary_cross_entropy(logits, y)[..., 0]
    return optax.softmax_cross_entropy(logits, y)


def weighted_sum(
    target_loss: Loss,
    outputs: Float[Array, "*steps outputs"],
    y: Array,
    weight: Float[Array, "*steps"],
) -> Float[Array, ""]:
    if target_loss is mse:
        return (weight * mse(outputs, y)).sum()
    # Another loss may be NaN at a target that does not count, and zero times NaN is NaN.
    counts = weight > 0
    each = target_loss(jnp.where(counts[..., None], outputs, 0), y)
    return (weight * jnp.where(counts, each, 0)).sum()


NAMES: dict[str, Loss] = {"mse": mse, "cross_entropy": cross_entropy}


@dataclasses.dataclass(frozen=True)
class _ByOutput:
    """A named loss with a weight for each output, taken over those that are present."""

    name: str
    weights: tuple[float, ...]

    def __call__(self, outputs: Float[Array, "*steps outputs"], y: Array) -> Float[Array, "*steps"]:
        weights = jnp.broadcast_to(jnp.asarray(self.weights, jnp.result_type(outputs)), y.shape)
        if self.name == "cross_entropy":
            return optax.softmax_cross_entropy(outputs, weights * y)
        is_present = ~jnp.isnan(y)
        pair = jnp.where(is_present, outputs, 0), jnp.nan_to_num(y)
        each = NAMES[self.name](*(array[..., None] for array in pair))
        return (weights * jnp.where(is_present, each, 0)).sum(axis=-1) / is_present.sum(axis=-1)


@dataclasses.dataclass(frozen=True)
class _Own:
    """A user's loss as a key to compiled programs, which go stale if a value it reads changes."""

    function: Loss = dataclasses.field(compare=False)  # It need not be hashable.
    identity: int
    sample: tuple[float, ...]

    def __call__(self, outputs: Array, y: Array) -> Array:
        return self.function(outputs, y)


def sample(loss: Loss, data: Sequences) -> tuple[float, ...]:
    """The loss of fixed outputs of four magnitudes: what tells one lambda from another."""
    index = np.linspace(0, len(data) - 1, 64).astype(int)
    batch = data.arrays.gather(index, np.ones(len(index), bool))  # type: ignore[arg-type]
    scales = np.resize([0.1, 1, 10, 100], (len(index), 1))
    outputs = scales * np.random.RandomState(0).normal(size=batch.y.shape)
    try:
        each = jax.jit(lambda *arrays: loss(*arrays))(outputs, batch.y)
    except TypeError as error:
        raise ConfigError(
            "loss(outputs, y) must be written in jax.numpy, for two arrays of floats [...,"
            f" outputs]; for classes, y is one-hot. It raised: {error}"
        ) from error
    check_reduces(outputs.shape, np.shape(each))
    counted = np.where((batch.weight > 0) & np.isfinite(each), np.asarray(each, float), 0)
    return tuple(counted.reshape(-1, 4).sum(axis=0).tolist())


def check_reduces(given: tuple[int, ...], returned: tuple[int, ...]) -> None:
    if returned != given[:-1]:
        raise ConfigError(
            "loss(outputs, y) must reduce the last axis alone, to one value a target. Given"
            f" shape {given}, it returned {returned}."
        )


def named(name: str) -> Loss:
    check_choice("loss", name, NAMES)
    return NAMES[name]


def choose(
    loss: str | Loss | None, *data: Sequences | None, output_weights: ArrayLike | None = None
) -> Loss:
    """The function that `loss` names. None is the one that suits the first of `data`."""
    given = [sequences for sequences in data if sequences is not None]
    with_gaps = [y for sequences in given if np.isnan(y := sequences.targets()).any()]
    if callable(loss):
        if output_weights is not None:
            raise ConfigError("output_weights are for the named losses. Put them in your function.")
        own = _Own(loss, id(loss), sample(loss, given[0]))
        for y in with_gaps:
            _check_skips_missing(loss, y[np.isnan(y).any(axis=1)][:64])
        return own
    plain = named(name := given[0].loss if loss is None else loss)
    if name == "cross_entropy":
        for sequences in given:
            _check_probabilities(sequences.targets())
    weights = _scaled(output_weights, given[0].output_size)
    return _ByOutput(name, weights) if with_gaps or len(set(weights)) > 1 else plain


def _scaled(output_weights: ArrayLike | None, outputs: int) -> tuple[float, ...]:
    """To a mean of 1."""
    if output_weights is None:
        return (1.0,) * outputs
    weights = as_floats("output_weights", output_weights)
    if weights.shape != (outputs,) or not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise ConfigError(
            f"output_weights must be {outputs} finite numbers, one for each output, none negative"
            f" and not all zero; got {output_weights!r}."
        )
    return tuple((weights / weights.mean()).tolist())


def _check_skips_missing(loss: Loss, y: Float[np.ndarray, "targets outputs"]) -> None:
    total = jax.jit(jax.value_and_grad(lambda outputs, y: loss(outputs, y).sum()))
    if not all(np.isfinite(part).all() for part in total(np.nan_to_num(y) + 0.5, y)):
        raise ConfigError(
            "y has missing values, which loss(outputs, y) gets as NaN, and it or its gradient is"
            " then NaN too. Use jnp.where(jnp.isnan(y), 0, outputs - jnp.nan_to_num(y)) for errors."
        )


def _check_probabilities(y: Float[np.ndarray, "targets outputs"]) -> None:
    sums_to_one = y.shape[1] == 1 or np.allclose(y.sum(axis=1), 1, atol=1e-2)
    if y.min() < 0 or y.max() > 1 or not sums_to_one:
        raise DataError(
            "Cross-entropy needs y to hold each class's probability, such as one-hot rows."
            " For labels 0, 1, 2, …, make the data with Sequences.classes(x, labels)."
        )
