"""GRU-D (Che et al. 2018): a GRU whose inputs and state fade with the time since each reading.

    γx = exp(−max(0, w δ + b))        x̂ = m x + (1 − m) γx x        each channel's mean is zero
    γh = exp(−max(0, W δ + b))        ĥ = γh h
    r = σ(ir [x̂, m] + hr ĥ)        z = σ(iz [x̂, m] + hz ĥ)
    h' = (1 − z) ĥ + z tanh(in [x̂, m] + hn (r ĥ))

x is each channel's last reading, m is 1 where that is this step's, and δ is the time since the
reading before this step. Complete channels all have m = 1 and δ = dt, so they need no weights for
m, and share one row of W. The state is h, and then the age of each gappy channel's last reading.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from liquidjax.cells.cell import Cell
from liquidjax.cells.dense import Layers, affine, constant, layers
from liquidjax.errors import ConfigError, check_number

_FIRST_RATE = 0.02  # Slow, but above zero, where max(0, ·) would pass no gradient.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a step's features have their channels and flags. Its methods make up the cell."""

    channels: int | None
    gappy: int

    @property
    def has_complete_channel(self) -> bool:
        return self.channels is None or self.channels > self.gappy

    def features(self, input_size: int) -> int:
        """How many of the first inputs are channels and flags."""
        if self.channels is None:
            return input_size
        if input_size < self.channels + self.gappy:
            raise ConfigError(
                f"This GRU-D reads {self.channels} channels and {self.gappy} flags, but a step has"
                f" only {input_size} features."
            )
        return self.channels + self.gappy

    def state_size(self, input_size: int, hidden_size: int) -> int:
        return hidden_size + self.gappy

    def init(
        self, key: PRNGKeyArray, input_size: int, hidden_size: int, units: Any = None
    ) -> Layers:
        from_inputs = dict.fromkeys(["ir", "iz", "in"], self.features(input_size))
        from_units = dict.fromkeys(["hr", "hz", "hn"], hidden_size)
        params = layers(key, from_inputs | from_units, hidden_size, units, biased=from_inputs)
        clocks = self.gappy + self.has_complete_channel
        rates = constant(key, (clocks, hidden_size), _FIRST_RATE)
        params["state_decay"] = {"kernel": rates, "bias": constant(key, hidden_size)}
        if self.gappy:
            rates = constant(key, self.gappy, _FIRST_RATE)
            params["input_decay"] = {"rate": rates, "bias": constant(key, self.gappy)}
        return params

    def step(
        self,
        params: Layers,
        state: Float[Array, " hidden+gappy"],
        x: Float[Array, " features"],
        dt: Float[Array, ""],
        time_scale: Any = 1.0,
    ) -> Float[Array, " hidden+gappy"]:
        h, ages = jnp.split(state, [len(state) - self.gappy])
        x, elapsed = x[: self.features(len(x))], dt / time_scale
        ages = ages + elapsed
        clocks = jnp.append(ages, elapsed) if self.has_complete_channel else ages
        # W is stored times the number of clocks, so that one learning rate suits any number.
        [exposure] = affine(params, "state_decay", clocks / len(clocks))
        h = h * _left_after(exposure)

        if self.gappy:
            last, complete, is_read = jnp.split(x, [self.gappy, len(x) - self.gappy])
            decay = params["input_decay"]
            faded = last * _left_after(decay["rate"] * ages + decay["bias"])
            x = jnp.concatenate([jnp.where(is_read > 0, last, faded), complete, is_read])
            ages = jnp.where(is_read > 0, 0, ages)

        (xr, xz, xn), (hr, hz) = affine(params, "ir iz in", x), affine(params, "hr hz", h)
        reset, update = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
        [hn] = affine(params, "hn", reset * h)
        return jnp.concatenate([(1 - update) * h + update * jnp.tanh(xn + hn), ages])


def _left_after(exposure: Float[Array, " n"]) -> Float[Array, " n"]:
    return jnp.exp(-jax.nn.relu(exposure))


def gru_d(channels: int | None = None, gappy: int = 0) -> Cell:
    """GRU-D for one layout of a step's features. Equal arguments give the same `Cell`.

    Args:
        channels: How many of the first features are channels: each one's last reading, scaled to a
            mean of zero, and zero before the first. None means every feature, with no gaps.
        gappy: How many of the first channels have gaps. A flag for each follows the channels: 1
            where it was read in this step. Any features after the flags are ignored.
    """
    if channels is not None:
        check_number("channels", channels, whole=True, at_least=1)
    check_number("gappy", gappy, whole=True, at_least=0, below=(channels or 0) + 1)
    return _cell(Layout(channels and int(channels), int(gappy)))


@functools.cache
def _cell(layout: Layout) -> Cell:
    functions, defaults = (layout.init, layout.step), {"time_scale": 1.0}
    return Cell("grud", *functions, defaults, state_size=layout.state_size, pads=True)


def layout_of(cell: Cell) -> Layout | None:
    """The layout for which `gru_d` made this cell. None for any other cell."""
    layout = getattr(cell.step, "__self__", None)
    return layout if isinstance(layout, Layout) and _cell(layout) is cell else None


GRUD = gru_d()
"""GRU-D (Che et al. 2018), as a `Cell`. The swarm tells it which of the channels have gaps."""
