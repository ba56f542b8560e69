"""HN-Adam and BGE-Adam, and the five optimizers that can be chosen by name.

Both rules are known from public implementations of their papers, not from the papers' text, so
each docstring prints the rule that is used.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from liquidjax.errors import ConfigError, check_choice, check_number

Scalar = float | Float[Array, ""]
DIMENSIONS = ("learning_rate", "momentum", "weight_decay", "epsilon")


class HNAdamState(NamedTuple):
    """HN-Adam's moments, and the largest that the second has been."""

    m: optax.Updates
    v: optax.Updates
    largest_v: optax.Updates


class BGEAdamState(NamedTuple):
    """What BGE-Adam carries from step to step."""

    steps: Int[Array, ""]
    m: optax.Updates
    v: optax.Updates
    p: optax.Updates


def hn_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    norm: Scalar = 3.0,
) -> optax.GradientTransformation:
    """HN-Adam (Reyad, Sarhan and Arafa 2023): Adam under a norm that adapts for each weight.

    With `m₋` the previous momentum, and no bias correction:

        m = β₁ m₋ + (1 − β₁) g
        Λ = Λ₀ − |m₋| / max(|m₋|, |g|)
        v = β₂ v + (1 − β₂) |g|^Λ
        θ −= η m / (v^(1/Λ) + ε)       with the running maximum of v where Λ < 2

    Args:
        learning_rate: η, a number or a schedule.
        b1, b2: β₁ and β₂, the shares of `m` and of `v` that each step keeps.
        eps: ε, which keeps the divisor above zero.
        norm: Λ₀, from 2 to 4. Near 2 the steps are unstable where gradients are small.

    Returns:
        The optimizer, as an optax transformation.
    """
    _check("learning_rate", learning_rate, at_least=0)
    _check("b1", b1, at_least=0, below=1)
    _check("b2", b2, at_least=0, below=1)
    _check("eps", eps, above=0)
    _check("norm", norm)
    if not isinstance(norm, jax.Array) and not 2 <= norm <= 4:
        raise ConfigError(f"norm must be from 2 to 4; got {norm!r}.")

    def init(params: optax.Params) -> HNAdamState:
        return HNAdamState(*(optax.tree.zeros_like(params) for _ in range(3)))

    def rule(g: Array, m: Array, v: Array, largest_v: Array) -> tuple[Array, ...]:
        larger = jnp.maximum(jnp.abs(m), jnp.abs(g))
        power = norm - jnp.abs(m) / jnp.where(larger > 0, larger, 1)
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * jnp.abs(g) ** power
        largest_v = jnp.maximum(largest_v, v)
        return m / (jnp.where(power < 2, largest_v, v) ** (1 / power) + eps), m, v, largest_v

    def update(
        grads: optax.Updates, state: HNAdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, HNAdamState]:
        steps, *moments = _map_to_four(rule, grads, *state)
        return steps, HNAdamState(*moments)

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )


def bge_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1_range: tuple[Scalar, Scalar] = (0.5, 0.9),
    b2_range: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    noise: Scalar = 0.01,
    seed: int | Int[Array, ""] = 0,
    sizes: PyTree | None = None,
) -> optax.GradientTransformation:
    """BGE-Adam (Shao et al. 2024): Adam that forgets faster when the gradient changes.

    For each tensor, with `m₋` the previous momentum, at step `t`:

        r = ‖g − m₋‖ / (‖m₋‖ + 1e-8)
        β = low + (high − low)(1 − r)       for β₁ and β₂, each clipped to its range
        m = β₁ m₋ + (1 − β₁) g
        v = β₂ v + (1 − β₂) g²
        p = (p + g) / 2
        e = 1 + noise · the mean of one standard normal an element
        θ −= η e √(1 − β₂ᵗ) / (1 − β₁ᵗ) · p / (√v + ε)

    Args:
        learning_rate: η, a number or a schedule.
        b1_range: The lowest and highest β₁.
        b2_range: The lowest and highest β₂.
        eps: ε, which keeps the divisor above zero.
        noise: The weight of the noise in `e`.
        seed: With the step and a tensor's name, it fixes that tensor's noise.
        sizes: For weights padded with zeros, a like tree of each tensor's true number of elements.

    Returns:
        The optimizer, as an optax transformation.
    """
    _check("learning_rate", learning_rate, at_least=0)
    _check_range("b1_range", b1_range)
    _check_range("b2_range", b2_range)
    _check("eps", eps, above=0)
    _check("noise", noise, at_least=0)
    _check("seed", seed, whole=True, at_least=0, below=2**31)

    def init(params: optax.Params) -> BGEAdamState:
        moments = (optax.tree.zeros_like(params) for _ in range(3))
        return BGEAdamState(jnp.zeros((), jnp.int32), *moments)

    def update(
        grads: optax.Updates, state: BGEAdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, BGEAdamState]:
        t = optax.safe_increment(state.steps)

        def rule(g: Array, m: Array, v: Array, p: Array, z: Array, size: Any) -> tuple[Array, ...]:
            r = optax.tree.norm(g - m) / (optax.tree.norm(m) + 1e-8)
            calm = jnp.clip(1 - r, 0, 1)
            b1, b2 = (low + (high - low) * calm for low, high in (b1_range, b2_range))
            m = b1 * m + (1 - b1) * g
            v = b2 * v + (1 - b2) * g**2
            p = (p + g) / 2
            # The mean of n standard normals is distributed as one of them over √n.
            e = 1 + noise * z / jnp.sqrt(jnp.maximum(size, 1).astype(z.dtype))
            return e * jnp.sqrt(1 - b2**t) / (1 - b1**t) * p / (jnp.sqrt(v) + eps), m, v, p

        counts = jax.tree.map(jnp.size, grads) if sizes is None else sizes
        draws = normal_for_each(grads, seed, t)
        steps, *moments = _map_to_four(rule, grads, *state[1:], draws, counts)
        return steps, BGEAdamState(t, *moments)

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )


def normal_for_each(tree: PyTree, seed: int | Int[Array, ""], step: Int[Array, ""]) -> PyTree:
    """A standard normal for each leaf, keyed by its name, so that other leaves cannot change it."""
    leaves, structure = jax.tree.flatten_with_path(tree)
    names = [zlib.crc32(jax.tree_util.keystr(path).encode()) for path, _ in leaves]

    def draw(name: Array) -> Float[Array, ""]:
        # The key is put together rather than folded in: each round of hashing is much to compile.
        words = jnp.stack([name ^ jnp.asarray(seed).astype(jnp.uint32), step.astype(jnp.uint32)])
        return jax.random.normal(jax.random.wrap_key_data(words, impl="threefry2x32"))

    draws = jax.vmap(draw)(jnp.asarray(np.array(names, np.uint32)))
    return jax.tree.unflatten(structure, jnp.unstack(draws))


def _map_to_four(rule: Any, grads: PyTree, *others: PyTree) -> tuple[PyTree, ...]:
    """Applies a rule that gives a tensor's step and three moments; returns a tree of each."""

    def apply(g: Array, *rest: Any) -> tuple[Array, ...]:
        return tuple(result.astype(jnp.result_type(g)) for result in rule(g, *rest))

    results = jax.tree.map(apply, grads, *others)
    return jax.tree.transpose(jax.tree.structure(grads), jax.tree.structure((0,) * 4), results)


def _check(name: str, value: Any, **limits: Any) -> None:
    """Checks a plain number. An array may be traced, and a schedule has no one value."""
    if not (isinstance(value, jax.Array) or (name == "learning_rate" and callable(value))):
        check_number(name, value, **limits)


def _check_range(name: str, ends: Any) -> None:
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise ConfigError(f"{name} must be a pair (low, high); got {ends!r}.")
    for end in ends:
        _check(f"An end of {name}", end, at_least=0, below=1)
    if not any(isinstance(end, jax.Array) for end in ends) and ends[0] > ends[1]:
        raise ConfigError(f"{name} {ends!r} ends below where it starts.")


class Recipe(NamedTuple):
    """One optimizer.

    Attributes:
        build: Takes anything that has `DIMENSIONS` and `seed` as attributes, traced or not. If
            `by_tensor`, it also takes the tensors' true sizes.
        ignores: Those of `DIMENSIONS` that its rule has no place for.
        adapts: What it adjusts by itself as it trains.
        good_for: When to choose it.
        by_tensor: Whether it must see each tensor; the others work on any flat vector.
    """

    build: Callable[..., optax.GradientTransformation]
    ignores: tuple[str, ...]
    adapts: tuple[str, ...]
    good_for: str
    by_tensor: bool = False


def _adamw(h: Any) -> optax.GradientTransformation:
    return optax.adamw(h.learning_rate, b1=h.momentum, eps=h.epsilon, weight_decay=h.weight_decay)


OPTIMIZERS = {
    "adamw": Recipe(
        _adamw,
        ignores=(),
        adapts=("each weight's step size",),
        good_for="A first choice; its weight decay restrains a network that overfits.",
    ),
    "adam": Recipe(
        lambda h: optax.adam(h.learning_rate, b1=h.momentum, eps=h.epsilon),
        ignores=("weight_decay",),
        adapts=("each weight's step size",),
        good_for="Gradients of very different sizes, where no weight decay is wanted.",
    ),
    "sgd": Recipe(
        lambda h: optax.sgd(h.learning_rate, momentum=h.momentum),
        ignores=("weight_decay", "epsilon"),
        adapts=(),
        good_for="Tight memory, where there is time to tune the learning rate.",
    ),
    "hn_adam": Recipe(
        lambda h: hn_adam(h.learning_rate, b1=h.momentum, eps=h.epsilon),
        ignores=("weight_decay",),
        adapts=("each weight's step size", "the norm that scales it"),
        good_for="Gradients with rare large values, which its higher norm damps.",
    ),
    "bge_adam": Recipe(
        lambda h, sizes=None: bge_adam(h.learning_rate, eps=h.epsilon, seed=h.seed, sizes=sizes),
        ignores=("momentum", "weight_decay"),
        adapts=("each weight's step size", "how long each tensor remembers"),
        good_for="Gradients that change quickly, since it then shortens its memory.",
        by_tensor=True,
    ),
}


def recipe(name: str | Recipe) -> Recipe:
    """An optimizer that has no name is its own entry."""
    if isinstance(name, Recipe):
        return name
    check_choice("optimizer", name, OPTIMIZERS)
    return OPTIMIZERS[name]
