"""What an adapter is: for each target `W [in, out]`, the update `s A B`.

`A` is `[in, rank]` and `B` is `[rank, out]`. `s = alpha / rank`, or `alpha / √rank` for rsLoRA.
"""

import dataclasses
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, UInt32

from liquidjax.draws import HostKey
from liquidjax.errors import ConfigError, DataError, check_number
from liquidjax.lora import paths


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    """One target's update. Only `a` and `b` are leaves, so only they are ever trained.

    Attributes:
        a, b: The two factors.
        alpha, rslora: What sets `scale`.
        dropout: Share of the update's inputs dropped, where `affine` is given a key.
    """

    a: Float[Array | np.ndarray, "inputs rank"]
    b: Float[Array | np.ndarray, "rank outputs"]
    alpha: float = dataclasses.field(metadata={"static": True})
    rslora: bool = dataclasses.field(default=False, metadata={"static": True})
    dropout: float = dataclasses.field(default=0.0, metadata={"static": True})

    @property
    def rank(self) -> int:
        """The size of the axis that `a` and `b` share."""
        return self.a.shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the update, and of its target."""
        return self.a.shape[-2], self.b.shape[-1]

    @property
    def scale(self) -> float:
        """`s` in the update `s A B`: `alpha / rank`, or with `rslora`, `alpha / √rank`."""
        return float(scaling(self.alpha, self.rank, self.rslora))

    def transposed(self) -> "Factors":
        """Returns the same update, for a target that is stored the other way round."""
        return dataclasses.replace(self, a=self.b.T, b=self.a.T)


Adapter = dict[str, Factors]  # By the target's path.


def scaling(alpha: Any, rank: Any, rslora: bool = False) -> Any:
    """`s`. `alpha` and `rank` may be traced."""
    return alpha / (rank**0.5 if rslora else rank)


def init(
    key: PRNGKeyArray,
    weights: PyTree,
    rank: int = 4,
    *,
    alpha: float | None = None,
    targets: paths.Targets = None,
    rslora: bool = False,
    dropout: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Adapter:
    """Makes an adapter that changes nothing yet.

    Each `A [in, rank]` is uniform with variance 1 / fan-in, and each `B [rank, out]` is zero.

    Args:
        key: A target's draws depend on this and on its path alone, and a smaller rank's `A` is
            the first columns of a larger one's.
        weights: Any pytree. Only shapes and dtypes are read, so it may come from `jax.eval_shape`.
        rank: Of each update. It may exceed a target's smaller side.
        alpha: Default: the rank.
        targets: Glob patterns, each matching whole parts of a dotted path ("readout",
            "backbone_*.kernel"), or a function of the path. Default: every floating-point matrix.
        rslora: Divides `alpha` by the root of the rank, not by the rank.
        dropout: The adapter's own rate.
        dtype: Of the factors. Default: each target's, and at least float32.

    Returns:
        The `Factors` of each target, by its dotted path.

    Examples:
        >>> weights = {"dense": {"kernel": np.ones((16, 4)), "bias": np.zeros(4)}}
        >>> list(lora.init(jax.random.key(0), weights, rank=2))
        ['dense.kernel']
    """
    check_number("rank", rank, whole=True, at_least=1)
    alpha = rank if alpha is None else alpha
    check_number("alpha", alpha, above=0)
    check_number("dropout", dropout, at_least=0, below=1)
    if dtype is not None:
        _check_dtype(dtype)

    chosen = paths.select(weights, targets)
    draws = _first_factors(key, {path: target.shape[0] for path, target in chosen.items()}, rank)

    def start(path: str, target: Array) -> Factors:
        wide = np.float32 if target.dtype.itemsize < 4 else target.dtype
        own = jax.dtypes.canonicalize_dtype(wide) if dtype is None else dtype
        b = (np if isinstance(key, HostKey) else jnp).zeros((rank, target.shape[1]), own)
        return Factors(draws[path].astype(own), b, float(alpha), bool(rslora), float(dropout))

    return {path: start(path, target) for path, target in chosen.items()}


def _first_factors(
    key: PRNGKeyArray, fan_ins: dict[str, int], rank: int
) -> dict[str, Float[Array, "inputs rank"]]:
    """A key for each column, but one draw for each fan-in, since draws are slow to compile."""

    def columns(fan_in: int, salts: UInt32[np.ndarray, " n"]) -> Float[Any, "inputs n"]:
        limit = (3 / max(fan_in, 1)) ** 0.5
        if isinstance(key, HostKey):
            return key.fold_in(salts).uniform(fan_in, -limit, limit).T
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, salts)
        draw = functools.partial(jax.random.uniform, shape=(fan_in,), minval=-limit, maxval=limit)
        return jax.vmap(draw, out_axes=1)(keys)

    draws: dict[str, Array] = {}
    split: Any = np.split if isinstance(key, HostKey) else jnp.split
    for fan_in in set(fan_ins.values()):
        alike = [path for path in fan_ins if fan_ins[path] == fan_in]
        salts = np.array([salt(f"{path}[{i}]") for path in alike for i in range(rank)])
        draws.update(zip(alike, split(columns(fan_in, salts), len(alike), axis=1), strict=True))
    return draws


def salt(name: str) -> np.uint32:
    """What to fold into a key so that draws depend on a name, and not on what else is drawn."""
    return np.uint32(zlib.crc32(name.encode()))


def weighted(
    adapters: Adapter | Sequence[Adapter], scales: Sequence[float] | None, scale: float = 1.0
) -> dict[str, list[tuple[float, Factors]]]:
    """For each target, the terms `(c, factors)` whose products `c A B` sum to its update."""
    adapters = adapters if isinstance(adapters, Sequence) else [adapters]
    terms: dict[str, list[tuple[float, Factors]]] = {}
    for adapter, share in zip(adapters, shares(len(adapters), scales, scale), strict=True):
        check_values(adapter)
        for path, factors in adapter.items():
            terms.setdefault(path, []).append((share * factors.scale, factors))
    return dict(sorted(terms.items()))


def shares(count: int, scales: Sequence[float] | None, scale: float) -> list[float]:
    """Each of `count` adapters' own scale, times the overall one."""
    scales = [1.0] * count if scales is None else scales
    if np.ndim(scales) != 1 or len(scales) != count:
        raise ConfigError(f"scales must list a number for each of {count} adapters; got {scales}.")
    for value in (*scales, scale):
        check_number("An adapter's scale", value)
    return [float(own * scale) for own in scales]


def check_form(adapter: Any) -> None:
    """Refuses what is not one adapter. It reads no values, so it works under `jax.jit`."""
    if not isinstance(adapter, Mapping):
        raise ConfigError(
            f"An adapter is a dict from paths to Factors; got a {type(adapter).__name__}."
            " What load, restore and read_peft return has it as `.adapter`."
        )
    for path, factors in adapter.items():
        if not isinstance(factors, Factors):
            raise ConfigError(
                f"An adapter holds only Factors, but {path!r} is a {type(factors).__name__}."
                " Weights outside an adapter need a full checkpoint."
            )
        a, b = factors.a, factors.b
        if not (paths.is_matrix(a) and paths.is_matrix(b) and a.shape[1] == b.shape[0] > 0):
            raise DataError(
                f"The factors of {path} must be floating point, [in, rank] and [rank, out], with a"
                f" rank of at least 1; got {np.shape(a)} and {np.shape(b)}."
            )
        check_number(f"The alpha of {path}", factors.alpha)
        check_number(f"The dropout of {path}", factors.dropout, at_least=0, below=1)


def check_values(adapter: Adapter) -> None:
    check_form(adapter)
    for path, factors in adapter.items():
        if not all(np.isfinite(np.asarray(part)).all() for part in (factors.a, factors.b)):
            raise DataError(
                f"The adapter holds NaN or infinity at {path}. Train it again, at a lower rate."
            )


def check_fit(path: str, factors: Factors, target: Any) -> None:
    """`target` is the base's leaf at `path`, or None if it has none."""
    if not paths.is_matrix(target) or target.shape != factors.shape:
        found = f"{target.dtype} {target.shape}" if hasattr(target, "shape") else "no such matrix"
        raise DataError(
            f"The adapter updates {path} as a floating-point {factors.shape}, but the weights have"
            f" {found}. Use the base that it was made for."
        )


def _check_dtype(dtype: DTypeLike) -> None:
    try:
        is_float = jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise ConfigError(f"dtype must be floating point, such as float32; got {dtype!r}.")


def pad(adapter: Adapter, envelope: int) -> Adapter:
    """The same factors, padded with zeros to the rank `envelope`, so that ranks share a batch.

    The gradient of each factor is a multiple of the other, so padding stays zero with no mask. The
    result's own `s` is 1 and its dropout 0: a member gives its own, traced, to `apply` or `affine`.
    """
    check_form(adapter)

    def widened(path: str, factors: Factors) -> Factors:
        if factors.rank > envelope:
            raise ConfigError(f"{path} has rank {factors.rank}, which {envelope} cannot hold.")
        none, extra = (0, 0), (0, envelope - factors.rank)
        xp: Any = np if isinstance(factors.a, np.ndarray) else jnp
        a, b = xp.pad(factors.a, (none, extra)), xp.pad(factors.b, (extra, none))
        return Factors(a, b, float(envelope))

    return {path: widened(path, factors) for path, factors in adapter.items()}


def trim(
    padded: Adapter, rank: int, alpha: float, *, rslora: bool = False, dropout: float = 0.0
) -> Adapter:
    """Copies one member out of its padding, as NumPy arrays, and gives it its own settings."""
    check_form(padded)

    def cut(factors: Factors) -> Factors:
        check_number("rank", rank, whole=True, at_least=1, below=factors.rank + 1)
        a, b = np.array(factors.a[:, :rank]), np.array(factors.b[:rank])
        return Factors(a, b, float(alpha), bool(rslora), float(dropout))

    return {path: cut(factors) for path, factors in padded.items()}
