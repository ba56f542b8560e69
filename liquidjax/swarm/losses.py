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
from liquidjax.swarm.data.columns import as_floats
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.quantiles import Quantiles, pinball

Loss = Callable[[Float[Array, "*steps outputs"], Float[Array, "*steps outputs"]], Array]


def mse(outputs: Float[Array, "*steps outputs"], y: Array) -> Float[Array, "*steps"]:
    return ((outputs - y) ** 2).mean(axis=-1)  # For NumPy's arrays, this compiles nothing.


def cross_entropy(logits: Float[Array, "*steps classes"], y: Array) -> Float[Array, "*steps"]:
    """Against each class's probability, or with one output, that of the class 1."""
    if logits.shape[-1] == 1:
        return binary_cross_entropy(logits, y)
    return optax.softmax_cross_entropy(logits, y)


def binary_cross_entropy(logits: Float[Array, "*steps labels"], y: Array) -> Float[Array, "*steps"]:
    """The mean over labels that are each true or false."""
    return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, y), axis=-1)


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


NAMES: dict[str, Loss] = {f.__name__: f for f in (mse, cross_entropy, binary_cross_entropy)}
OF_LOGITS = ("cross_entropy", "binary_cross_entropy")


@dataclasses.dataclass(frozen=True)
class ByOutput:
    """A named loss with a weight for each output, taken over those that are present.

    Its gradient has the `learnt` weights, and its value the `reported` ones.
    """

    name: str
    learnt: tuple[float, ...]
    reported: tuple[float, ...]

    def __call__(self, outputs: Float[Array, "*steps outputs"], y: Array) -> Float[Array, "*steps"]:
        learnt = self._under(self.learnt, outputs, y)
        if self.reported == self.learnt:
            return learnt
        fixed = jax.lax.stop_gradient
        return fixed(self._under(self.reported, outputs, y)) + (learnt - fixed(learnt))

    def _under(self, each_output: tuple[float, ...], outputs: Array, y: Array) -> Array:
        weights = jnp.broadcast_to(jnp.asarray(each_output, jnp.result_type(outputs)), y.shape)
        if self.name == "cross_entropy" and len(each_output) > 1:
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


def sample(loss: Loss, data: Sequences, width: int) -> tuple[float, ...]:
    """The loss of fixed outputs of four magnitudes: what tells one lambda from another."""
    index = np.linspace(0, len(data) - 1, 64).astype(int)
    batch = data.arrays.gather(index, np.ones(len(index), bool))  # type: ignore[arg-type]
    scales = np.resize([0.1, 1, 10, 100], (len(index), 1))
    outputs = scales * np.random.RandomState(0).normal(size=(*batch.weight.shape, width))
    try:
        each = jax.jit(lambda *arrays: loss(*arrays))(outputs, batch.y)
    except (TypeError, ValueError, IndexError) as error:
        raise ConfigError(
            "loss(outputs, y) must be written in jax.numpy, for two arrays of floats [...,"
            " outputs]; for classes, y is one-hot. If it takes more outputs than y has, say how"
            f" many with outputs=. It raised: {error}"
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


def outputs_for(loss: str | Loss | None, data: Sequences) -> int:
    """How many a network has, unless the user says."""
    return data.output_size * (len(loss.levels) if isinstance(loss, Quantiles) else 1)


def choose(
    loss: str | Loss | None,
    *data: Sequences | None,
    output_weights: ArrayLike | None = None,
    outputs: int | None = None,
) -> Loss:
    """The function that `loss` names. None is the one that suits the first of `data`."""
    given = [sequences for sequences in data if sequences is not None]
    with_gaps = [y for sequences in given if np.isnan(y := sequences.targets()).any()]
    columns, usual = given[0].output_size, outputs_for(loss, given[0])
    width = usual if outputs is None else outputs
    if callable(loss):
        if output_weights is not None:
            raise ConfigError("output_weights are for the named losses. Put them in your function.")
        if isinstance(loss, Quantiles):
            if given[0].loss != "mse":
                raise DataError("Quantiles are of quantities, and these targets are classes.")
            if width != usual:
                raise ConfigError(f"Here {loss} takes {usual} outputs, and there are {width}.")
            return pinball(loss, columns)
        own = _Own(loss, id(loss), sample(loss, given[0], width))
        for y in with_gaps:
            _check_skips_missing(loss, y[np.isnan(y).any(axis=1)][:64], width)
        return own
    plain = named(name := given[0].loss if loss is None else loss)
    if width != columns:
        raise ConfigError(
            f"{name} takes an output for each of the {columns} targets, and there are {width}"
            " outputs. Give a function that knows what they are."
        )
    for sequences in given if name in OF_LOGITS else ():
        _check_probabilities(name, sequences.targets())
    weights = _scaled(output_weights, columns)
    return ByOutput(name, weights, weights) if with_gaps or len(set(weights)) > 1 else plain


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


def _check_skips_missing(loss: Loss, y: Float[np.ndarray, "targets columns"], width: int) -> None:
    outputs = np.nan_to_num(y) + 0.5 if width == y.shape[1] else np.full((len(y), width), 0.5)
    total = jax.jit(jax.value_and_grad(lambda outputs, y: loss(outputs, y).sum()))
    if not all(np.isfinite(part).all() for part in total(outputs, y)):
        raise ConfigError(
            "y has missing values, which loss(outputs, y) gets as NaN, and it or its gradient is"
            " then NaN too. Use jnp.where(jnp.isnan(y), 0, outputs - jnp.nan_to_num(y)) for errors."
        )


def _check_probabilities(name: str, y: Float[np.ndarray, "targets outputs"]) -> None:
    is_apart = y.shape[1] == 1 or name == "binary_cross_entropy"
    if (
        np.nanmin(y) < 0
        or np.nanmax(y) > 1
        or not (is_apart or np.allclose(y.sum(1), 1, atol=1e-2))
    ):
        raise DataError(
            "Cross-entropy needs y to hold each class's probability, such as one-hot rows."
            " For labels 0, 1, 2, …, make the data with Sequences.classes(x, labels), and for"
            " several labels at once with Sequences.multilabel."
        )
