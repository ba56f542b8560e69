"""A Flax cell, of Linen or NNX, as two pure functions."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax.cells.cell import Cell
from liquidjax.errors import ConfigError, warn

_FORMS = (
    "lambda hidden_size: linen.GRUCell(hidden_size), or lambda input_size, hidden_size, rngs:"
    " nnx.GRUCell(input_size, hidden_size, rngs=rngs)"
)
_TRIAL_SIZES = 3, 8


def from_flax(name: str, make: Callable[..., Any]) -> Cell:
    """Wraps a cell with Flax's RNN interface: `initialize_carry`, and `(carry, x)` to `(carry, y)`.

    Its carry starts at zero. If its call has a parameter `dt`, it is given the elapsed time.

    Args:
        name: What tables, errors and saved trials call it.
        make: Builds the module: from `(hidden_size)` for Linen, and from `(input_size,
            hidden_size, rngs)` for NNX.
    """
    from flax import linen, nnx  # Only those who use Flax wait for its import.

    arguments = _required_arguments(make)
    if arguments not in (1, 3) or isinstance(make, linen.Module | nnx.Module):
        raise ConfigError(f"The cell {name!r} needs a function that builds it, such as {_FORMS}.")

    def build(key: PRNGKeyArray, input_size: int, hidden_size: int) -> tuple[Any, PyTree]:
        """The module, and a carry for it."""
        if arguments == 1:
            module = make(hidden_size)
        else:
            module = make(input_size, hidden_size, rngs=nnx.Rngs(key))
        if not hasattr(module, "initialize_carry"):
            raise ConfigError(f"The cell {name!r} has no initialize_carry. Give one like {_FORMS}.")
        start, shape = module.initialize_carry, (input_size,)
        is_nnx = isinstance(module, nnx.Module)
        return module, start(shape, nnx.Rngs(key)) if is_nnx else start(key, shape)

    def timing(module: Any, dt: Any) -> dict[str, Any]:
        return {"dt": dt} if "dt" in inspect.signature(module.__call__).parameters else {}

    def init(key: PRNGKeyArray, input_size: int, hidden_size: int) -> PyTree:
        module, carry = build(key, input_size, hidden_size)
        if isinstance(module, nnx.Module):
            return nnx.to_pure_dict(nnx.state(module, nnx.Param))
        return module.init(key, carry, jnp.zeros(input_size), **timing(module, 1.0))["params"]

    def step(params: PyTree, state: Float[Array, " state"], x: Array, dt: Array) -> Array:
        hidden_size = len(state) // states
        module, like = build(jax.random.key(0), len(x), hidden_size)
        carry = _shaped(like, state[hidden_size:])
        if isinstance(module, nnx.Module):
            own = nnx.state(module, nnx.Param)
            nnx.replace_by_pure_dict(own, params)
            nnx.update(module, own)
            carry, y = module(carry, x, **timing(module, dt))
        else:
            carry, y = module.apply({"params": params}, carry, x, **timing(module, dt))
        return jnp.concatenate([y, *map(jnp.ravel, jax.tree.leaves(carry))])

    def first_carry() -> PyTree:
        module, carry = build(jax.random.key(0), *_TRIAL_SIZES)
        if isinstance(module, nnx.Module) and arguments == 1:
            warn(f"The cell {name!r} takes no rngs, so every seed gives it the same first weights.")
        return carry

    # The state is the output, and then the carry.
    carried = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(first_carry)))
    states = 1 + carried // _TRIAL_SIZES[1]
    return Cell(name, init, step, states=states)


def _required_arguments(make: Any) -> int:
    parameters = inspect.signature(make).parameters.values() if callable(make) else ()
    return sum(parameter.default is parameter.empty for parameter in parameters)


def _shaped(like: PyTree, vector: Float[Array, " n"]) -> PyTree:
    leaves, tree = jax.tree.flatten(like)
    parts = jnp.split(vector, list(itertools.accumulate(leaf.size for leaf in leaves))[:-1])
    return jax.tree.unflatten(tree, map(jnp.reshape, parts, map(jnp.shape, leaves)))
