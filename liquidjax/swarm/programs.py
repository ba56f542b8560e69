"""Compiles the training loop for a group, once for each shape."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from liquidjax.swarm import loop, machine

# On the loop's many small kernels, LLVM's higher levels double the compiling and gain nothing.
_CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}


class Program:
    """A traced function that compiles when first called, on whichever thread that is."""

    def __init__(self, lowered: jax.stages.Lowered) -> None:
        self._lowered: jax.stages.Lowered | None = lowered
        self._lock = threading.Lock()

    @property
    def is_compiled(self) -> bool:
        return self._lowered is None

    def compile(self) -> jax.stages.Compiled:
        with self._lock:
            if self._lowered is not None:
                options = None if machine.has_accelerator() else _CPU_OPTIONS
                self._compiled, self._lowered = self._lowered.compile(options), None
        return self._compiled


class Programs(NamedTuple):
    start: Program
    epoch: Program
    shapes: PyTree  # Of one member's weights.


def programs_for(
    model: loop.Model, tile: int, members: loop.Member, shared: loop.Shared, epoch_size: int
) -> Programs:
    """The programs for these stacked `members`.

    Call it on the user's thread: JAX's contexts, such as 64-bit mode, are local to a thread.
    """
    leaves, tree = jax.tree.flatten((members, shared))
    abstract = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in leaves)
    context = (jax.config.read("jax_enable_x64"), jax.config.values["jax_default_matmul_precision"])
    return _lower(model, tile, tree, abstract, epoch_size, context)


@functools.lru_cache(maxsize=256)
def _lower(
    model: loop.Model, tile: int, tree: Any, abstract: tuple, epoch_size: int, context: tuple
) -> Programs:
    members, shared = tree.unflatten(abstract)
    count = members.seed.shape[0]
    settings = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), members.settings)
    shapes = jax.eval_shape(lambda settings: model.init(jax.random.key(0), settings), settings)

    def start(members: loop.Member) -> loop.State:
        return _over_members(functools.partial(loop.start, model), count, members)

    def epoch(
        state: loop.State,
        members: loop.Member,
        schedule: loop.Schedule,
        iterations: jax.Array,
        shared: loop.Shared,
    ) -> tuple[loop.State, loop.Info]:
        run = functools.partial(
            loop.run_epoch, model, shapes, tile, iterations=iterations, shared=shared
        )
        return _over_members(run, count, state, members, schedule)

    def integers(*shape: int, dtype: type = np.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    starter = jax.jit(start).lower(members)
    schedule = loop.Schedule(
        integers(count, dtype=np.uint32), integers(count, epoch_size), integers(count)
    )
    stepper = jax.jit(epoch, donate_argnums=0).lower(
        starter.out_info, members, schedule, integers(), shared
    )
    return Programs(Program(starter), Program(stepper), shapes)


def _over_members(function: Callable[..., PyTree], count: int, *stacked: PyTree) -> PyTree:
    if count > 1:
        return jax.vmap(function)(*stacked)
    # `vmap` makes a member compute its optimizer's step on every tile; alone, it can branch.
    result = function(*jax.tree.map(lambda leaf: leaf[0], stacked))
    return jax.tree.map(lambda leaf: leaf[None], result)
