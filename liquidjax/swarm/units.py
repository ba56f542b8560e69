"""Training at unit size, whatever the targets' units are.

A network learns outputs of about 1, under a loss of about 1. What it reports is restored to the
user's units on the host.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from liquidjax.errors import DataError
from liquidjax.swarm.data.scaling import Scaling
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.losses import OF_LOGITS, ByOutput, Loss, mse
from liquidjax.swarm.quantiles import Pinball, Quantiles, centred

Outputs = Float[np.ndarray, " outputs"]

_SAMPLE = 2048
_SIZES = 2.0 ** np.arange(-60, 62)  # All whose squares float32 holds.
_HALVINGS = 24
_ROUNDS = 3


class Units(NamedTuple):
    """How training's figures become the user's.

    Attributes:
        loss: What a network is trained under.
        loss_unit: The user's loss for each 1 of that.
        outputs: Restores a network's outputs.
        targets: Standardizes the targets, if that `loss` takes them so.
    """

    loss: Loss = mse
    loss_unit: float = 1.0
    outputs: Scaling | None = None
    targets: Scaling | None = None


@dataclasses.dataclass(frozen=True)
class _Restoring:
    """A loss of outputs that are first restored to their own units."""

    loss: Loss
    mean: tuple[float, ...]
    spread: tuple[float, ...]
    unit: float

    def __call__(self, outputs: Float[Array, "*steps outputs"], y: Array) -> Float[Array, "*steps"]:
        mean, spread = (np.broadcast_to(own, outputs.shape) for own in (self.mean, self.spread))
        return self.loss(mean + spread * outputs, y) / self.unit


def output_scaling(loss: str | Loss, train: Sequences, outputs: int) -> Scaling | None:
    """Where the outputs lie, and how widely. Logits need no scaling."""
    if isinstance(loss, str) and loss not in OF_LOGITS:
        return Scaling.of_targets(train.targets())
    if isinstance(loss, Quantiles):
        return centred(loss, train.targets())
    if callable(loss) and train.loss == "mse":
        in_float32 = jax.dtypes.canonicalize_dtype(float) == np.float32
        if in_float32 and Scaling.of_targets(train.targets()).needs_float64:
            raise DataError(
                "The targets vary by so little, for their size, that your loss would get them"
                " rounded to float32. Subtract a constant from them, or set JAX_ENABLE_X64=1."
            )
        return _from_gradients(_gradients(loss, train), outputs)
    return None


def for_training(loss: Loss, scaling: Scaling | None, train: Sequences, is_weighted: bool) -> Units:
    """Under the mean squared error the outputs count alike, unless the user has weighted them."""
    if scaling is None:
        return Units(loss)
    if loss is mse or (isinstance(loss, ByOutput) and loss.name == "mse"):
        shares = scaling.spread**2 * (loss.learnt if isinstance(loss, ByOutput) else 1)
        reported = tuple((shares / shares.mean()).tolist())
        scaled: Loss = ByOutput("mse", reported if is_weighted else (1.0,) * len(shares), reported)
        is_plain = loss is mse and len(shares) == 1
        return Units(mse if is_plain else scaled, float(shares.mean()), scaling, scaling)
    if isinstance(loss, Pinball):
        count = len(loss.levels)
        targets = Scaling(scaling.mean[count // 2 :: count], scaling.spread[::count], math.inf)
        offsets = (scaling.mean - targets.mean.repeat(count)) / scaling.spread
        unit = float(targets.spread.mean())
        reported = tuple((targets.spread / unit).tolist())
        return Units(
            Pinball(loss.levels, tuple(offsets.tolist()), reported), unit, scaling, targets
        )
    unit = float(scaling.spread @ _root_mean_square(_gradients(loss, train)(scaling.mean)))
    unit = unit if 0 < unit < math.inf else 1.0
    mean, spread = (tuple(values.tolist()) for values in (scaling.mean, scaling.spread))
    return Units(_Restoring(loss, mean, spread, unit), unit, scaling)


_Gradients = Callable[[Outputs], Float[np.ndarray, "targets outputs"]]


def _gradients(loss: Loss, train: Sequences) -> _Gradients:
    """From constant outputs to the loss's gradient at each of a sample of the targets."""
    y: Any = train.targets()
    y = jax.device_put(y[np.linspace(0, len(y) - 1, min(len(y), _SAMPLE)).astype(int)])
    gradient = jax.jit(jax.grad(lambda outputs, y: loss(outputs, y).sum()))
    return lambda outputs: np.asarray(gradient(np.tile(outputs, (len(y), 1)), y), float)


def _from_gradients(gradients: _Gradients, outputs: int) -> Scaling:
    """Only the loss knows what its outputs mean: one may be a mean, and another a log variance.

    So each output's centre is its best constant, where its mean gradient changes sign. Its spread
    is the move from there that makes the mean gradient as large as half its usual size, doubled.
    Under a squared error these are the targets' mean and standard deviation.
    """
    centre = np.zeros(outputs)
    with np.errstate(all="ignore"):
        for _ in range(_ROUNDS):  # An output's best value may depend on another's.
            downhill = -np.sign(gradients(centre).mean(axis=0))
            move = _reach(gradients, centre, downhill, np.zeros(outputs))
            centre = centre + np.nan_to_num(downhill * move)
        half = _root_mean_square(gradients(centre)) / 2
        spread = np.ones(outputs)
        for k, along in enumerate(np.eye(outputs)):
            up, down = (_reach(gradients, centre, way * along, half)[k] for way in (1, -1))
            spread[k] = 2 * np.fmin(up, down)
    is_found = (spread > 2 * _SIZES[0]) & np.isfinite(half)
    return Scaling(np.where(is_found, centre, 0), np.where(is_found, spread, 1), math.inf)


def _reach(gradients: _Gradients, start: Outputs, way: Outputs, slope: Outputs) -> Outputs:
    """How far each output goes that `way` until the loss rises at `slope`. NaN if it never does."""

    def has_passed(distance: Outputs) -> np.ndarray:
        return way * gradients(start + way * distance).mean(axis=0) > slope

    low, is_open = np.zeros(len(start)), way != 0
    high = low.copy()
    for size in _SIZES:
        low, high = np.where(is_open, high, low), np.where(is_open, size, high)
        is_open &= ~has_passed(high)
        if not is_open.any():
            break
    low, high = np.where(is_open, 0, low), np.where(is_open, 0, high)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        passed = has_passed(middle)
        low, high = np.where(passed, low, middle), np.where(passed, middle, high)
    return np.where(is_open, np.nan, high)


def _root_mean_square(values: Float[np.ndarray, "targets outputs"]) -> Outputs:
    return np.sqrt(np.mean(values**2, axis=0))
