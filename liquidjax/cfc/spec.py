"""The static description of a network."""

import dataclasses
from typing import Any

from liquidjax.cfc.equations import ACTIVATIONS
from liquidjax.cfc.wiring import Wiring
from liquidjax.errors import ConfigError, check_choice, check_number

# How many affine maps of the backbone's output each mode's update takes.
HEADS = {"tau": 2, "gated": 4, "no_gate": 4, "pure": 1}


@dataclasses.dataclass(frozen=True)
class Spec:
    """A network's sizes and constants. Hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        input_size: Features a step.
        hidden_size: Units, in all layers of a wiring together.
        output_size: Outputs of the readout, or None for no readout.
        mode: "tau" relaxes the state exponentially; "gated" is the published CfC, and "no_gate"
            and "pure" are its published variants.
        backbone_depth: Dense layers between `[x, h]` and the state's update; 0 for none.
        backbone_width: Units in each of them. Default: `hidden_size`.
        activation: The backbone's: "lecun_tanh", "silu", "relu", "tanh" or "gelu".
        dropout: Share of backbone units dropped, where `unroll` is given a key.
        tau_min: Shortest time constant in mode "tau", in the units of `dt`.
        tau_max: Longest time constant.
        dt_zero: In mode "tau", a step in which no time passes does not read its input. So a `dt`
            under a thousandth of this counts as this.
        time_scale: The other modes divide `dt` by this. They learn best where that gives about 1.
        mixed_memory: Whether an LSTM step runs before each update.
        wiring: Makes the network sparse layers in series; see `Spec.wired`.
    """

    input_size: int
    hidden_size: int
    output_size: int | None = None
    mode: str = "tau"
    _: dataclasses.KW_ONLY
    backbone_depth: int = 1
    backbone_width: int | None = None
    activation: str = "lecun_tanh"
    dropout: float = 0.0
    tau_min: float = 0.01
    tau_max: float = 1.0
    dt_zero: float = 0.0
    time_scale: float = 1.0
    mixed_memory: bool = False
    wiring: Wiring | None = None

    def __post_init__(self) -> None:
        for name in ("input_size", "hidden_size"):
            check_number(name, getattr(self, name), whole=True, at_least=1)
        for name in ("output_size", "backbone_width"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), whole=True, at_least=1)
        check_number("backbone_depth", self.backbone_depth, whole=True, at_least=0)
        check_choice("mode", self.mode, HEADS)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_number("dropout", self.dropout, at_least=0, below=1)
        check_number("tau_min", self.tau_min, above=0)
        check_number("tau_max", self.tau_max, above=0)
        check_number("dt_zero", self.dt_zero, at_least=0)
        check_number("time_scale", self.time_scale, above=0)
        if self.tau_min > self.tau_max:
            raise ConfigError(f"tau_min ({self.tau_min}) must not exceed tau_max ({self.tau_max}).")
        if not isinstance(self.mixed_memory, bool):
            raise ConfigError(f"mixed_memory must be True or False; got {self.mixed_memory!r}.")
        if self.wiring is not None:
            sizes = (self.input_size, self.hidden_size, self.backbone_depth)
            if sizes != _wired_sizes(self.wiring):
                raise ConfigError(
                    f"{self.wiring} needs an input_size, hidden_size and backbone_depth of"
                    f" {_wired_sizes(self.wiring)}; got {sizes}. Spec.wired(wiring) sets them."
                )

    @classmethod
    def wired(cls, wiring: Wiring, output_size: int | None = None, **others: Any) -> "Spec":
        """Describes a sparse network: backbone-free cells in series, the last of them the output.

        Args:
            wiring: The synapses, which also set `input_size` and `hidden_size`.
            output_size: Outputs of the readout, or None for no readout.
            **others: Further fields, such as `mode`.

        Returns:
            The spec.
        """
        inputs, units, depth = _wired_sizes(wiring)
        return cls(inputs, units, output_size, backbone_depth=depth, wiring=wiring, **others)

    @property
    def backbone_size(self) -> int:
        """The units in each backbone layer: `backbone_width` if it is set, or `hidden_size`."""
        return self.backbone_width or self.hidden_size

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        """The units of each cell in the series. Without a wiring there is one."""
        return (self.hidden_size,) if self.wiring is None else self.wiring.sizes[1:]

    @property
    def state_size(self) -> int:
        """The state's length: every unit, and then with mixed memory the LSTM's cell for each."""
        return self.hidden_size * (2 if self.mixed_memory else 1)


def _wired_sizes(wiring: Wiring) -> tuple[int, int, int]:
    if not isinstance(wiring, Wiring):
        raise ConfigError(f"wiring must be a cfc.Wiring; got {wiring!r}.")
    return wiring.sizes[0], sum(wiring.sizes[1:]), 0
