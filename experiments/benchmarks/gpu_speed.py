"""Takes every figure that needs a GPU, in under ten minutes.

pip install ".[benchmark,cuda13]"
python experiments/benchmarks/gpu_speed.py --json gpu.json

Each part has a process of its own and no cache, so it compiles all that it runs. A part that is
not done within `--seconds` of the start is ended, and shown as such. `--tiny` checks the command
itself on any machine, and its figures mean nothing.
"""

import collections
import contextlib
import functools
import json
import os
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from absl import app, flags
from speed.workloads import Workload, fresh_processes

_JSON = flags.DEFINE_string("json", None, "Also write the figures to this file.")
_SECONDS = flags.DEFINE_float("seconds", 580, "The time for all the parts together.")
_TINY = flags.DEFINE_bool("tiny", False, "Shrink every part, so that a CPU can run it.")

_CONFIGS = Path(__file__).parents[2] / "configs"
_FULL_SHORTENED = {"search.generations": 2, "train.epochs": 1, "train.windows_per_epoch": 256}
_TINY_SEARCH = {
    "search.particles": 2,
    "search.generations": 1,
    "space.hidden_size": (4, 8),
    "space.backbone_depth": (1, 1),
    "space.batch_size": (16, 32),
    "train.epochs": 1,
    "train.sequence_length": 4,
    "swarm.backend": "jax",
    "swarm.layout": "single",
}

Figures = dict[str, Any]


def main(_: list[str]) -> None:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"
    deadline, tiny = time.monotonic() + _SECONDS.value, _TINY.value
    figures: dict[str, Figures | None] = {}

    def take(name: str, measure: Callable[..., Figures], *arguments: Any) -> Figures | None:
        figures[name] = _alone(functools.partial(measure, *arguments), deadline)
        print(f"{name}: {_described(figures[name])}", flush=True)
        if _JSON.value:
            Path(_JSON.value).write_text(json.dumps(figures, indent=2))
        return figures[name]

    if (machine := take("machine", _machine)) is None:
        return
    if not machine["accelerator"]:
        print("JAX has found no GPU, so these are a CPU's figures.")
    take("default search on a market", _market_search, "default.py", {}, tiny)
    take("default search on arrays", _array_search, tiny)
    take("configs/gpu.py", _market_search, "gpu.py", {}, tiny)

    particles, length = (2, 2) if tiny else (64, 32)
    workload = Workload("compact", length, particles, 1, 0, repeats=4, patience_seconds=20)
    ours = take(f"an epoch of {particles} particles", _swarm, workload)
    theirs = take("the same by ncps", _ncps, workload, machine)
    if ours and theirs:
        ratio, first = (theirs[key] / ours[key] for key in ("seconds", "first_seconds"))
        print(f"The swarm is {ratio:.3g} times as fast as ncps, and on a first call {first:.3g}.")

    shortened = ", ".join(f"{key}={value}" for key, value in _FULL_SHORTENED.items())
    name = f"configs/full.py, shortened to {shortened}"
    take(name, _market_search, "full.py", _FULL_SHORTENED, tiny)


def _alone(measure: Callable[[], Figures], deadline: float) -> Figures | None:
    """Measures in a new process, since JAX and PyTorch each keep the card's memory."""
    if time.monotonic() >= deadline:
        return None
    with fresh_processes() as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        try:
            return pool.submit(measure).result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            for process in (*worker.children(recursive=True), worker):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return None


def _described(figures: Figures | None) -> str:
    if figures is None:
        return "not done in time. Raise --seconds."
    shown = {key: round(x, 3) if isinstance(x, float) else x for key, x in figures.items()}
    return ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in shown.items())


def _machine() -> Figures:
    from speed import with_jax

    return with_jax.measure_machine()


def _swarm(workload: Workload) -> Figures:
    from speed import with_jax

    return with_jax.liquidjax(workload, "single")


def _ncps(workload: Workload, machine: Figures) -> Figures:
    import torch
    from speed import with_torch

    if machine["accelerator"] and not torch.cuda.is_available():
        raise RuntimeError("This PyTorch cannot use the GPU. Install a build of it for CUDA.")
    return with_torch.ncps(workload, machine) | {"torch": str(torch.__version__)}


def _market_search(file: str, changes: dict[str, Any], tiny: bool) -> Figures:
    import liquidjax

    config = runpy.run_path(str(_CONFIGS / file))["get_config"]()
    config.update_from_flattened_dict(changes | (_TINY_SEARCH if tiny else {}))
    bars = liquidjax.market.simulate(2000 if tiny else 40_000).bars
    with tempfile.TemporaryDirectory() as folder:
        return _timed(lambda: liquidjax.tune(bars, config, folder, progress=False).trials)


def _array_search(tiny: bool) -> Figures:
    from liquidjax import swarm

    leaky_sums = runpy.run_path(str(_CONFIGS / "arrays.py"))["leaky_sums"]
    train, validation = leaky_sums(40 if tiny else 2500, 4 if tiny else 32, seed=0)
    space, settings = swarm.default_space(train), {"progress": False}
    if tiny:
        settings |= {"particles": 1, "generations": 1, "epochs": 1, "backend": "jax"}
    return _timed(lambda: swarm.tune(space, train, validation, **settings).table)


def _timed(search: Callable[[], Any]) -> Figures:
    """`search` returns its table of trials. Its seconds include the compiling."""
    import jax

    compiling = collections.defaultdict(list)

    def listen(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
        if "backend_compile" in event:
            compiling["training" if "epoch" in fun_name else "other"].append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    began = time.perf_counter()
    trials = search()
    figures = {"seconds": time.perf_counter() - began, "trials": len(trials)}
    for kind in ("training", "other"):
        figures[f"{kind}_programs"] = len(compiling[kind])
        figures[f"seconds_compiling_{kind}"] = sum(compiling[kind])
    too_large = int((trials.status == "too_large").sum())
    return figures | {"too_large": too_large, "best_val_loss": float(trials.val_loss.min())}


if __name__ == "__main__":
    app.run(main)
