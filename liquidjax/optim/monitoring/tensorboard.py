"""Curves for TensorBoard, through the optional tensorboardX."""

import math
import os
from collections.abc import Iterable, Mapping

from liquidjax.errors import ConfigError, RunError
from liquidjax.store.paths import local_path


class Board:
    """One folder of curves. Close it, or the last points may not reach the disk."""

    def __init__(self, folder: str | os.PathLike) -> None:
        path, writer = local_path(folder), writer_class()
        try:
            # A path, made absolute, cannot be taken for the address of a cloud bucket.
            self._writer = writer(str(path.absolute()))
        except OSError as error:
            raise RunError(f"Cannot write curves to {folder}: {error.strerror}.") from error

    def add(self, name: str, values: Iterable[float | None], first_step: int = 1) -> None:
        """Adds points at consecutive steps. One that is None or not finite leaves a gap."""
        for step, value in enumerate(values, first_step):
            if value is not None and math.isfinite(value):
                self._writer.add_scalar(name, float(value), step)

    def close(self) -> None:
        self._writer.close()


def write_curves(folder: str | os.PathLike, curves: Mapping[str, Iterable[float | None]]) -> None:
    """Writes whole curves, such as a trial's losses by epoch."""
    board = Board(folder)
    try:
        for name, values in curves.items():
            board.add(name, values)
    finally:
        board.close()


def writer_class() -> type:
    """Raises if the extra is missing, so a long job can call it first."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise ConfigError(
            "Writing to TensorBoard needs tensorboardX. Install it with:"
            " pip install 'liquidjax[tensorboard]'"
        ) from error
    return SummaryWriter
