"""A search space that suits some data, with no choice left to the user."""

from typing import Any

import numpy as np

from liquidjax.cells import Cell
from liquidjax.errors import DataError
from liquidjax.search import Choice, Dimension
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.data.timing import Timing
from liquidjax.swarm.forms import Parser

_MANY_OUTPUTS = 8


def default_space(train: Sequences, cell: str | Cell = "cfc") -> dict[str, Any]:
    """Gives the ranges in which a good network for this data is likely to lie.

    Args:
        train: The training sequences. Their number, their times and their kind of target count.
        cell: The name of a built-in cell, or your own.

    Returns:
        A space for `tune`. It is a dictionary, so `space | {"hidden_size": 128}` changes it.

    Examples:
        >>> train = swarm.Sequences(np.ones((50, 10, 2)), np.arange(50))
        >>> swarm.default_space(train, cell="gru")["hidden_size"]
        (16, 48)
    """
    if not isinstance(train, Sequences):
        raise DataError(f"train must be a swarm.Sequences; got {type(train).__name__}.")
    Parser(inputs=1).family({"cell": cell})  # It checks the cell.
    tracks = train.has_target_at_each_step
    space: dict[str, Any] = {
        "cell": cell,
        "learning_rate": (3e-3, 2e-2),
        "anneal": 1.0,
        "batch_size": _batch_size(len(train), tracks),
        "weight_decay": (0.01, 0.5),
        "input_l1": (1e-3, 0.05),
    }
    if tracks:  # A target at every step is much to learn from, and repays a larger network.
        space |= {"hidden_size": (32, 96), "dropout": (0.0, 0.2)}
    else:
        space |= {"hidden_size": (16, 48), "dropout": (0.0, 0.35)}
        space["pooling"] = Choice("last", "mean")
    if not tracks and (train.schema.is_table or np.isnan(train.arrays.x).any()):
        # The channels' summaries are many features, of which few matter.
        space |= {"input_l1": (0.02, 0.12), "dropout": (0.1, 0.5), "learning_rate": (3e-3, 1.2e-2)}
    if cell == "cfc":
        timing = Timing.of(train.arrays)
        space |= {
            "mode": Choice("tau", "gated"),
            "activation": "silu",
            "backbone_depth": 1,
            "tau_max": Dimension(timing.usual, timing.duration, "log"),
        }
    if cell == "cfc" and tracks:
        space |= {"backbone_width": (48, 192), "activation": Choice("silu", "lecun_tanh")}
    if tracks and train.output_size >= _MANY_OUTPUTS:  # The state has to carry them all.
        space |= {"hidden_size": (64, 128), "dropout": (0.0, 0.1), "input_l1": (1e-4, 1e-2)}
        deeper = {"backbone_width": (96, 240), "backbone_depth": (1, 2), "mode": "gated"}
        space |= deeper if cell == "cfc" else {}
        space.pop("tau_max", None)
    return space


def _batch_size(sequences: int, tracks: bool) -> int:
    """Few sequences need more steps from each epoch. One noisy target each needs larger batches."""
    size = 16 if sequences < 1000 else 32
    return 2 * size if sequences >= 2500 and not tracks else size
