"""Compiles the training loop for a group, once for each shape."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from liquidjax import machine
from liquidjax.machine import known_options
from liquidjax.optim.optimizers import Recipe
from liquidjax.swarm.training import loop
from liquidjax.swarm.training.loop import UpdateRule
from liquidjax.swarm.training.native import NativeLoop
from liquidjax.swarm.training.network import PaddedNetwork
from liquidjax.swarm.units import Units

_CPU_OPTIONS: dict[str, Any] = {
    # On the loop's many small kernels, LLVM's higher levels compile for longer and gain nothing.
    "xla_backend_optimization_level": 1,
    "xla_cpu_prefer_vector_width": 512,  # About 5% where there is AVX-512, and harmless elsewhere.
}
_CONTEXT = ("jax_enable_x64", "jax_default_matmul_precision")


class Job(NamedTuple):
    """Members that train as one vmapped batch, and the memory that they should need.

    `labels` tell the members apart in summary lines and in TensorBoard. All start from
    `first_params`, if there are any, and not from their own draws. A `native` job is one member for
    the CPU kernel, which uses as many `threads` as the trainer has for it at the time. Its losses
    and outputs are reported in the user's `units`. The batch also has `idle` places, which train
    nothing, and it validates by its `tile` unless it has a `validation_tile`.
    """

    model: loop.Trainable
    tile: int
    members: Sequence[loop.Member]
    bytes: int = 0
    optimizer: str | Recipe = "adamw"
    labels: Sequence[str] = ()
    first_params: Float[np.ndarray, " n"] | None = None
    native: bool = False
    threads: ctypes.c_int64 = ctypes.c_int64(1)
    units: Units = Units()
    idle: int = 0
    validation_tile: int | None = None


class Program:
    """A traced function that compiles when first called, on whichever thread that is."""

    def __init__(self, lowered: jax.stages.Lowered) -> None:
        self._lowered: jax.stages.Lowered | None = lowered
        self._options = None if machine.has_accelerator() else _cpu_options()
        self._lock = threading.Lock()

    @property
    def is_compiled(self) -> bool:
        return self._lowered is None

    def compile(self) -> jax.stages.Compiled:
        with self._lock:
            if self._lowered is not None:
                self._compiled, self._lowered = self._lowered.compile(self._options), None
        return self._compiled


@functools.cache
def _cpu_options() -> dict[str, Any]:
    return known_options(_CPU_OPTIONS)


class NativeProgram(NamedTuple):
    """The kernel is one program for every shape, and it is compiled already."""

    function: Callable[..., Any]
    is_compiled: bool = True

    def compile(self) -> Callable[..., Any]:
        return self.function


class Programs(NamedTuple):
    """A group's two programs, and the shapes of one member's weights."""

    start: Program | NativeProgram
    epoch: Program | NativeProgram
    shapes: PyTree  # Of one member's weights.


def stacked(members: Sequence[loop.Member], shared: loop.Shared, native: bool) -> loop.Member:
    """The members as a program takes them, on the device that holds `shared`.

    The kernel takes them on the host, and since it pads nothing, it has no use for `traced`.
    """

    def stack(*values: Any) -> np.ndarray:
        array = np.stack(values)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))

    if native:
        return jax.tree.map(stack, *(member._replace(traced=None) for member in members))
    return jax.device_put(jax.tree.map(stack, *members), shared.train.x.sharding)


def programs_for(
    job: Job, members: loop.Member, shared: loop.Shared, epoch_size: int, rule: UpdateRule
) -> Programs:
    """The programs for these stacked `members`.

    Call it on the user's thread: JAX's contexts, such as 64-bit mode, are local to a thread.
    """
    if job.native:
        assert isinstance(job.model, PaddedNetwork)
        native = NativeLoop(job.model, rule, job.tile, job.threads)
        return Programs(NativeProgram(native.start), NativeProgram(native.run_epoch), native.shapes)
    context = machine.has_accelerator(), *(getattr(jax.config, name) for name in _CONTEXT)
    shapes = _Abstract.of(members), _Abstract.of(shared)
    return _lower(job.model, rule, job.tile, job.validation_tile, *shapes, epoch_size, context)


class _Abstract(NamedTuple):
    """A pytree's shapes and placement, in a hashable form."""

    leaves: tuple[jax.ShapeDtypeStruct, ...]
    structure: Any

    @classmethod
    def of(cls, tree: PyTree) -> "_Abstract":
        leaves, structure = jax.tree.flatten(tree)
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in leaves)
        return cls(tuple(shapes), structure)

    @property
    def tree(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaves)


@functools.lru_cache(maxsize=256)
def _lower_start(
    model: loop.Trainable, optimizer: str | Recipe, members: _Abstract, context: tuple
) -> tuple[Program, loop.State, PyTree]:
    """The program that starts a group, with the shapes of its state and of one member's weights."""

    def start(members: loop.Member) -> loop.State:
        return _over_members(functools.partial(loop.start, model, UpdateRule(optimizer)), members)

    def weights(members: loop.Member) -> PyTree:
        return model.init(jax.random.key(0), jax.tree.map(lambda x: x[0], members.traced))

    lowered = jax.jit(start).lower(members.tree)
    return Program(lowered), lowered.out_info, jax.eval_shape(weights, members.tree)


@functools.lru_cache(maxsize=256)
def _lower(
    model: loop.Trainable,
    rule: UpdateRule,
    tile: int,
    validation_tile: int | None,
    members: _Abstract,
    shared: _Abstract,
    epoch_size: int,
    context: tuple,
) -> Programs:
    start, state, shapes = _lower_start(model, rule.optimizer, members, context)

    def epoch(
        state: loop.State,
        members: loop.Member,
        order: loop.EpochOrder,
        iterations: jax.Array,
        shared: loop.Shared,
    ) -> tuple[loop.State, loop.Info]:
        def run(*own: Any) -> tuple[loop.State, loop.Info]:
            arguments: tuple = *own, iterations, shared, validation_tile
            return loop.run_epoch(model, rule, shapes, tile, *arguments)

        return _over_members(run, state, members, order)

    def array(*shape: int, dtype: Any = np.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    count = members.leaves[0].shape[0]
    rates = array(count, epoch_size, dtype=state.best_loss.dtype) if rule.scheduled else None
    order = loop.EpochOrder(
        array(count, dtype=np.uint32), array(count, epoch_size), array(count), rates
    )
    lowered = jax.jit(epoch, donate_argnums=0).lower(
        state, members.tree, order, array(), shared.tree
    )
    return Programs(start, Program(lowered), shapes)


def _over_members(function: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(*stacked)
    # `vmap` makes a member compute its optimizer's step on every tile; alone, it can branch.
    result = function(*jax.tree.map(lambda leaf: leaf[0], stacked))
    return jax.tree.map(lambda leaf: leaf[None], result)
