"""What one target costs."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from liquidjax.errors import DataError, check_choice
from liquidjax.swarm.sequences import Sequences

Loss = Callable[[Float[Array, "*steps outputs"], Float[Array, "*steps outputs"]], Array]


def mse(outputs: Float[Array, "*steps outputs"], y: Array) -> Float[Array, "*steps"]:
    return jnp.mean((outputs - y) ** 2, axis=-1)


def cross_entropy(logits: Float[Array, "*steps classes"], y: Array) -> Float[Array, "*steps"]:
    """Against each class's probability, or with one output, that of the class 1."""
    if logits.shape[-1] == 1:
        return optax.sigmoid_binary_cross_entropy(logits, y)[..., 0]
    return optax.softmax_cross_entropy(logits, y)


_NAMED: dict[str, Loss] = {"mse": mse, "cross_entropy": cross_entropy}


def choose(loss: str | Loss | None, *data: Sequences | None) -> Loss:
    """The function that `loss` names. None is the one that suits the first of `data`."""
    given = [sequences for sequences in data if sequences is not None]
    if callable(loss):
        return loss
    name = given[0].loss if loss is None else loss
    check_choice("loss", name, _NAMED)
    if name == "cross_entropy":
        for sequences in given:
            _check_probabilities(sequences.targets())
    return _NAMED[name]


def _check_probabilities(y: Float[np.ndarray, "targets outputs"]) -> None:
    sums_to_one = y.shape[1] == 1 or np.allclose(y.sum(axis=1), 1, atol=1e-2)
    if y.min() < 0 or y.max() > 1 or not sums_to_one:
        raise DataError(
            "Cross-entropy needs y to hold each class's probability, such as one-hot rows."
            " For labels 0, 1, 2, …, make the data with Sequences.classes(x, labels)."
        )
