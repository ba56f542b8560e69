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
    stats = [device.memory_stats() for device in jax.local_devices()]
    limits = [s["bytes_limit"] for s in stats if s and "bytes_limit" in s]
    return min(limits or _host_limits()) // 10**6


def _host_limits() -> list[int]:
    texts = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return [psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())]
