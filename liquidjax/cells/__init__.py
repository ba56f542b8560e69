"""Any recurrent cell, as two pure functions. The swarm trains it as it does the CfC."""

from liquidjax.cells.cell import Cell, uniform
from liquidjax.cells.flax import from_flax
from liquidjax.cells.gated import GATED, GRU, LSTM
from liquidjax.cells.ltc import LTC

BUILT_IN = {cell.name: cell for cell in (*GATED, LTC)}

__all__ = ["GRU", "LSTM", "LTC", "Cell", "from_flax", "uniform"]
