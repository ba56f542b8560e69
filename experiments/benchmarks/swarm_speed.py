"""Times the swarm beside PyTorch and a plain JAX loop, on the same particles and data.

The contender "ncps" is PyTorch with ncps's CfC or LTC, or with its own GRU or LSTM.

pip install ".[benchmark]"
python experiments/benchmarks/swarm_speed.py [--config.particles=8] [--config.race.seeds=0]
"""

import importlib
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from absl import app, flags
from ml_collections import config_flags
from speed.race import race
from speed.workloads import IN_TORCH, QUARTERS, Workload, fresh_processes

_DEFAULT = Path(__file__).parents[2] / "configs/benchmarks/swarm_speed.py"
_CONFIG = config_flags.DEFINE_config_file("config", str(_DEFAULT))
_JSON = flags.DEFINE_string("json", None, "Also write the figures to this file.")

_COLUMNS = {
    "first_seconds": ("first s", ".2f"),
    "seconds": ("best s", ".2f"),
    "slowest_seconds": ("worst s", ".2f"),
    "first_ratio": ("first ×", ".2f"),
    "ratio": ("best ×", ".2f"),
    "programs": ("programs", "d"),
    "padding": ("padding", ".2f"),
    "megabytes": ("peak MB", ".0f"),
    "gflops": ("GFLOP/s", ".1f"),
    "share_of_peak": ("of peak", ".1%"),
    "val_loss": ("val loss", ".4f"),
}


def main(_: list[str]) -> None:
    config = _CONFIG.value
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"  # A first call must really compile.
    # Or glibc hands PyTorch's large buffers back to the system, and faults them in at every step.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**31))
    machine = _alone("with_jax", "measure_machine")
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    rows, quarters, races = [], [], []
    for name, length in itertools.product(config.workloads, config.lengths):
        timing = (config.repeats, config.patience_seconds)
        workload = Workload(name, length, config.particles, config.epochs, config.seed, *timing)
        with tempfile.TemporaryDirectory() as cache:
            os.environ["XDG_CACHE_HOME"] = (
                cache  # "native" builds the kernel, and "cached" finds it.
            )
            rows += _compare(workload, config.contenders, machine)
            if name in config.quarters.workloads and length > 1:
                contenders = _possible(workload, config.quarters.contenders, machine)
                quarters += [_quarters(workload, contender) for contender in contenders]
    for seed in range(config.race.seeds):
        races.append(result := race(config.race.to_dict(), machine, seed))
        ours, theirs = result["seconds"].values()
        best = " and ".join(f"{loss:.4f}" for loss in result["best"].values())
        print(
            f"\nSearch {seed}, to a validation loss of {result['target']:.4f}:"
            f" liquidjax {ours:.1f} s, Optuna with ncps {theirs:.1f} s ({theirs / ours:.2f} ×)."
            f" Best in {config.race.seconds:g} s: {best}.",
            flush=True,
        )
    if _JSON.value:
        figures = {"machine": machine, "workloads": rows, "quarters": quarters, "searches": races}
        Path(_JSON.value).write_text(json.dumps(figures, indent=2))


def _compare(workload: Workload, contenders: list[str], machine: dict[str, Any]) -> list[dict]:
    print(
        f"\n{workload.name}: {len(workload.particles())} particles, {workload.sequences} sequences"
        f" of length {workload.length}. 'first' includes compiling; × is against PyTorch."
    )
    print(" " * 8 + "".join(f"{title:>10}" for title, _ in _COLUMNS.values()))
    rows: list[dict] = []
    contenders = _possible(workload, contenders, machine)
    for contender in sorted(contenders, key=lambda name: name != "ncps"):
        if contender == "ncps":
            row = _alone("with_torch", "ncps", workload, machine)
        elif contender == "plain":
            row = _alone("with_jax", "plain", workload)
        else:
            row = _alone("with_jax", "liquidjax", workload, contender)
        row |= {"workload": workload.name, "length": workload.length, "contender": contender}
        if workload.cell == "cfc":
            row["gflops"] = workload.useful_flops() / row["seconds"] / 1e9
            row["share_of_peak"] = row["gflops"] / machine["peak_gflops"]
        rows.append(row)
        if "ncps" in contenders:
            row["first_ratio"] = rows[0]["first_seconds"] / row["first_seconds"]
            row["ratio"] = rows[0]["seconds"] / row["seconds"]
        cells = (format(row[k], form) if k in row else "" for k, (_, form) in _COLUMNS.items())
        print(f"{contender:8}" + "".join(f"{cell:>10}" for cell in cells), flush=True)
    return rows


def _possible(workload: Workload, contenders: list[str], machine: dict[str, Any]) -> list[str]:
    has_kernel = workload.cell != "ltc" and not machine["accelerator"]
    can_run = {
        "native": has_kernel,
        "cached": has_kernel,
        "plain": workload.cell == "cfc",
        "ncps": workload.cell in IN_TORCH,
    }
    return [contender for contender in contenders if can_run.get(contender, True)]


def _quarters(workload: Workload, contender: str) -> dict[str, Any]:
    seconds = _alone("with_jax", "quarters", workload, contender)
    shares = ", ".join(f"{way} {seconds[way] / seconds['whole']:.0%}" for way in QUARTERS)
    print(f"{contender}: a quarter of the steps, against {seconds['whole']:.2f} s: {shares}")
    return {"workload": workload.name, "contender": contender, "seconds": seconds}


def _alone(module: str, function: str, *arguments: Any) -> dict[str, Any]:
    with fresh_processes() as pool:
        return pool.submit(_call, module, function, *arguments).result()


def _call(module: str, function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(f"speed.{module}"), function)(*arguments)


if __name__ == "__main__":
    app.run(main)
