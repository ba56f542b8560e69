"""One row a hyperparameter. Particles, spaces, configs, sweeps and the report all read it here.

The rows' order is that of a market search's dimensions, on which a stored search's draws depend.
So a new row that has a `space` goes last, unless no stored search could have had it. A new
row's default must change nothing, since stored searches and the CPU kernel know nothing of it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from liquidjax.errors import COUNT, NON_NEGATIVE, POSITIVE, SHARE, Limits

Range = tuple[float, float]

_UNITS: Limits = COUNT | {"below": 2**24}
_DEPTH: Limits = COUNT | {"at_least": 0, "below": 2**10}


@dataclasses.dataclass(frozen=True)
class Hyperparameter:
    """The declaration of one hyperparameter.

    Attributes:
        default: Its value where a particle leaves it out. None means that it may be unset.
        scale: On which it is searched: "linear", "log" or "integer". None if it never is.
        limits: The values that it may take.
        part: What reads it: "training", the "cfc", or "trading".
        space: Its range in a default market search. None if that search leaves it out.
        sweep: From a particle's value to the range that sensitivity sweeps. Default: half to
            double for a whole number, and otherwise a tenth to tenfold.
        at_most: Another hyperparameter, which it must not exceed.
    """

    default: Any
    scale: str | None
    limits: Limits
    part: str = "training"
    help: str = ""
    space: Range | None = None
    sweep: Callable[[Any], Range] | None = None
    at_most: str | None = None

    def on_scale(self, low: float, high: float) -> tuple[float, float, str]:
        """A range, as `search.Dimension` takes it. Only a positive one can be logarithmic."""
        assert self.scale is not None
        return low, high, "linear" if self.scale == "log" and low <= 0 else self.scale

    def around(self, value: Any) -> tuple[float, float, str]:
        """The range that a user might plausibly try next."""
        if self.sweep is not None:
            return self.on_scale(*self.sweep(value))
        if self.scale == "integer":
            return self.on_scale(max(1, value // 2), value * 2)
        return self.on_scale(float(f"{value / 10:.12g}"), float(f"{value * 10:.12g}"))


def _one_either_way(depth: int) -> Range:
    return max(min(1, depth), depth - 1), depth + 1


def _half_to_double(value: float) -> Range:
    return value / 2, 2 * value


# fmt: off
HYPERPARAMETERS = {
    "learning_rate": Hyperparameter(
        1e-3, "log", POSITIVE, "training", "The optimizer's rate", space=(2e-3, 2e-2)),
    "hidden_size": Hyperparameter(
        128, "integer", _UNITS, "cfc", "Units of state", space=(16, 48)),
    "backbone_depth": Hyperparameter(
        2, "integer", _DEPTH, "cfc", "Dense layers before the state's update",
        space=(1, 2), sweep=_one_either_way),
    "backbone_width": Hyperparameter(
        None, "integer", _UNITS, "cfc", "Units in each of those layers; unset, hidden_size"),
    "tau_min": Hyperparameter(
        0.01, "log", POSITIVE, "cfc", "The shortest time constant", space=(1e-3, 0.5),
        at_most="tau_max"),
    "tau_max": Hyperparameter(
        1.0, "log", POSITIVE, "cfc", "The longest time constant", space=(0.5, 10.0)),
    "dt_zero": Hyperparameter(
        None, "log", NON_NEGATIVE, "cfc", "In mode tau, what a dt of about zero counts as"),
    "time_scale": Hyperparameter(
        None, "log", POSITIVE, "cfc", "In the other modes, the dt that counts as 1"),
    "dropout": Hyperparameter(
        0.1, "linear", SHARE, "cfc", "The share of backbone units dropped", space=(0.0, 0.5),
        sweep=lambda _: (0.0, 0.5)),
    "gradient_clip": Hyperparameter(
        1.0, "log", POSITIVE, "training", "The largest norm of a gradient", space=(0.1, 10.0)),
    "batch_size": Hyperparameter(
        32, "integer", COUNT | {"below": 2**30}, "training", "Sequences a step", space=(16, 64)),
    "seed": Hyperparameter(
        0, None, COUNT | {"at_least": 0, "below": 2**31}, "training", "Seeds every draw"),
    "weight_decay": Hyperparameter(
        1e-4, "log", NON_NEGATIVE, "training", "AdamW's decay", space=(0.05, 1.0),
        sweep=lambda _: (0.0, 0.1)),
    "momentum": Hyperparameter(
        0.9, "linear", SHARE, "training", "Adam's β₁, or SGD's", sweep=lambda _: (0.5, 0.99)),
    "epsilon": Hyperparameter(
        1e-8, "log", POSITIVE, "training", "Adam's ε", sweep=lambda _: (1e-10, 1e-4)),
    "anneal": Hyperparameter(
        None, "linear", NON_NEGATIVE | {"at_most": 1}, "training",
        "The share of the rate that a cosine takes off by the end", sweep=lambda _: (0.0, 1.0)),
    "input_l1": Hyperparameter(
        None, "log", NON_NEGATIVE, "training",
        "How fast the inputs' weights shrink, so that useless inputs drop out"),
    "signal_high_bps": Hyperparameter(
        10.0, "linear", NON_NEGATIVE, "trading", "The forecast that takes a whole position",
        space=(1.0, 30.0), sweep=_half_to_double),
    "signal_low_bps": Hyperparameter(
        5.0, "linear", NON_NEGATIVE, "trading", "The forecast that takes half a position",
        space=(0.5, 15.0), sweep=_half_to_double, at_most="signal_high_bps"),
}
# fmt: on

Catalogue = Mapping[str, Hyperparameter]


def of(*parts: str) -> dict[str, Hyperparameter]:
    return {name: row for name, row in HYPERPARAMETERS.items() if row.part in parts}


def ordered_pairs(catalogue: Catalogue) -> list[tuple[str, str]]:
    """Each hyperparameter that must not exceed another, with that other."""
    return [(name, row.at_most) for name, row in catalogue.items() if row.at_most]


def in_order(point: Mapping[str, Any], catalogue: Catalogue = HYPERPARAMETERS) -> dict[str, Any]:
    """Where the ranges of such a pair overlap, the lower of a point's values goes to the first."""
    point = dict(point)
    for low, high in ordered_pairs(catalogue):
        least, most = (point.get(name, catalogue[name].default) for name in (low, high))
        if least > most:
            point[low], point[high] = most, least
    return point
