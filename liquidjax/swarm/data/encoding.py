"""All that lies between a user's data and a network. It is fitted on the training data alone."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from liquidjax.errors import DataError
from liquidjax.store.arrays import Stored
from liquidjax.store.records import Json
from liquidjax.swarm.data.columns import HAPPENED, Column
from liquidjax.swarm.data.gaps import Filling
from liquidjax.swarm.data.scaling import Scaling
from liquidjax.swarm.data.schema import Schema
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.data.timing import Timing

_KNEE = 5.0  # Past so many spreads, an input grows by its logarithm.
_ROWS_AT_ONCE = 2**14


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """From raw inputs to a network's features, and from its outputs to the targets' units.

    A part that is None changes nothing.

    Attributes:
        schema: The training data's, to which other data is matched.
        inputs: Scales each channel.
        filling: Fills the scaled channels' gaps. It has a state, as a network does.
        outputs: Restores a network's outputs.
    """

    schema: Schema | None = None
    inputs: Scaling | None = None
    filling: Filling | None = None
    outputs: Scaling | None = None

    @classmethod
    def fit(cls, train: Sequences, scale: bool) -> Self:
        """That of the inputs. Without `scale`, it only fills gaps, if there are any."""
        schema = _without_unseen(train)
        arrays = train.matched(schema).arrays
        visible = arrays.x if arrays.mask is None else arrays.x[arrays.mask]
        if not (scale or np.isnan(visible).any()):
            return cls(schema)
        self = cls(schema, Scaling.of_inputs(visible) if scale else None)
        arrays = arrays.replace(x=self._scaled_rows(arrays.x))
        # Ranks help to tell classes apart, but a quantity may depend on a reading's size.
        ranks = scale and schema.loss != "mse"
        filling = Filling.fit(arrays, Timing.of(arrays), schema.is_table, ranks)
        return dataclasses.replace(self, filling=filling)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Encoding) or self.schema != other.schema:
            return False
        own, theirs = self.stored().arrays, other.stored().arrays
        return own.keys() == theirs.keys() and all(np.array_equal(own[n], theirs[n]) for n in own)

    __hash__ = None  # type: ignore[assignment]

    @property
    def state_size(self) -> int:
        return 0 if self.filling is None else self.filling.state_size

    def feature_count(self, channels: int) -> int:
        return channels if self.filling is None else self.filling.feature_count

    def channel_count(self, features: int) -> int:
        return features if self.filling is None else len(self.filling.order)

    def matched(self, data: Sequences, with_targets: bool = True) -> Sequences:
        """`data` with the training data's columns."""
        if not isinstance(data, Sequences):
            raise DataError(f"The data must be a swarm.Sequences(x, y); got {type(data).__name__}.")
        if with_targets and not data.output_size:
            raise DataError(f"{data} have no labels or targets, so they are only to predict on.")
        return data if self.schema is None else data.matched(self.schema, with_targets)

    def scaled(self, x: Any) -> Any:
        """Raw inputs, of NumPy or of JAX, at about unit size. A NaN stays one."""
        xp = jnp if isinstance(x, jax.Array) else np
        if self._is_event.any():  # A 0 says that it did not happen, and so is no reading.
            x = xp.where(self._is_event & (x == 0), np.nan, x)
        if self.inputs is None:
            return x
        x = self.inputs.standardized(x)
        return xp.clip(x, -_KNEE, _KNEE) + xp.sign(x) * xp.log(xp.maximum(abs(x) - _KNEE + 1, 1))

    def step(self, state: Array, scaled: Array, dt: Array) -> tuple[Array, Array]:
        """One step's features from its scaled inputs, and the next state."""
        return (scaled, state) if self.filling is None else self.filling.step(state, scaled, dt)

    def encoded(
        self, data: Sequences, state: Float[np.ndarray, " state"] | None = None
    ) -> tuple[Sequences, Float[np.ndarray, " state"]]:
        """Matched `data` with features for inputs, and the last state.

        Each sequence starts from zero. Windows are one series, which starts from any `state`.
        """
        arrays, restarts = data.arrays, data.arrays.starts
        if state is not None or data.is_one_series:
            restarts = restarts[:0]
        if state is None:
            state = np.zeros(self.state_size, jax.dtypes.canonicalize_dtype(float))
        self._check_inputs(data)
        if self.filling is None:
            return data, state
        x, state = self.filling.scan(state, arrays.replace(x=self._scaled_rows(arrays.x)), restarts)
        return data.with_arrays(x=x), state

    def restored(self, outputs: Any) -> Any:
        return outputs if self.outputs is None else self.outputs.restored(outputs)

    def stored(self) -> Stored:
        parts = {"inputs": self.inputs, "filling": self.filling, "outputs": self.outputs}
        arrays = {
            f"encoding/{part}/{name}": np.ascontiguousarray(array)
            for part, fields in parts.items()
            if fields is not None
            for name, array in fields._asdict().items()
            if name != "clip"
        }
        return Stored(arrays, {"schema": self.schema and self.schema.to_json()})

    @classmethod
    def from_stored(cls, arrays: Mapping[str, np.ndarray], description: Json) -> Self:
        def part(name: str, kind: Any, **others: Any) -> Any:
            prefix = f"encoding/{name}/"
            own = {
                key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)
            }
            return kind(**own, **others) if own else None

        schema = description.get("schema")
        return cls(
            schema and Schema.from_json(schema),
            part("inputs", Scaling, clip=math.inf),
            part("filling", Filling),
            part("outputs", Scaling, clip=math.inf),
        )

    @functools.cached_property
    def _is_event(self) -> Bool[np.ndarray, " channels"]:
        channels = self.schema.channels if self.schema else None
        return np.array([column.category == HAPPENED for column in channels or ()], bool)

    def _check_inputs(self, data: Sequences) -> None:
        x, mask = data.arrays.x, data.arrays.mask
        is_bad = (~np.isfinite(x) if self.filling is None else np.isinf(x)).any(axis=1)
        if (is_bad := is_bad if mask is None else is_bad & mask).any():
            why = " A model that was trained unscaled, and without gaps, cannot fill any."
            raise DataError(
                f"x is not finite in {is_bad.sum()} rows, first in row {is_bad.argmax()} of all"
                f" sequences. Mend them, or hide them with a mask.{why * (self.filling is None)}"
            )

    def _scaled_rows(self, x: Float[np.ndarray, "rows channels"]) -> np.ndarray:
        """In float64, which keeps a small change in a large value, but never for all at once."""
        scaled = np.empty(x.shape, jax.dtypes.canonicalize_dtype(float))
        for first in range(0, len(x), _ROWS_AT_ONCE):
            scaled[first : first + _ROWS_AT_ONCE] = self.scaled(x[first : first + _ROWS_AT_ONCE])
        return scaled


def _without_unseen(train: Sequences) -> Schema:
    """A table that was split has channels and categories that only its other part has seen."""
    schema = train.schema
    if schema.channels is None or not schema.is_table:
        return schema
    by_column = dict(zip(schema.channels, train.arrays.x.T, strict=True))
    channels = tuple(column for column in by_column if _tells_anything(column, by_column))
    if not channels:
        raise DataError("The training data has no readings: every input is missing.")
    names = {column.name for column in channels}
    return schema.replace(channels=channels, events=tuple(n for n in schema.events if n in names))


def _tells_anything(column: Column, by_column: Mapping[Column, Float[np.ndarray, " rows"]]) -> bool:
    values = by_column[column]
    if not (values > 0 if column.category is not None else ~np.isnan(values)).any():
        return False
    happened = by_column.get(column._replace(category=HAPPENED))
    if happened is None or not np.isnan(happened).any():
        # A wide table that was melted has a row for every channel at every step.
        return column.category != HAPPENED
    # Without value=, a channel's readings say only that it happened.
    return column.category is not None or not np.array_equal(values, happened, equal_nan=True)
