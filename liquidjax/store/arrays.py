"""Named arrays and their description, as the bytes of one safetensors file that carries a hash."""

import hashlib
import json
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from liquidjax.errors import RunError

_KEY = "liquidjax"  # In the file's metadata. With one key, equal contents give equal bytes.
_HEADER_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    """The content of a file: arrays by name, and what strict JSON says of them."""

    arrays: Mapping[str, np.ndarray]
    description: dict[str, Any]


def encode(stored: Stored) -> bytes:
    arrays = {name: np.array(array, order="C") for name, array in stored.arrays.items()}
    description = json.loads(json.dumps(stored.description, allow_nan=False))
    sealed = description | {"sha256": _sha256(Stored(arrays, description))}
    return safetensors.numpy.save(arrays, {_KEY: json.dumps(sealed)})


def decode(content: bytes, source: object) -> Stored:
    """Refuses content that is not as `encode` made it. `source` names it in an error."""
    try:
        arrays = safetensors.numpy.load(content)
        [length] = _HEADER_LENGTH.unpack_from(content)
        header = json.loads(content[_HEADER_LENGTH.size :][:length])
        description = json.loads(header["__metadata__"][_KEY])
        is_whole = description.pop("sha256") == _sha256(Stored(arrays, description))
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError) as error:
        raise RunError(
            f"{source} is damaged, or was not written by liquidjax ({error}). Copy it again."
        ) from error
    if not is_whole:
        raise RunError(f"{source} is damaged: it does not match its hash. Copy it again.")
    return Stored(arrays, description)


def _sha256(stored: Stored) -> str:
    digest = hashlib.sha256(json.dumps(stored.description, sort_keys=True).encode())
    for name, array in sorted(stored.arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
