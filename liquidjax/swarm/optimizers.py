"""A user's optimizer, given as a function of the learning rate, as one of the swarm's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from liquidjax.errors import ConfigError
from liquidjax.optim import optimizers
from liquidjax.optim.optimizers import Recipe

Factory = Callable[[Any], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Own:
    """A key to compiled programs, which go stale if a value that the function reads changes."""

    function: Factory = dataclasses.field(compare=False)  # It need not be hashable.
    identity: int
    sample: tuple[float, ...]

    def __call__(self, member: Any, sizes: Any = None) -> optax.GradientTransformation:
        return self.function(member.learning_rate)


def choose(optimizer: str | Factory) -> str | Recipe:
    """What `optimizers.recipe` takes."""
    if isinstance(optimizer, optax.GradientTransformation):
        raise ConfigError(
            "optimizer is a function of the learning rate, so that each particle can have its own:"
            " give optax.lion, or lambda rate: optax.lion(rate, b1=0.8)."
        )
    if not callable(optimizer):
        optimizers.recipe(optimizer)
        return optimizer
    own = Own(optimizer, id(optimizer), sample(optimizer))
    return Recipe(own, optimizers.DIMENSIONS[1:], adapts=(), good_for="", by_tensor=True)


def as_given(optimizer: str | Recipe) -> str | Factory:
    """The inverse of `choose`."""
    return optimizer if isinstance(optimizer, str) else optimizer.build.function  # type: ignore[attr-defined]


def sample(factory: Factory) -> tuple[float, ...]:
    """Each weight's movement in a few fixed steps: what tells one lambda from another."""
    start, *gradients = np.random.RandomState(0).normal(size=(5, 2, 2))

    def moved(rate: jax.Array, start: jax.Array, gradients: jax.Array) -> jax.Array:
        rule = factory(rate)

        def step(carry: tuple, gradient: jax.Array) -> tuple[tuple, jax.Array]:
            updates, state = rule.update({"kernel": gradient}, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), updates["kernel"]

        params = {"kernel": start}
        return jax.lax.scan(step, (params, rule.init(params)), gradients)[1].sum(axis=0)

    try:
        return tuple(jax.jit(moved)(0.1, start, np.array(gradients)).ravel().tolist())
    except Exception as error:  # It is the user's code, and may raise anything.
        raise ConfigError(
            "optimizer(learning_rate) must return an optax transformation whose update needs only"
            " the gradients, its state and the weights. The rate is a traced number. It raised:"
            f" {type(error).__name__}: {error}"
        ) from error
