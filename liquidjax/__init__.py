"""Closed-form continuous-time networks in JAX, tuned a swarm at a time.

Names load on first use, so importing the package is quick and starts no JAX backend.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "ConfigError": "errors",
    "DataError": "errors",
    "Forecaster": "forecast.forecasting.forecaster",
    "LiquidJaxError": "errors",
    "LiquidJaxWarning": "errors",
    "Run": "forecast.tuning.run",
    "RunError": "errors",
    "Stream": "forecast.forecasting.stream",
    "adapt": "forecast.adapters.adapting",
    "compare": "forecast.scoring.comparing",
    "default_config": "config",
    "load": "forecast.forecasting.forecaster",
    "refit": "forecast.tuning.refitting",
    "score": "forecast.scoring.scoring",
    "train": "forecast.tuning.searching",
    "tune": "forecast.tuning.searching",
    "walk_forward": "forecast.walk_forward.walking",
}
_SUBPACKAGES = ("cells", "cfc", "lora", "market", "optim", "search", "swarm")

__all__ = sorted([*_HOMES, *_SUBPACKAGES])


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
