"""An adapter's singular values: for seeing what it learned, and for making several into one.

All of it is float64 on the host, and no dense update is formed.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from liquidjax.errors import ConfigError, DataError, check_number
from liquidjax.lora.adapter import Adapter, Factors, check_values, weighted

_NEGLIGIBLE = 1e-6


@dataclasses.dataclass(frozen=True)
class Analysis:
    """One target's update `s A B`, in plain numbers.

    Attributes:
        rank, alpha, scale: As in `Factors`.
        singular_values: Largest first. There are no more than the target's smaller side.
        norm: The Frobenius norm.
        sparsity: The share of the factors' entries below 1e-6 in size.
        effective_rank: `exp(−Σ p ln p)` with `p = σ / Σ σ`; 0 for a zero update.
        rank_share: The effective rank over the rank.
    """

    rank: int
    alpha: float
    scale: float
    singular_values: tuple[float, ...]
    norm: float
    sparsity: float
    effective_rank: float
    rank_share: float


def analyse(adapter: Adapter) -> dict[str, Analysis]:
    """Returns the size and the effective rank of each of the `adapter`'s updates, by its path."""
    check_values(adapter)
    return {path: _analyse(factors) for path, factors in adapter.items()}


def combine(
    adapters: Sequence[Adapter], scales: Sequence[float] | None = None, *, rank: int | None = None
) -> tuple[Adapter, dict[str, float]]:
    """Makes one adapter whose update is the weighted sum of several.

    Args:
        adapters: Of any ranks and targets, for the same base.
        scales: A factor for each, which may be negative. Default: 1.
        rank: The most that a target may have, reached by a truncated SVD. By default the factors
            are set side by side, which is exact, and the ranks add.

    Returns:
        The adapter, with `s = 1` and in at least float32, and each target's error: the Frobenius
        norm of what was cut, over that of the whole sum.
    """
    if rank is not None:
        check_number("rank", rank, whole=True, at_least=1)
    terms = weighted(adapters, scales)
    if not terms:
        raise ConfigError("There is nothing to combine. Give at least one adapter.")
    combined, errors = {}, {}
    for path, own in terms.items():
        combined[path], errors[path] = _combine(path, own, rank)
    return combined, errors


def _analyse(factors: Factors) -> Analysis:
    a, b = _wide(factors.a), _wide(factors.b)
    _, singular, _ = _svd(a, factors.scale * b)
    p = singular[singular > 0] / singular.sum()
    effective_rank = float(np.exp(-p @ np.log(p))) if len(p) else 0.0
    return Analysis(
        rank=factors.rank,
        alpha=float(factors.alpha),
        scale=factors.scale,
        singular_values=tuple(singular.tolist()),
        norm=float(np.linalg.norm(singular)),
        sparsity=float(np.mean(abs(np.append(a, b)) < _NEGLIGIBLE)),
        effective_rank=effective_rank,
        rank_share=effective_rank / factors.rank,
    )


def _combine(
    path: str, terms: list[tuple[float, Factors]], rank: int | None
) -> tuple[Factors, float]:
    parts = [factors for _, factors in terms]
    if len(shapes := {part.shape for part in parts}) > 1:
        raise DataError(
            f"The adapters give {path} the shapes {sorted(shapes)}. Combine adapters of one base."
        )
    a = np.hstack([_wide(part.a) for part in parts])
    b = np.vstack([c * _wide(part.b) for c, part in terms])
    error = 0.0
    if rank is not None and rank < len(b):
        left, singular, right = _svd(a, b)
        # As in a new adapter, A's columns have unit length and B holds the size. It can train on.
        a, b = left[:, :rank], singular[:rank, None] * right[:rank]
        error = float(np.linalg.norm(singular[rank:]) / (np.linalg.norm(singular) or 1))
    dtype = np.float64 if any(part.a.dtype == jnp.float64 for part in parts) else np.float32
    if not abs(b).max() <= np.finfo(dtype).max:
        raise DataError(f"Combining takes {path} beyond what a float can hold. Lower the scales.")
    dropout = min(part.dropout for part in parts)
    return Factors(a.astype(dtype), b.astype(dtype), float(len(b)), dropout=dropout), error


def _svd(
    a: Float[np.ndarray, "inputs rank"], b: Float[np.ndarray, "rank outputs"]
) -> tuple[Float[np.ndarray, "inputs k"], Float[np.ndarray, " k"], Float[np.ndarray, "k outputs"]]:
    """The thin SVD of `a @ b`. After a QR of each factor, what is left is at most rank by rank."""
    (q_a, r_a), (q_b, r_b) = np.linalg.qr(a), np.linalg.qr(b.T)
    left, singular, right = np.linalg.svd(r_a @ r_b.T, full_matrices=False)
    return q_a @ left, singular, right @ q_b.T


def _wide(values: object) -> np.ndarray:
    return np.asarray(values).astype(np.float64)
