"""The closed-form continuous-time (CfC) network, as pure functions."""

from liquidjax.cfc.cell import readout, unroll
from liquidjax.cfc.head import Head
from liquidjax.cfc.parameters import flatten, init, unflatten
from liquidjax.cfc.pooling import pool, pool_packed
from liquidjax.cfc.spec import Spec

__all__ = [
    "Head",
    "Spec",
    "flatten",
    "init",
    "pool",
    "pool_packed",
    "readout",
    "unflatten",
    "unroll",
]
