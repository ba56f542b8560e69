"""Limits on memory and cores, on imitations of cgroups and of GPUs."""

import threading
import types

import jax
import pytest

from liquidjax import ConfigError, limits, machine, swarm
from liquidjax.swarm.training import group
from tests.swarm.common import NETWORK, needs_kernel, task

V1, V2, UNLIMITED = "memory.limit_in_bytes", "memory.max", 9223372036854771712
QUOTA, PERIOD = "cpu.cfs_quota_us", "cpu.cfs_period_us"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Sets up a machine of 64 cores, on which this process is in the cgroups that are `own`."""

    def set_up(own=None, files=()):
        for name, value in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value if isinstance(value, str) else int(value)}\n")
        if own is not None:
            (tmp_path / "own").write_text(f"{own}\n")

    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "visible_cores", lambda: 64)
    for name in ("LIQUIDJAX_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return set_up


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {V2: 5e8}),
        ("0::/jobs/a:b", {f"jobs/a:b/{V2}": 5e8, f"jobs/{V2}": 7e8, f"jobs/other/{V2}": 1e8}),
        ("0::/jobs/mine", {f"jobs/mine/{V2}": "max", f"jobs/{V2}": 5e8}),
        ("5:cpu:/x\n4:blkio,memory:/a/b\n0::/", {f"memory/a/{V1}": 5e8, f"memory/{V1}": UNLIMITED}),
        ("4:memory:/docker/unseen", {f"memory/{V1}": 5e8}),
        (None, {V2: 5e8}),
    ],
)
def test_the_tightest_cgroup_above_this_process_binds(cgroups, monkeypatch, own, files):
    cgroups(own, files)
    monkeypatch.setattr(machine, "_device_stats", list)
    assert machine.total_megabytes() == 500
    assert machine.free_megabytes() < 500


@pytest.mark.parametrize("variable", [None, "XLA_CLIENT", "XLA_PYTHON_CLIENT"])
@pytest.mark.parametrize(("card", "megabytes"), [(15.8e9, 16_000), (42.4e9, 43_000)])
def test_a_gpu_counts_as_its_card_and_only_its_pool_is_free(monkeypatch, variable, card, megabytes):
    for name in ("XLA_CLIENT", "XLA_PYTHON_CLIENT"):
        monkeypatch.setenv(f"{name}_MEM_FRACTION", ".5" if name == variable else "")
    pool = int(card * (0.5 if variable else 0.75))
    gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": pool, "bytes_in_use": 0})
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert (machine.total_megabytes(), machine.free_megabytes()) == (megabytes, pool // 10**6)


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pods/mine", {"pods/mine/cpu.max": "800000 100000", "pods/cpu.max": "200 50"}, 4),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a\n0::/", {f"cpu/a/{QUOTA}": 2e5, f"cpu/a/{PERIOD}": 1e5}, 2),
        ("2:cpu:/docker/unseen", {f"cpu/{QUOTA}": 6e5, f"cpu/{PERIOD}": 1e5}, 6),
        ("2:cpu:/", {f"cpu/{QUOTA}": -1, f"cpu/{PERIOD}": 1e5}, 64),
    ],
)
def test_the_tightest_quota_bounds_the_cores(cgroups, own, files, cores):
    cgroups(own, files)
    assert limits.cores() == cores


@pytest.mark.parametrize(
    ("ours", "openmp", "cores"),
    [("3", "", 3), ("3", "1", 3), ("99", "", 8), ("", "4,2", 4), ("", "many", 8), ("", "0", 8)],
)
def test_a_setting_lowers_the_cores(cgroups, monkeypatch, ours, openmp, cores):
    cgroups("0::/", {"cpu.max": "800000 100000"})
    monkeypatch.setenv("LIQUIDJAX_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert limits.cores() == cores


@pytest.mark.parametrize("asked", ["0", "-1", "2.5", "all"])
def test_a_bad_number_of_threads_is_named(monkeypatch, asked):
    monkeypatch.setenv("LIQUIDJAX_THREADS", asked)
    with pytest.raises(ConfigError, match=f"LIQUIDJAX_THREADS must be a whole.*{asked}"):
        limits.cores()


@needs_kernel
def test_the_setting_bounds_the_lanes_and_the_kernels_threads_together(cgroups, monkeypatch):
    monkeypatch.setenv("LIQUIDJAX_THREADS", "3")
    jobs, used, begin, train = [], [], group.GroupRun.__init__, group.GroupRun._train_epoch

    def counting(*arguments):
        lanes = sum(thread.name == limits.LANE_NAME for thread in threading.enumerate())
        used.append((lanes, jobs[0].threads.value))
        return train(*arguments)

    monkeypatch.setattr(group.GroupRun, "_train_epoch", counting)
    monkeypatch.setattr(group.GroupRun, "__init__", lambda *a: jobs.append(a[1]) or begin(*a))
    swarm.evaluate([NETWORK] * 7, *task(), epochs=10, backend="native")
    assert max(lanes for lanes, _ in used) <= 3
    used.clear(), jobs.clear()
    swarm.evaluate([NETWORK], *task(), epochs=50, patience=50, backend="native")
    assert max(used) == (1, 3)
