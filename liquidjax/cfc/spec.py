"""The static description of a network."""

import dataclasses

from liquidjax.errors import ConfigError, check_choice, check_number

# How many affine maps of the backbone's output each mode's update takes.
HEADS = {"tau": 2, "gated": 4}


@dataclasses.dataclass(frozen=True)
class Spec:
    """A network's sizes and constants. Hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        input_size: Features a step.
        hidden_size: Width of the state and of each backbone layer.
        output_size: Outputs of the readout, or None for no readout.
        mode: "tau" relaxes the state exponentially; "gated" is the published CfC.
        backbone_depth: Dense layers between `[x, h]` and the state's update.
        dropout: Share of backbone units dropped, where `unroll` is given a key.
        tau_min: Shortest time constant in mode "tau", in the units of `dt`.
        tau_max: Longest time constant.
    """

    input_size: int
    hidden_size: int
    output_size: int | None = None
    mode: str = "tau"
    _: dataclasses.KW_ONLY
    backbone_depth: int = 1
    dropout: float = 0.0
    tau_min: float = 0.01
    tau_max: float = 1.0

    def __post_init__(self) -> None:
        for name in ("input_size", "hidden_size", "backbone_depth"):
            check_number(name, getattr(self, name), whole=True, at_least=1)
        if self.output_size is not None:
            check_number("output_size", self.output_size, whole=True, at_least=1)
        check_choice("mode", self.mode, HEADS)
        check_number("dropout", self.dropout, at_least=0, below=1)
        check_number("tau_min", self.tau_min, above=0)
        check_number("tau_max", self.tau_max, above=0)
        if self.tau_min > self.tau_max:
            raise ConfigError(f"tau_min ({self.tau_min}) must not exceed tau_max ({self.tau_max}).")
