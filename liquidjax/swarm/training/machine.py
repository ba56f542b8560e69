"""What this process has to train on."""

import os
from pathlib import Path

import jax
import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def lanes_per_device() -> int:
    """How many groups a device trains at once: one an accelerator, one a core on a CPU."""
    return 1 if has_accelerator() else max(1, cores() // jax.local_device_count())


def total_megabytes() -> int:
    """The memory of the smallest local device; for a CPU, of the machine or its container."""
    limits = [stats["bytes_limit"] for stats in _device_stats()]
    return min(limits or [psutil.virtual_memory().total, *_container_limits()]) // 10**6


def free_megabytes() -> int:
    """What the tightest local device has left."""
    if free := [stats["bytes_limit"] - stats["bytes_in_use"] for stats in _device_stats()]:
        return min(free) // 10**6
    used = psutil.Process().memory_info().rss
    free = [psutil.virtual_memory().available, *(limit - used for limit in _container_limits())]
    return min(free) // jax.local_device_count() // 10**6


def _device_stats() -> list[dict[str, int]]:
    every = [device.memory_stats() for device in jax.local_devices()]
    return [stats for stats in every if stats and "bytes_limit" in stats]


def _container_limits() -> list[int]:
    texts = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return [int(text) for text in texts if text.isdigit()]
