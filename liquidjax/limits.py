"""The cores and the memory that this process is allowed. It imports nothing heavy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from liquidjax.errors import ConfigError

THREADS = "LIQUIDJAX_THREADS"
LANE_NAME = "liquidjax lane"  # Of each thread that trains.

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_VERSION_2 = ""  # Version 1 of cgroups names a controller where version 2 leaves a blank.


def cores() -> int:
    """How many threads may compute at once: a core's each, within any quota and any setting."""
    return min(visible_cores(), *_cpu_quotas(), _asked_threads() or visible_cores())


def visible_cores() -> int:
    """Those that the process may be scheduled on, by which other libraries count their threads."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_limits() -> list[int]:
    """In bytes, of each cgroup that sets one."""
    texts = [_read(group / "memory.limit_in_bytes") for group in _cgroups("memory")]
    texts += [_read(group / "memory.max") for group in _cgroups(_VERSION_2)]
    return [int(text) for text in texts if text.isdigit()]


def _asked_threads() -> int | None:
    if asked := os.environ.get(THREADS, "").strip():
        if not _is_count(asked):
            raise ConfigError(
                f"{THREADS} must be a whole number, at least 1; got {asked!r}. Unset it to use"
                " every core."
            )
        return int(asked)
    # Schedulers and joblib set this one. It may be a list, and is not ours to refuse.
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(outermost) if _is_count(outermost) else None


def _cpu_quotas() -> list[int]:
    """In cores, rounded up, of each cgroup that sets one."""
    shares = [
        (_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))
        for group in _cgroups("cpu")
    ]
    for group in _cgroups(_VERSION_2):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        shares.append((quota, period))
    return [
        math.ceil(int(quota) / int(period))
        for quota, period in shares
        if _is_count(quota) and _is_count(period)
    ]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of each above it, since all of them bind."""
    own = PurePosixPath()
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = PurePosixPath(group.lstrip("/"))
    return (_CGROUPS / controller / level for level in (own, *own.parents))


def _is_count(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""
