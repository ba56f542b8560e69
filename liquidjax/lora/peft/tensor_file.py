"""Safetensors files, read and written in pieces.

The safetensors library validates a file for us. It cannot do the rest: it writes only from a
dictionary that is all in memory, and what it reads through its memory map stays resident.
"""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from liquidjax.errors import DataError

FLOATS = {
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(jnp.bfloat16),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
PIECE_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a tensor lies. `dtype` is the format's own name for it, such as "BF16"."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pieces(self) -> Iterator[bytes]:
        for offset in range(0, self.nbytes, PIECE_BYTES):
            yield self._read(offset, min(PIECE_BYTES, self.nbytes - offset))

    def values(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A flat run of a floating-point tensor's values."""
        dtype, count = FLOATS[self.dtype], (self.size if stop is None else stop) - start
        return np.frombuffer(self._read(start * dtype.itemsize, count * dtype.itemsize), dtype)

    def equals(self, other: "Tensor") -> bool:
        return (self.dtype, self.shape) == (other.dtype, other.shape) and all(
            mine == theirs for mine, theirs in zip(self.pieces(), other.pieces(), strict=True)
        )

    def _read(self, offset: int, count: int) -> bytes:
        try:
            with self.file.open("rb") as file:
                file.seek(self.start + offset)
                content = file.read(count)
        except OSError as error:
            raise DataError(f"Cannot read {self.file}: {error.strerror or error}.") from error
        if len(content) != count:
            raise DataError(f"{self.file} was cut short while in use. Try again once it is whole.")
        return content


@dataclasses.dataclass(frozen=True)
class TensorFile:
    """A safetensors file's header, by which its tensors are read in pieces."""

    path: Path
    tensors: dict[str, Tensor]  # In the order of their bytes.
    metadata: dict[str, str] | None

    @classmethod
    def open(cls, path: Path) -> "TensorFile":
        if not path.is_file():
            raise DataError(f"There is no file {path}. Check the path, or finish the download.")
        try:
            with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
        except (safetensors.SafetensorError, OSError) as error:
            raise DataError(
                f"{path} is not a whole safetensors file ({error}). Copy or download it again."
            ) from error
        metadata, tensors = header.pop("__metadata__", None), {}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = entry["data_offsets"]
            shape = tuple(entry["shape"])
            tensors[name] = Tensor(path, entry["dtype"], shape, 8 + length + start, end - start)
        return cls(path, tensors, metadata)


def write(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str] | None,
    contents: Mapping[str, Iterable[bytes]],
) -> None:
    """Writes a file of `tensors`. Those named in `contents` get these bytes, not their own."""
    # Widest dtype first, so that every tensor is aligned for readers that map the file.
    names = sorted(tensors, key=lambda name: -(tensors[name].nbytes // max(tensors[name].size, 1)))
    header: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.nbytes
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(contents.get(name) or tensors[name].pieces())


def read_json(path: Path) -> dict[str, Any]:
    """One of the small files that describe tensors: a config, or an index of shards."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except ValueError as error:
        raise DataError(f"{path} is damaged ({error}). Copy or download it again.") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} is damaged: it is not a JSON object. Copy or download it again.")
    return content
