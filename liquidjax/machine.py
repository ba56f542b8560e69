"""What this process has to train on."""

import contextlib
import functools
import math
import os
from typing import Any

import jax
import numpy as np
import psutil

from liquidjax.limits import cores, memory_limits


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


@functools.cache
def host_device() -> jax.Device:
    """This process's CPU, unless JAX was told to do without one."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def in_precision(dtype: np.dtype) -> contextlib.AbstractContextManager:
    """Turns JAX's 64-bit mode on for float64, and otherwise off. The mode is local to a thread."""
    enable = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64  # type: ignore[attr-defined]
    return enable(dtype == np.float64)


def known_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of these compiler options that this version of XLA has."""
    lowered, known = jax.jit(lambda: None).lower(), {}
    for name, value in options.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            lowered.compile({name: value})
            known[name] = value
    return known


def lanes_per_device() -> int:
    """How many groups a device trains at once: one an accelerator, one a core on a CPU."""
    return 1 if has_accelerator() else max(1, cores() // jax.local_device_count())


def total_megabytes() -> int:
    """The memory of the smallest local device; for a CPU, of the machine or its container."""
    limits = [stats["bytes_limit"] for stats in _device_stats()]
    if limits and jax.default_backend() == "gpu":
        # The driver keeps a little, so a 16 GB card may show 15.8.
        return 1000 * math.ceil(min(limits) / _pool_fraction() / 10**9)
    return min(limits or [psutil.virtual_memory().total, *memory_limits()]) // 10**6


def free_megabytes() -> int:
    """What the tightest local device has left."""
    if free := [stats["bytes_limit"] - stats["bytes_in_use"] for stats in _device_stats()]:
        return min(free) // 10**6
    used = psutil.Process().memory_info().rss
    free = [psutil.virtual_memory().available, *(limit - used for limit in memory_limits())]
    return min(free) // jax.local_device_count() // 10**6


def usual_budget() -> int:
    """The megabytes that training may use on a device, unless the user says.

    It is rounded down to half octaves, so that a little more or less free memory changes nothing.
    """
    octaves = math.log2(max(1, 0.9 * free_megabytes()))
    return round(2 ** (math.floor(2 * octaves) / 2))


def _device_stats() -> list[dict[str, int]]:
    every = [device.memory_stats() for device in jax.local_devices()]
    return [stats for stats in every if stats and "bytes_limit" in stats]


def _pool_fraction() -> float:
    """The share of a GPU that JAX may use, which is all that `bytes_limit` counts."""
    names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    return float(next(filter(None, map(os.environ.get, names)), 0.75))
