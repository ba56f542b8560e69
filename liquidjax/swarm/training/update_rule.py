"""How a member steps its flat vector of weights, and what it measures as it does."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from liquidjax.optim import catalog
from liquidjax.optim.monitoring.monitor import parameter_names


class UpdateRule(NamedTuple):
    """The static choices in a member's step.

    Attributes:
        optimizer: Its name in `catalog.OPTIMIZERS`.
        metrics: Which of the monitor's metrics each step records.
        scheduled: Whether each step has its own factor on the learning rate.
    """

    optimizer: str = "adamw"
    metrics: tuple[str, ...] = ()
    scheduled: bool = False

    def transformation(
        self, member: Any, shapes: PyTree, sizes: PyTree | None = None
    ) -> optax.GradientTransformation:
        """Clipping and then the optimizer, for a flat vector that `unravel` cuts into `shapes`."""
        entry = catalog.entry(self.optimizer)
        rule = (
            _on_flat(entry.build(member, sizes), shapes) if entry.by_tensor else entry.build(member)
        )
        return optax.chain(optax.clip_by_global_norm(member.gradient_clip), rule)

    def norm_names(self, shapes: PyTree) -> list[str]:
        names = [name for name in ("gradient_norm", "update_norm") if name in self.metrics]
        return names + (parameter_names(shapes) if "parameter_norms" in self.metrics else [])

    def norms(
        self, shapes: PyTree, gradient: Float[Array, " n"], update: Float[Array, " n"]
    ) -> list[Float[Array, ""]]:
        # The gradient's norm is free: XLA shares it with the clipping.
        vectors = {"gradient_norm": gradient, "update_norm": update}
        if "parameter_norms" in self.metrics:
            tensors = jax.tree.leaves(unravel(shapes, gradient))
            vectors |= dict(zip(parameter_names(shapes), tensors, strict=True))
        return [optax.tree.norm(vectors[name]) for name in self.norm_names(shapes)]


def ravel(tree: PyTree) -> Float[Array, " n"]:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def unravel(shapes: PyTree, vector: Float[Array | np.ndarray, " n"]) -> PyTree:
    """Cuts a flat vector into `shapes`, the abstract form of what `Trainable.init` returns."""
    leaves, tree = jax.tree.flatten(shapes)
    ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])[:-1]
    parts = (np if isinstance(vector, np.ndarray) else jnp).split(vector, ends)
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(tree, [p.reshape(x.shape).astype(x.dtype) for p, x in pairs])


def _on_flat(rule: optax.GradientTransformation, shapes: PyTree) -> optax.GradientTransformation:
    def update(gradient: Array, state: optax.OptState, _: Any = None) -> tuple[Array, Any]:
        updates, state = rule.update(unravel(shapes, gradient), state)
        return ravel(updates), state

    return optax.GradientTransformation(lambda params: rule.init(unravel(shapes, params)), update)
