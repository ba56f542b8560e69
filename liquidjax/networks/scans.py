"""The scan over a sequence's steps, in the form that suits the device."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import PyTree

from liquidjax import machine

Carry = TypeVar("Carry")

# An accelerator pays for each trip of a loop, and can fuse a step's end with the next one's start.
# A CPU gains nothing from that, and would compile for several times as long.
STEPS_A_TRIP = 8


def over_time(
    step: Callable[[Carry, PyTree], tuple[Carry, PyTree]],
    start: Carry,
    inputs: PyTree,
    reverse: bool = False,
) -> tuple[Carry, PyTree]:
    """`jax.lax.scan`, which on an accelerator takes several steps in each trip of its loop."""
    unroll = STEPS_A_TRIP if machine.has_accelerator() else 1
    return jax.lax.scan(step, start, inputs, reverse=reverse, unroll=unroll)
