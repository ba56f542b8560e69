"""The closed-form continuous-time (CfC) network, as pure functions.

The Flax modules, `cfc.nnx` and `cfc.linen`, load on first use.
"""

import importlib
from typing import Any

from liquidjax.cfc.head import Head, pool, pool_packed
from liquidjax.cfc.ncps import from_ncps
from liquidjax.cfc.parameters import flatten, init, unflatten
from liquidjax.cfc.spec import Spec
from liquidjax.cfc.unrolling import gates, readout, unroll
from liquidjax.cfc.wiring import Wiring

__all__ = [
    "Head",
    "Spec",
    "Wiring",
    "flatten",
    "from_ncps",
    "gates",
    "init",
    "linen",
    "nnx",
    "pool",
    "pool_packed",
    "readout",
    "unflatten",
    "unroll",
]


def __getattr__(name: str) -> Any:
    if name in ("linen", "nnx"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
