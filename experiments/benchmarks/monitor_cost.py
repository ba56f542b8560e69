"""What the monitor adds to the swarm's training time.

    python experiments/benchmarks/monitor_cost.py --sizes 16,32,64 --rounds 15

Each size trains in turn with the monitor off and on, host work included, and the ratio is taken
within each round, so that a machine whose speed drifts affects both alike. Use a quiet machine.
"""

import time

import numpy as np
from absl import app, flags

from liquidjax import optim, swarm
from liquidjax.networks.cfc import CfC
from liquidjax.swarm.engine import Swarm
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training.history import Budget
from liquidjax.swarm.training.plan import Plan

SIZES = flags.DEFINE_list("sizes", ["16", "32", "64"], "Hidden sizes to measure.")
PARTICLES = flags.DEFINE_integer("particles", 2, "Networks a swarm.", lower_bound=1)
WINDOWS = flags.DEFINE_integer("windows", 1024, "Training windows of 32 steps.", lower_bound=4)
EPOCHS = flags.DEFINE_integer("epochs", 5, "Epochs a round.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 15, "Turns of off and on.", lower_bound=1)
LAYOUT = flags.DEFINE_enum("layout", "auto", ["auto", "single", "grouped"], "The swarm's layout.")

MONITORS = {"off": optim.Monitor(metrics=()), "default": None, "every metric": optim.Monitor()}


def noise(windows: int, seed: int) -> swarm.Sequences:
    rows = np.random.default_rng(seed).normal(size=(28 * windows + 4, 52))
    return swarm.Sequences.windows(rows[:, 1:], rows[:, 0], length=32)


def seconds(networks: Swarm, size: int) -> float:
    particles = [
        Particle.parse({"hidden_size": size, "backbone_depth": 1}, CfC(), seed=i)
        for i in range(PARTICLES.value)
    ]
    began = time.perf_counter()
    networks.evaluate(particles, Budget(EPOCHS.value, EPOCHS.value))
    return time.perf_counter() - began


def main(_: list[str]) -> None:
    data = noise(WINDOWS.value, 0), noise(WINDOWS.value // 4, 1)
    plan, names = Plan.for_this_machine(LAYOUT.value), list(MONITORS)
    swarms = {name: Swarm(*data, plan, monitor=monitor) for name, monitor in MONITORS.items()}
    print("units  monitor       first call  later calls  over off (quartiles)")
    for size in map(int, SIZES.value):
        seconds(Swarm(*data, plan, monitor=optim.Monitor(metrics=["loss"])), size)  # Compiles.
        first = {name: seconds(swarms[name], size) for name in names}
        times: dict[str, list[float]] = {name: [] for name in names}
        for round_ in range(ROUNDS.value):
            for name in np.roll(names, round_):
                times[name].append(seconds(swarms[name], size))
        for name in names:
            low, mid, high = np.quantile(
                np.divide(times[name], times["off"]) - 1, [0.25, 0.5, 0.75]
            )
            print(
                f"{size:5}  {name:12}  {first[name]:8.2f} s  {np.median(times[name]):9.3f} s"
                f"  {mid:+.1%} ({low:+.1%} to {high:+.1%})"
            )


if __name__ == "__main__":
    app.run(main)
