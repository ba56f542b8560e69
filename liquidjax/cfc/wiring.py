"""Sparse networks: layers in series, each of which hears only part of the one before."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, check_number

Synapses = Bool[np.ndarray, "sources targets"]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Wiring:
    """Which units feed which. Hashable, as part of a `Spec`. Within a layer, recurrence is dense.

    Args:
        synapses: A matrix `[sources, targets]` for each layer, non-zero where there is a synapse.
            The first layer's sources are the input features.

    Attributes:
        sizes: The size of the input, and then of each layer.
    """

    sizes: tuple[int, ...]  # Of the input, and then of each layer.
    _bits: tuple[bytes, ...]

    def __init__(self, synapses: Sequence[ArrayLike]) -> None:
        if not isinstance(synapses, Iterable):
            raise ConfigError(
                f"A wiring is a list of matrices; got {type(synapses).__name__}. Draw one with"
                " Wiring.ncp, or import an ncps model, with its wiring, through cfc.from_ncps."
            )
        matrices = [np.asarray(matrix) != 0 for matrix in synapses]
        shapes = [matrix.shape for matrix in matrices]
        if (
            not matrices
            or any(matrix.ndim != 2 or not matrix.size for matrix in matrices)
            or any(below[1] != above[0] for below, above in itertools.pairwise(shapes))
        ):
            raise ConfigError(
                "A wiring is a list of matrices [sources, targets], in which one's targets are"
                f" the next one's sources; got shapes {shapes}."
            )
        object.__setattr__(self, "sizes", (shapes[0][0], *(shape[1] for shape in shapes)))
        object.__setattr__(self, "_bits", tuple(matrix.tobytes() for matrix in matrices))

    @classmethod
    def ncp(
        cls, input_size: int, units: int, motor: int, density: float = 0.5, seed: int = 0
    ) -> "Wiring":
        """Draws a neural circuit policy (Lechner et al. 2020): inter, command and motor layers.

        Args:
            input_size: Features a step.
            units: In all three layers together. Of those that are not motor units, 40% are command
                units.
            motor: Units in the last layer, which is the output.
            density: Each input and inter unit feeds this share of the next layer, and each motor
                unit hears this share of the command layer.
            seed: Seeds the draws.

        Returns:
            The wiring, for `Spec.wired`.
        """
        check_number("input_size", input_size, whole=True, at_least=1)
        check_number("motor", motor, whole=True, at_least=1)
        check_number("units", units, whole=True, at_least=motor + 2)
        check_number("density", density, above=0)
        check_number("seed", seed, whole=True, at_least=0)
        if density > 1:
            raise ConfigError(f"density is a share, at most 1; got {density!r}.")
        command = max(1, 2 * (units - motor) // 5)
        inter, rng = units - motor - command, np.random.default_rng(seed)
        return cls(
            [
                _fan_out(rng, input_size, inter, density),
                _fan_out(rng, inter, command, density),
                _fan_out(rng, motor, command, density).T,
            ]
        )

    @property
    def synapses(self) -> list[Synapses]:
        """A boolean matrix `[sources, targets]` for each layer."""
        pairs = zip(self._bits, itertools.pairwise(self.sizes), strict=True)
        return [np.frombuffer(bits, bool).reshape(shape) for bits, shape in pairs]

    def __repr__(self) -> str:
        count = sum(matrix.sum() for matrix in self.synapses)
        return f"Wiring({' → '.join(map(str, self.sizes))}, {count} synapses)"


def _fan_out(rng: np.random.Generator, sources: int, targets: int, density: float) -> Synapses:
    """Each source reaches `density` of the targets, and any target missed gets an average share."""
    reach = max(1, int(targets * density))
    synapses = rng.permuted(np.tile(np.arange(targets) < reach, (sources, 1)), axis=1)
    for target in np.flatnonzero(~synapses.any(axis=0)):
        synapses[rng.choice(sources, max(1, sources * reach // targets), False), target] = True
    return synapses
