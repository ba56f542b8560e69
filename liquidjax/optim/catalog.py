"""The five optimizers that can be chosen by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from liquidjax.errors import check_choice
from liquidjax.optim.optimizers import bge_adam, hn_adam

DIMENSIONS = ("learning_rate", "momentum", "weight_decay", "epsilon")


class Entry(NamedTuple):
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
    "adamw": Entry(
        _adamw,
        ignores=(),
        adapts=("each weight's step size",),
        good_for="A first choice; its weight decay restrains a network that overfits.",
    ),
    "adam": Entry(
        lambda h: optax.adam(h.learning_rate, b1=h.momentum, eps=h.epsilon),
        ignores=("weight_decay",),
        adapts=("each weight's step size",),
        good_for="Gradients of very different sizes, where no weight decay is wanted.",
    ),
    "sgd": Entry(
        lambda h: optax.sgd(h.learning_rate, momentum=h.momentum),
        ignores=("weight_decay", "epsilon"),
        adapts=(),
        good_for="Tight memory, where there is time to tune the learning rate.",
    ),
    "hn_adam": Entry(
        lambda h: hn_adam(h.learning_rate, b1=h.momentum, eps=h.epsilon),
        ignores=("weight_decay",),
        adapts=("each weight's step size", "the norm that scales it"),
        good_for="Gradients with rare large values, which its higher norm damps.",
    ),
    "bge_adam": Entry(
        lambda h, sizes=None: bge_adam(h.learning_rate, eps=h.epsilon, seed=h.seed, sizes=sizes),
        ignores=("momentum", "weight_decay"),
        adapts=("each weight's step size", "how long each tensor remembers"),
        good_for="Gradients that change quickly, since it then shortens its memory.",
        by_tensor=True,
    ),
}


def entry(name: str) -> Entry:
    check_choice("optimizer", name, OPTIMIZERS)
    return OPTIMIZERS[name]
