"""A Flax cell, of Linen or NNX, as two pure functions."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax.cells.cell import Cell, blaming
from liquidjax.errors import ConfigError, warn

_FORMS = (
    "lambda hidden_size: linen.GRUCell(hidden_size), or lambda input_size, hidden_size, rngs:"
    " nnx.GRUCell(input_size, hidden_size, rngs=rngs)"
)
_TRIAL_SIZES = 3, 8


def from_flax(
    name: str, make: Callable[..., Any], hyperparameters: Mapping[str, float] | None = None
) -> Cell:
    """Wraps a cell with Flax's RNN interface: `initialize_carry`, and `(carry, x)` to `(carry, y)`.

    Its carry starts at zero. If its call has a parameter `dt`, it is given the elapsed time.

    Args:
        name: What tables, errors and saved trials call it.
        make: Builds the module: from `(hidden_size)` for Linen, and from `(input_size,
            hidden_size, rngs)` for NNX.
        hyperparameters: The default of each of the cell's own numbers, which can be searched.
            `make` gets them as keywords: traced for a step, and the defaults for the first weights.

    Returns:
        A `Cell`, whose state is the module's output and then its carry.
    """
    from flax import linen, nnx  # Only those who use Flax wait for its import.

    def build(
        key: PRNGKeyArray, input_size: int, hidden_size: int, values: Mapping[str, Any]
    ) -> tuple[Any, PyTree]:
        """The module, and a carry for it."""
        if arguments == 1:
            module = make(hidden_size, **values)
        else:
            module = make(input_size, hidden_size, rngs=nnx.Rngs(key), **values)
        if not hasattr(module, "initialize_carry"):
            raise ConfigError(f"The cell {name!r} has no initialize_carry. Give one like {_FORMS}.")
        start, shape = module.initialize_carry, (input_size,)
        is_nnx = isinstance(module, nnx.Module)
        return module, start(shape, nnx.Rngs(key)) if is_nnx else start(key, shape)

    def timing(module: Any, dt: Any) -> dict[str, Any]:
        return {"dt": dt} if "dt" in inspect.signature(module.__call__).parameters else {}

    widths: dict[tuple[int, int], int] = {}  # By input and state size, which is all a step sees.

    @functools.cache
    def state_size(input_size: int, hidden_size: int) -> int:
        """The state is the output, and then the carry."""
        sizes = input_size, hidden_size
        carry = jax.eval_shape(lambda: build(jax.random.key(0), *sizes, cell.hyperparameters)[1])
        size = hidden_size + sum(leaf.size for leaf in jax.tree.leaves(carry))
        widths[input_size, size] = hidden_size
        return size

    def init(key: PRNGKeyArray, input_size: int, hidden_size: int) -> PyTree:
        module, carry = build(key, input_size, hidden_size, cell.hyperparameters)
        if isinstance(module, nnx.Module):
            return nnx.to_pure_dict(nnx.state(module, nnx.Param))
        return module.init(key, carry, jnp.zeros(input_size), **timing(module, 1.0))["params"]

    def step(
        params: PyTree, state: Float[Array, " state"], x: Array, dt: Array, **values: Any
    ) -> Float[Array, " state"]:
        if (hidden_size := widths.get((len(x), len(state)))) is None:
            raise ConfigError(f"The state of the cell {name!r} must be as long as its state_size.")
        module, like = build(jax.random.key(0), len(x), hidden_size, values)
        carry = _shaped(like, state[hidden_size:])
        if isinstance(module, nnx.Module):
            own = nnx.state(module, nnx.Param)
            nnx.replace_by_pure_dict(own, params)
            nnx.update(module, own)
            carry, y = module(carry, x, **timing(module, dt))
        else:
            carry, y = module.apply({"params": params}, carry, x, **timing(module, dt))
        if jnp.shape(y) != (hidden_size,):
            raise ConfigError(
                f"The output of the cell {name!r} must be hidden_size ({hidden_size}) wide; got"
                f" shape {jnp.shape(y)}."
            )
        return jnp.concatenate([y, *map(jnp.ravel, jax.tree.leaves(carry))])

    def try_building() -> None:
        module, _ = build(jax.random.key(0), *_TRIAL_SIZES, cell.hyperparameters)
        if isinstance(module, nnx.Module) and arguments == 1:
            warn(f"The cell {name!r} takes no rngs, so every seed gives it the same first weights.")

    cell = Cell(name, init, step, hyperparameters or {}, state_size=state_size)
    arguments = _required_arguments(make, cell.hyperparameters)
    if arguments not in (1, 3) or isinstance(make, linen.Module | nnx.Module):
        raise ConfigError(
            f"The cell {name!r} needs a function that builds it, such as {_FORMS}. Any other"
            " argument needs a default in hyperparameters=."
        )
    with blaming(name, "building the module"):
        jax.eval_shape(try_building)
    return cell


def _required_arguments(make: Any, given: Collection[str]) -> int:
    parameters = inspect.signature(make).parameters.values() if callable(make) else ()
    return sum(p.default is p.empty and p.name not in given for p in parameters)


def _shaped(like: PyTree, vector: Float[Array, " n"]) -> PyTree:
    leaves, tree = jax.tree.flatten(like)
    parts = jnp.split(vector, list(itertools.accumulate(leaf.size for leaf in leaves))[:-1])
    return jax.tree.unflatten(tree, map(jnp.reshape, parts, map(jnp.shape, leaves)))
