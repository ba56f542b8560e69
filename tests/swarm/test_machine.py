"""Memory limits, on imitations of cgroups and of GPUs."""

import types

import jax
import pytest

from liquidjax import machine

V1, V2, UNLIMITED = "memory.limit_in_bytes", "memory.max", 9223372036854771712


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {V2: 5e8}),
        ("0::/jobs/a:b", {f"jobs/a:b/{V2}": 5e8, f"jobs/{V2}": 7e8, f"jobs/other/{V2}": 1e8}),
        ("0::/jobs/mine", {f"jobs/mine/{V2}": "max", f"jobs/{V2}": 5e8}),
        ("5:cpu:/x\n4:blkio,memory:/a/b\n0::/", {f"memory/a/{V1}": 5e8, f"memory/{V1}": UNLIMITED}),
        ("4:memory:/docker/unseen", {f"memory/{V1}": 5e8}),
        (None, {V2: 5e8}),
    ],
)
def test_the_tightest_cgroup_above_this_process_binds(tmp_path, monkeypatch, own, limits):
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit if limit == 'max' else int(limit)}\n")
    if own is not None:
        (tmp_path / "own").write_text(f"{own}\n")
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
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
