"""Market bars: reading, simulating, and the features that forecasters see."""

from liquidjax.market.bars import Bars
from liquidjax.market.causality import find_leaks
from liquidjax.market.features import FEATURE_NAMES, compute_features
from liquidjax.market.io.reading import read_bars
from liquidjax.market.io.writing import write_dbn
from liquidjax.market.simulator import simulate

__all__ = [
    "FEATURE_NAMES",
    "Bars",
    "compute_features",
    "find_leaks",
    "read_bars",
    "simulate",
    "write_dbn",
]
