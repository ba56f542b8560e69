"""A checkpoint's content as bytes, to send to another host without pickle."""

import io
import json

import jax
import numpy as np

from liquidjax.store.orbax_io import Content


def pack(content: Content) -> bytes:
    arrays, description = content
    outline, packed = jax.tree.map(lambda _: 0, arrays), io.BytesIO()
    np.savez(packed, json.dumps([outline, description]), *jax.tree.leaves(arrays))
    return packed.getvalue()


def unpack(packed: bytes) -> Content:
    text, *leaves = np.load(io.BytesIO(packed)).values()
    outline, description = json.loads(text.item())
    return jax.tree.unflatten(jax.tree.structure(outline), leaves), description
