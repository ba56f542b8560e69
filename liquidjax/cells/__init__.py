"""Any recurrent cell, as two pure functions. The swarm trains it as it does the CfC."""

from liquidjax.cells.cell import Cell, uniform
from liquidjax.cells.flax import from_flax
from liquidjax.cells.gated import GATED, GRU, LSTM
from liquidjax.cells.grud import GRUD
from liquidjax.cells.ltc import LTC
from liquidjax.cells.ssm import SSM

BUILT_IN = {cell.name: cell for cell in (*GATED, LTC, GRUD, SSM)}

__all__ = ["GRU", "GRUD", "LSTM", "LTC", "SSM", "Cell", "from_flax", "uniform"]
