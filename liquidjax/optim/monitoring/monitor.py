"""The monitor's pure half: what a compiled training step records, and what can be read from it."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int, PyTree

from liquidjax.errors import ConfigError, check_number, unknown_name
from liquidjax.optim.monitoring import flags, window
from liquidjax.optim.monitoring.flags import Thresholds
from liquidjax.optim.monitoring.window import Number, Ring, Statistics

METRICS = ("loss", "learning_rate", "gradient_norm", "parameter_norms", "update_norm")


class MonitorState(NamedTuple):
    """What a `Monitor` has recorded. It is a pytree, to be carried through training."""

    steps: Int[Array, ""]
    rings: dict[str, Ring]


class MonitoredState(NamedTuple):
    """The state of an optimizer that `Monitor.wrap` has wrapped."""

    inner: optax.OptState
    monitor: MonitorState


@dataclasses.dataclass(frozen=True)
class Monitor:
    """Watches any model train. Hashable; its methods are pure, for `jit`, `scan` and `vmap`.

    Attributes:
        window: How many of the latest values of each metric are kept.
        metrics: Which to track. "parameter_norms" stands for a gradient norm for each parameter,
            named like "gradient_norm/readout/kernel".
        thresholds: When each flag is raised.
    """

    window: int = 100
    metrics: Collection[str] = METRICS
    thresholds: Thresholds = dataclasses.field(default_factory=Thresholds)

    def __post_init__(self) -> None:
        if not isinstance(self.thresholds, Thresholds):
            raise ConfigError(f"thresholds must be an optim.Thresholds; got {self.thresholds!r}.")
        check_number("window", self.window, whole=True, at_least=1)
        if isinstance(self.metrics, str):
            raise ConfigError(f"metrics is a list of names; write [{self.metrics!r}].")
        if not isinstance(self.metrics, Collection):
            raise ConfigError(f"metrics must be a list of names; got {self.metrics!r}.")
        for name in self.metrics:
            if name not in METRICS:
                raise unknown_name("metric", name, METRICS)
        object.__setattr__(self, "metrics", tuple(self.metrics))

    def init(self, params: PyTree = None) -> MonitorState:
        """Returns an empty state, which also serves to reset. `params` gives the weights' names."""
        names = [name for name in self.metrics if name != "parameter_norms"]
        if "parameter_norms" in self.metrics:
            names += parameter_names(params)
        rings = {name: Ring.empty(self.window) for name in names}
        return MonitorState(jnp.zeros((), jnp.int32), rings)

    def update(
        self,
        state: MonitorState,
        loss: Number | None = None,
        grads: PyTree = None,
        updates: PyTree = None,
        learning_rate: Number | None = None,
    ) -> MonitorState:
        """Records one step. What is None is left out.

        Args:
            state: From `init`, or from the last step.
            loss, learning_rate: The step's, each a scalar.
            grads: The gradients before clipping, shaped as the weights.
            updates: What the optimizer adds to the weights.

        Returns:
            The next state.
        """
        values = {"loss": loss, "learning_rate": learning_rate}
        if grads is not None and "gradient_norm" in state.rings:
            values["gradient_norm"] = _norm(grads)
        if updates is not None and "update_norm" in state.rings:
            values["update_norm"] = _norm(updates)
        if grads is not None and "parameter_norms" in self.metrics:
            # `nnx.Optimizer` gives `init` variables, whose array is their "value", and us arrays.
            places = {name.removesuffix("/value"): name for name in state.rings}
            names = [n if n in state.rings else places.get(n, n) for n in parameter_names(grads)]
            leaves = dict(zip(names, jax.tree.leaves(grads), strict=True))
            if strangers := [name for name in leaves if name not in state.rings]:
                raise ConfigError(
                    f"The monitor has no place for {strangers[0]!r}. Give `init` the parameters."
                )
            values |= {name: _norm(leaf) for name, leaf in leaves.items()}
        return MonitorState(state.steps + 1, _pushed(state.rings, values))

    def record_loss(self, state: MonitorState, loss: Number) -> MonitorState:
        """Returns `state` with one more scalar `loss` recorded, and no step counted."""
        return state._replace(rings=_pushed(state.rings, {"loss": loss}))

    def wrap(
        self,
        optimizer: optax.GradientTransformation,
        learning_rate: optax.ScalarOrSchedule | None = None,
    ) -> optax.GradientTransformationExtraArgs:
        """Makes an optimizer record each step.

        Args:
            optimizer: The whole chain, so that gradients are seen before clipping.
            learning_rate: The optimizer's own number or schedule, if it is to be tracked. An
                optimizer does not tell it.

        Returns:
            The same optimizer. Pass it the loss as `update(..., value=loss)`.
        """
        if not hasattr(optimizer, "update"):
            raise ConfigError(f"Wrap an optimizer such as optax.adam(1e-3); got {optimizer!r}.")
        inner = optax.with_extra_args_support(optimizer)

        def init(params: optax.Params) -> MonitoredState:
            return MonitoredState(inner.init(params), self.init(params))

        def update(
            grads: optax.Updates, state: MonitoredState, params: PyTree = None, **extra: Any
        ) -> tuple[optax.Updates, MonitoredState]:
            updates, stepped = inner.update(grads, state.inner, params, **extra)
            rate = learning_rate(state.monitor.steps) if callable(learning_rate) else learning_rate
            seen = self.update(state.monitor, extra.get("value"), grads, updates, rate)
            return updates, MonitoredState(stepped, seen)

        return optax.GradientTransformationExtraArgs(init, update)

    def statistics(self, state: PyTree) -> dict[str, Statistics]:
        """Returns each metric's statistics over the window.

        Args:
            state: The monitor's state, or any pytree that holds it, such as an optimizer's.
        """
        limits = self.thresholds.plateau, self.thresholds.sigmas
        rings = unwrap(state).rings
        return {name: window.statistics(ring.window(), *limits) for name, ring in rings.items()}

    def flags(self, state: PyTree) -> dict[str, Bool[Array, ""]]:
        """Returns whether the window raises each flag. A metric that is switched off raises none.

        Args:
            state: As for `statistics`.
        """
        rings = unwrap(state).rings
        loss, norm = (rings.get(name) or Ring.empty(1) for name in ("loss", "gradient_norm"))
        return flags.judge(loss.window(), norm.window(), self.thresholds)


def unwrap(state: PyTree) -> MonitorState:
    """One model's monitor state, from any pytree that holds it, such as an optimizer's state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, MonitorState))
    found = [node for node in nodes if isinstance(node, MonitorState)]
    if not found:
        raise ConfigError(
            f"Expected the state of a monitor, or of an optimizer that it wraps;"
            f" got a {type(state).__name__}."
        )
    # Taking the leaves gets the arrays out of the variables in which `nnx.Optimizer` keeps them.
    (steps,) = jax.tree.leaves(found[0].steps)
    if len(found) > 1 or jnp.ndim(steps):
        raise ConfigError("This state holds several networks. Use jax.vmap, or pick one out of it.")
    return MonitorState(steps, {n: Ring(*jax.tree.leaves(r)) for n, r in found[0].rings.items()})


def parameter_names(params: PyTree) -> list[str]:
    """The name of each parameter's gradient norm, in the order of the leaves."""
    return [
        f"gradient_norm/{jax.tree_util.keystr(path, simple=True, separator='/') or 'all'}"
        for path, _ in jax.tree.leaves_with_path(params)
    ]


def _pushed(rings: dict[str, Ring], values: dict[str, Any]) -> dict[str, Ring]:
    given = {name: value for name, value in values.items() if value is not None and name in rings}
    for name, value in given.items():
        if jnp.ndim(value):
            raise ConfigError(f"The {name} must be one number; got shape {jnp.shape(value)}.")
    return rings | {name: rings[name].push(value) for name, value in given.items()}


def _norm(tree: PyTree) -> Number:
    # In half precision, the square of a gradient that is merely large or small is out of range.
    def widen(leaf: Array) -> Array:
        if jnp.result_type(leaf) == jax.dtypes.float0:  # The gradient of an integer.
            return jnp.zeros(())
        return jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32))

    return optax.tree.norm(jax.tree.map(widen, tree))
