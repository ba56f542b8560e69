"""Imports a CfC from the state dict of ncps's PyTorch module."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from liquidjax.cfc.layers import in_cell, shapes
from liquidjax.cfc.parameters import Params
from liquidjax.cfc.spec import Spec
from liquidjax.cfc.wiring import Wiring
from liquidjax.errors import ConfigError, DataError, check_choice

_MODES = {"default": "gated", "gated": "gated", "no_gate": "no_gate", "pure": "pure"}

Layers = dict[str, dict[str, np.ndarray]]


def from_ncps(
    state_dict: Mapping[str, Any], mode: str = "default", activation: str = "lecun_tanh"
) -> tuple[Spec, Params]:
    """Imports the network that computes what an `ncps.torch.CfC` with these weights does.

    Sizes, mixed memory, the projection and the wiring are read from the weights. A state dict does
    not record `mode` and `activation`, so pass those that the module was made with. Nor does it
    record a dropout rate: the spec's is 0.

    Args:
        state_dict: NumPy arrays or tensors. It may be that of a larger model with one CfC in it.
        mode: ncps's "default" (our "gated"), "no_gate" or "pure".
        activation: The backbone's.

    Returns:
        Its spec and its weights.
    """
    check_choice("mode", mode, _MODES)
    source = _Source(state_dict)
    if (mode == "pure") != bool(source.named(r".*\.w_tau")):
        remedy = "have no w_tau, so mode cannot" if mode == "pure" else "have a w_tau, so mode must"
        raise ConfigError(f'These weights {remedy} be "pure".')

    layers: Layers = {}
    prefixes = [f"rnn_cell.layer_{i}." for i in source.numbered(r"layer_(\d+)\.ff1\.weight")]
    for i, prefix in enumerate(prefixes or ["rnn_cell."]):
        layers |= {in_cell(name, i): layer for name, layer in _cell(source, prefix, mode).items()}
    if source.named(r"lstm\..*"):
        layers["memory_input"] = source.linear("lstm.input_map")
        layers["memory"] = {"kernel": source.matrix("lstm.recurrent_map.weight").T}
    if source.named(r"fc\..*"):
        layers["readout"] = source.linear("fc")

    masks = [source.matrix(f"{prefix}sparsity_mask").T for prefix in prefixes]
    spec = _spec(layers, masks, _MODES[mode], activation)
    source.check_all_taken()
    if (found := jax.tree.map(np.shape, layers)) != shapes(spec):
        raise DataError(f"These weights do not fit together as one CfC. As [in, out]: {found}.")
    return spec, jax.tree.map(jnp.array, layers)


class _Source:
    """The CfC's part of a state dict. It remembers what was taken, so that nothing is ignored."""

    def __init__(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping):
            raise DataError(f"Expected module.state_dict(); got {type(state_dict).__name__}.")
        found = (re.fullmatch(r"(.*\.|)rnn_cell\.(layer_0\.)?ff1\.weight", k) for k in state_dict)
        owners = [match[1] for match in found if match]
        if len(owners) != 1:
            remedy = f"Pass the entries of one of {owners}"
            if not owners:
                remedy = f"No name ends in rnn_cell.ff1.weight; the first are {[*state_dict][:4]}"
            raise DataError(f"Expected the weights of one ncps.torch.CfC. {remedy}.")
        self._left = {
            name.removeprefix(owners[0]): value
            for name, value in state_dict.items()
            if name.startswith(owners[0])
        }

    def named(self, pattern: str) -> list[re.Match]:
        return [match for name in self._left if (match := re.fullmatch(pattern, name))]

    def numbered(self, pattern: str) -> list[int]:
        return sorted(int(match[1]) for match in self.named(rf"rnn_cell\.{pattern}"))

    def take(self, name: str) -> np.ndarray:
        if name not in self._left:
            raise DataError(f"The state dict lacks {name}.")
        value = self._left.pop(name)
        if not hasattr(value, "detach"):
            return np.asarray(value)
        tensor = value.detach().cpu()
        # NumPy has no bfloat16 of its own.
        return np.asarray(tensor.float() if "bfloat16" in str(tensor.dtype) else tensor)

    def matrix(self, name: str) -> Float[np.ndarray, "outputs inputs"]:
        if (value := self.take(name)).ndim != 2:
            raise DataError(f"{name} must be a matrix; got shape {value.shape}.")
        return value

    def linear(self, *names: str) -> dict[str, np.ndarray]:
        """These linear layers, side by side."""
        kernels = [self.matrix(f"{name}.weight").T for name in names]
        if len({kernel.shape for kernel in kernels}) > 1:
            raise DataError(f"The weights of {', '.join(names)} must all have one shape.")
        biases = [self.take(f"{name}.bias") for name in names]
        return {"kernel": np.hstack(kernels), "bias": np.hstack(biases)}

    def check_all_taken(self) -> None:
        if self._left:
            raise DataError(f"These are no part of an ncps.torch.CfC: {', '.join(self._left)}.")


def _cell(source: _Source, prefix: str, mode: str) -> Layers:
    names = ["ff1"] if mode == "pure" else ["ff1", "ff2", "time_a", "time_b"]
    heads = source.linear(*(prefix + name for name in names))
    # The backbone's numbers skip its activations, and its dropout if it had any.
    numbers = source.numbered(r"backbone\.(\d+)\.weight")
    first, *later = [*(source.linear(f"{prefix}backbone.{i}") for i in numbers), heads]
    units = heads["kernel"].shape[1] // len(names)
    layers = {
        "input": first | {"kernel": first["kernel"][:-units]},
        "recurrent": {"kernel": first["kernel"][-units:]},
    }
    layers |= {f"backbone_{i}": layer for i, layer in enumerate(later[:-1], start=1)}
    if later:
        layers["heads"] = heads
    if mode == "pure":
        layers["level"] = {"bias": source.take(f"{prefix}A").ravel()}
        layers["leak"] = {"bias": source.take(f"{prefix}w_tau").ravel()}
    return layers


def _spec(layers: Layers, masks: list[np.ndarray], mode: str, activation: str) -> Spec:
    shared: dict[str, Any] = {
        "output_size": len(layers["readout"]["bias"]) if "readout" in layers else None,
        "mode": mode,
        "activation": activation,
        "mixed_memory": "memory" in layers,
    }
    if masks:  # Each is [sources + units, units], and the rows for the units are all ones.
        return Spec.wired(Wiring([mask[: -mask.shape[1]] for mask in masks]), **shared)
    (inputs, width), (units, _) = (layers[name]["kernel"].shape for name in ("input", "recurrent"))
    depth = sum(name.startswith(("backbone", "heads")) for name in layers)
    width = width if depth else None
    return Spec(inputs, units, backbone_depth=depth, backbone_width=width, **shared)
