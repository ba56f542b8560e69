"""Market bars: reading, simulating, and the features that forecasters see."""

from liquidjax.market.bars import Bars
from liquidjax.market.causality import find_leaks
from liquidjax.market.features import FEATURE_NAMES, compute_features
from liquidjax.market.io.reading import read_bars
from liquidjax.market.io.writing import write_dbn
from liquidjax.market.simulator import simulate
from liquidjax.market.universe.members import Universe
from liquidjax.market.universe.reading import read_universe

__all__ = [
    "FEATURE_NAMES",
    "Bars",
    "Universe",
    "compute_features",
    "find_leaks",
    "read_bars",
    "read_universe",
    "simulate",
    "write_dbn",
]
