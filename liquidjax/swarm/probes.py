"""What tells one cell's code from another's, since a file holds none: its answers to fixed inputs.

A hash of its program would change with JAX's version, and then a stored model would not open.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from liquidjax.networks import Family, Spec, Steps

# For each of several steps: a sum over the next state, and how far rounding may move that.
Answers = Sequence[Sequence[float | None]]

_STEPS = 192
_ROUNDING = 1e-4
_NUDGE = 1e-5


def outputs(family: Family, spec: Spec, params: PyTree | None) -> Float[np.ndarray, " n"]:
    """A network's outputs for a fixed sequence.

    Without `params`, they are those of its first weights.
    """
    rng, [traced] = np.random.RandomState(0), family.traced(spec, [spec])
    x, dt = rng.normal(size=(4, spec.input_size)), rng.uniform(0.5, 2, 4)

    def run(params: PyTree | None) -> Array:
        params = family.init(jax.random.key(0), spec, traced) if params is None else params
        steps = Steps(jnp.asarray(x), jnp.asarray(dt))
        return family.scan(spec, params, traced, jnp.zeros(spec.state_size), steps)[0]

    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(run)(params), float)[:, :4].ravel()


def steps(family: Family, spec: Spec, params: PyTree | None) -> Answers:
    """The answers for single steps, from states and inputs of many sizes, and gaps from zero up.

    Without `params`, the weights are the first ones with some noise, so that none is zero.
    """
    rng, [traced] = np.random.RandomState(0), family.traced(spec, [spec])
    sizes = 10 ** rng.uniform(-1.5, 1.5, (2, _STEPS, 1))
    states = sizes[0] * rng.normal(size=(_STEPS, spec.state_size))
    x = sizes[1] * rng.normal(size=(_STEPS, spec.input_size))
    dt = np.append(0, np.geomspace(1e-6, 1e9, _STEPS - 1))
    mix = rng.uniform(0.5, 1, spec.state_size) * rng.choice([-1, 1], spec.state_size)
    noise = jax.tree.map(lambda leaf: rng.normal(0, 0.1, leaf.shape), family.shapes(spec))

    def one(params: PyTree, state: Array, x: Array, dt: Array) -> Array:
        return family.scan(spec, params, traced, state, Steps(x[None], dt[None]))[1]

    @jax.jit
    def run(params: PyTree | None, *given: Array) -> Float[Array, "steps state"]:
        if params is None:
            params = jax.tree.map(jnp.add, family.init(jax.random.key(0), spec, traced), noise)
        return jax.vmap(functools.partial(one, params))(*given)

    with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        after, nudged = (
            np.asarray(run(params, by * states, by * x, by * dt), float) for by in (1, 1 + _NUDGE)
        )
        size = np.linalg.norm(after, axis=1) + np.linalg.norm(states, axis=1) / 100
        slack = _ROUNDING * size + np.linalg.norm(nudged - after, axis=1)
        found = np.stack([after @ mix, slack], axis=1)
    return [row.tolist() if np.isfinite(row).all() else [None, None] for row in found]


def differ(stored: Answers | None, found: Answers) -> bool:
    """Whether any step that both could take differs by more than rounding."""
    if stored is None:
        return False
    (old, old_slack), (new, new_slack) = np.array(stored, float).T, np.array(found, float).T
    return bool((np.abs(new - old) > old_slack + new_slack).any())
