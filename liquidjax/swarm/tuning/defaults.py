"""A search space that suits some data, with no choice left to the user."""

from typing import Any

from liquidjax.cells import Cell
from liquidjax.errors import DataError
from liquidjax.search import Choice, Dimension
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.data.timing import Timing, rounded
from liquidjax.swarm.forms import Parser


def default_space(train: Sequences, cell: str | Cell = "cfc") -> dict[str, Any]:
    """Gives the ranges in which a good network for this data is likely to lie.

    Args:
        train: The training sequences. Their number, their times and their kind of target count.
        cell: The name of a built-in cell, or your own.

    Returns:
        A space for `tune`. It is a dictionary, so `space | {"hidden_size": 128}` changes it.
    """
    if not isinstance(train, Sequences):
        raise DataError(f"train must be a swarm.Sequences; got {type(train).__name__}.")
    timing, tracks = Timing.of(train.arrays), train.has_target_at_each_step
    space: dict[str, Any] = {
        "cell": cell,
        "learning_rate": (2e-3, 2e-2),
        "anneal": 1.0,
        "batch_size": 32,
        "hidden_size": (16, 64),
        "dropout": (0.0, 0.3),
        "weight_decay": (0.01, 0.5),
        "input_l1": (3e-3, 0.2),
    }
    if not tracks:
        space["pooling"] = Choice("last", "mean")
    if cell == "cfc":
        space |= {
            "activation": "silu",
            "backbone_depth": 1,
            "tau_max": Dimension(timing.usual, rounded(timing.duration), "log"),
        }
    Parser(inputs=1).family(space)  # It checks the cell.
    return space
