"""An exported model: one step, as an ONNX file for use outside Python."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import liquidjax
from liquidjax import machine
from liquidjax.errors import ConfigError
from liquidjax.store.atomic import explaining_failure, write_atomically
from liquidjax.store.paths import local_path

_PRODUCER = "liquidjax"


def write(
    path: str | os.PathLike,
    step: Callable[..., Sequence[jax.Array]],
    inputs: Mapping[str, jax.ShapeDtypeStruct],
    outputs: Sequence[str],
    metadata: Mapping[str, Any],
) -> None:
    """Replaces an earlier export, and refuses any other file. `metadata` is kept as JSON."""
    out = local_path(path)
    try:
        from liquidjax.store.onnx_graph import trace
    except ModuleNotFoundError as error:
        raise ConfigError("Exporting needs the extra `onnx`. Run: pip install onnx") from error

    with explaining_failure(out):
        if out.is_file() and out.stat().st_size and not _is_export(out):
            raise ConfigError(f"{out} is not an exported model, and would be lost. Name another.")
    with machine.in_precision(np.result_type(*(like.dtype for like in inputs.values()))):
        graph = trace(step, inputs, outputs)
    graph.producer_name, graph.producer_version = _PRODUCER, liquidjax.__version__
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    write_atomically(out, [graph.SerializeToString()])


def _is_export(path: Path) -> bool:
    """Such a file starts with its version, in two bytes, and then its producer's name."""
    with path.open("rb") as file:
        return file.read(20)[2:].startswith(bytes([0x12, len(_PRODUCER)]) + _PRODUCER.encode())
