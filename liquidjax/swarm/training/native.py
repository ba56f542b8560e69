"""`loop.start` and `loop.run_epoch` for a group of one, on the CPU kernel.

The kernel has the usual losses and optimizers. For any other it calls back into compiled JAX.
"""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from liquidjax import hyperparameters, machine
from liquidjax.kernel import structs
from liquidjax.kernel.network import Flat, FusedNetwork
from liquidjax.swarm import losses
from liquidjax.swarm.data.arrays import Arrays
from liquidjax.swarm.quantiles import Pinball
from liquidjax.swarm.training import loop
from liquidjax.swarm.training.network import STRETCH, PaddedNetwork

_LOSSES = {
    "mse": structs.Loss.MSE,
    "binary_cross_entropy": structs.Loss.BINARY_CROSS_ENTROPY,
    "cross_entropy": structs.Loss.CROSS_ENTROPY,
}
_RULES: dict[Any, int] = {
    "adamw": structs.Rule.ADAMW,
    "adam": structs.Rule.ADAMW,
    "sgd": structs.Rule.SGD,
}
_TRACE = ("weight", "loss", "gradient_norm", "update_norm")
# The kernel does its own arithmetic, so it would ignore any hyperparameter but these.
_IMPLEMENTED = {
    *("hidden_size", "backbone_depth", "backbone_width", "tau_min", "tau_max", "dropout"),
    *("seed", "batch_size", "learning_rate", "gradient_clip"),
    *("weight_decay", "momentum", "epsilon", "anneal", "input_l1", "dt_zero", "time_scale"),
}


def unimplemented(values: Mapping[str, Any]) -> tuple[str, ...]:
    """The hyperparameters that the kernel lacks, and that `values` move from their defaults."""
    return tuple(
        name
        for name, row in hyperparameters.of("cfc", "training").items()
        if name not in _IMPLEMENTED and values.get(name, row.default) != row.default
    )


class Moments(NamedTuple):
    """The state of one of the kernel's own optimizers."""

    steps: Int[np.ndarray, ""]
    mean: Flat
    variance: Flat | None


class NativeLoop:
    """Its methods take and give what the compiled programs do, with a member axis of length one.

    Make it on the user's thread. `threads` is read all through an epoch, and zero ends it.
    """

    def __init__(
        self, model: PaddedNetwork, rule: loop.UpdateRule, tile: int, threads: ctypes.c_int64
    ) -> None:
        self._model, self._rule, self._tile, self._threads = model, rule, tile, threads
        self._dtype = np.dtype(jax.dtypes.canonicalize_dtype(float))
        self._network = FusedNetwork(model.family, model.envelope, self._dtype)
        self._width = model.envelope.output_size or 0
        self._errors: list[BaseException] = []
        self.shapes = self._network.shapes

    def start(self, members: loop.Member) -> loop.State:
        member = _only(members)
        params = self._network.init(int(member.seed))
        if self._rule.optimizer in _RULES:
            variance = None if self._rule.optimizer == "sgd" else np.zeros_like(params)
            moments = Moments(np.zeros((), np.int32), np.zeros_like(params), variance)
        else:
            with machine.in_precision(self._dtype):
                moments = _start_rule(self._called_rule, member, params)
        return _as_group(loop.State._make([params, moments, params, self._dtype.type(np.inf)]))

    def run_epoch(
        self,
        state: loop.State,
        members: loop.Member,
        order: loop.EpochOrder,
        iterations: np.int32,
        shared: loop.Shared,
    ) -> tuple[loop.State, loop.Info]:
        self._network.adapt(shared.frozen)
        state, member, order = _only((state, members, order))
        index = np.asarray(order.sequences[: order.taken if iterations else 0], np.int32)
        state, totals, trace = self._train(state, member, order, self._work(shared.train, index))
        val_loss = train_loss = self._mean_loss(totals)
        if shared.validation is None:
            outputs, improved = None, bool(np.isfinite(state.params).all())
        else:
            val_loss, outputs = self._validate(state.params, shared.validation, member.portion)
            improved = bool(val_loss < state.best_loss and order.taken > 0)
        if self._errors:
            raise self._errors.pop()
        if improved:
            state = state._replace(best_params=state.params, best_loss=val_loss)
        counts = loop.Counts._make([len(trace), len(index), totals.positions])
        info = train_loss, val_loss, improved, outputs, counts, self._recorded(trace)
        return _as_group((state, loop.Info._make(info)))

    def _train(
        self, state: Any, member: Any, order: Any, work: structs.Work
    ) -> tuple[loop.State, structs.Totals, Float[np.ndarray, "steps columns"]]:
        params, moments = np.array(state.params), jax.tree.map(_copy, state.optimizer)
        ends = self._network.tensor_ends
        tensors = len(ends) if "parameter_norms" in self._rule.metrics else 0
        batch_size = int(member.batch_size)
        trace = np.zeros((-(-work.count // batch_size), len(_TRACE) + tensors), self._dtype)
        epoch = structs.Epoch(
            batch_size=batch_size,
            salt=int(order.salt),
            first=0 if member.portion is None else int(member.portion.first),
            factors=order.factors,
            tensors=tensors,
            tensor_ends=ends,
            trace=trace,
        )

        def update(gradient_at: int, _: int) -> None:
            nonlocal moments
            gradient = structs.view(gradient_at, self._dtype, len(params))
            gradient[:], moments = _update(self._called_rule, member, gradient, moments, params)

        is_own = isinstance(moments, Moments)
        rule = self._update_rule(member, structs.RuleCallback(self._guarded(update)))
        own = moments._asdict() | {"steps": int(moments.steps)} if is_own else {}
        flat = structs.State(size=len(params), params=params, **own)
        totals = self._network.train(work, epoch, rule, flat)
        moments = moments._replace(steps=np.int32(flat.steps)) if is_own else moments
        return state._replace(params=params, optimizer=moments), totals, trace[trace[:, 0] > 0]

    def _validate(
        self, params: Any, arrays: Arrays, portion: loop.Portion | None
    ) -> tuple[Any, Float[np.ndarray, "targets outputs"] | None]:
        held_out = np.arange(len(arrays.starts)) if portion is None else portion.held_out
        index, outputs = np.asarray(held_out[held_out >= 0], np.int32), None
        if self._model.keeps_outputs:
            targets = np.diff(arrays.places)[index].sum()
            outputs = np.zeros((targets, self._width), self._dtype)
        work = self._work(arrays, index, min(STRETCH, arrays.longest))
        return self._mean_loss(self._network.infer(work, params, outputs)), outputs

    def _mean_loss(self, totals: structs.Totals) -> Any:
        with np.errstate(all="ignore"):
            return np.divide(totals.loss, totals.weight).astype(self._dtype)

    def _recorded(self, trace: np.ndarray) -> Float[np.ndarray, "steps columns"] | None:
        """The columns of the kernel's trace that the rule asks for."""
        unasked = [i for i, name in enumerate(_TRACE) if i > 1 and name not in self._rule.metrics]
        return np.delete(trace, unasked, axis=1) if self._rule.metrics else None

    def _work(
        self, arrays: Arrays, index: Int[np.ndarray, " n"], stretch: int | None = None
    ) -> structs.Work:
        named = dict(vars(jax.tree.map(np.asarray, arrays)))
        for name in ("x", "dt", "y", "weight"):
            if named[name] is not None:
                named[name] = np.ascontiguousarray(named[name], self._dtype)
        del named["steps"]
        sizes = {"features": arrays.x.shape[1], "columns": arrays.y.shape[1]}
        most = arrays.most_steps(self._tile, stretch) if arrays.has_step_targets else self._tile
        return structs.Work(
            arrays=structs.Arrays(**sizes, outputs=self._width, **named),
            loss=self._loss(most, sizes["columns"]),
            index=index,
            count=len(index),
            tile=self._tile,
            stretch=stretch or arrays.longest,
            threads=ctypes.pointer(self._threads),
        )

    def _loss(self, most: int, columns: int) -> structs.Loss:
        target_loss = self._model.target_loss
        if isinstance(target_loss, Pinball):
            given = {name: np.array(own, self._dtype) for name, own in vars(target_loss).items()}
            return structs.Loss(kind=structs.Loss.PINBALL, **given)
        if target_loss in losses.NAMES.values():
            target_loss = losses.ByOutput(target_loss.__name__, (1.0,) * columns, (1.0,) * columns)
        if isinstance(target_loss, losses.ByOutput) and target_loss.name in _LOSSES:
            is_binary = target_loss.name == "cross_entropy" and columns == 1
            return structs.Loss(
                kind=_LOSSES["binary_cross_entropy" if is_binary else target_loss.name],
                learnt=np.array(target_loss.learnt, self._dtype),
                reported=np.array(target_loss.reported, self._dtype),
            )

        def score(count: int, *addresses: int) -> float:
            shapes = (count, self._width), (count, columns), (count,)
            arrays = [
                structs.view(at, self._dtype, *shape)
                for at, shape in zip(addresses, shapes, strict=True)
            ]
            # Targets with no weight fill a short tile, so that there is one shape to compile.
            whole = [np.pad(a, [(0, most - count), (0, 0)][: a.ndim]) for a in arrays]
            total, gradient = _score(target_loss, *whole if count < most else arrays)
            arrays[0][:] = np.asarray(gradient)[:count]
            return float(total)

        callback = structs.LossCallback(self._guarded(score))
        return structs.Loss(kind=structs.Loss.CALLBACK, callback=callback)

    def _update_rule(self, member: loop.Member, callback: Any) -> structs.Rule:
        names = ("learning_rate", "gradient_clip", "momentum", "epsilon", "input_l1")
        return structs.Rule(
            kind=_RULES.get(self._rule.optimizer, structs.Rule.CALLBACK),
            callback=callback,
            weight_decay=float(member.weight_decay) if self._rule.optimizer == "adamw" else 0,
            **{name: float(getattr(member, name)) for name in names},
        )

    @functools.cached_property
    def _called_rule(self) -> "_CalledRule":
        leaves, structure = jax.tree.flatten(self.shapes)
        return _CalledRule(loop.UpdateRule(self._rule.optimizer), tuple(leaves), structure)

    def _guarded(self, callback: Callable[..., float | None]) -> Callable[..., float | None]:
        """An exception cannot pass through C++, so it waits for the epoch's end."""

        def guarded(*arguments: int) -> float | None:
            try:
                with machine.in_precision(self._dtype):
                    return np.nan if self._errors else callback(*arguments)
            except BaseException as error:
                self._errors.append(error)
                return np.nan

        return guarded


@dataclasses.dataclass(frozen=True)
class _CalledRule:
    """An update rule for weights of some shapes, in a hashable form."""

    rule: loop.UpdateRule
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    structure: Any

    def of(self, member: loop.Member) -> Any:
        return self.rule.transformation(member, jax.tree.unflatten(self.structure, self.leaves))


@functools.partial(jax.jit, static_argnums=0)
def _start_rule(rule: _CalledRule, member: loop.Member, params: Array) -> PyTree:
    return rule.of(member).init(params)


@functools.partial(jax.jit, static_argnums=0)
def _update(rule: _CalledRule, member: loop.Member, *arguments: PyTree) -> tuple[Array, PyTree]:
    return rule.of(member).update(*arguments)


_score = jax.jit(jax.value_and_grad(losses.weighted_sum, argnums=1), static_argnums=0)


def _copy(leaf: Any) -> Any:
    return np.array(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _as_array(leaf: Any) -> Any:
    """NumPy cannot hold a random key, which an optimizer's state may have."""
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return leaf if is_key else np.asarray(leaf)


def _only(group: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: _as_array(leaf)[0], group)


def _as_group(member: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: _as_array(leaf)[None], member)
