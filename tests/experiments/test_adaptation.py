import dataclasses
import itertools
import json
import runpy
from pathlib import Path

import pytest

from experiments.benchmarks import adaptation_cost as cost
from liquidjax import LiquidJaxError

COUNTS = ("adaptations", "sequences", "steps", "positions")


def benchmark(name):
    path = Path(__file__).parents[2] / f"configs/benchmarks/{name}.py"
    return runpy.run_path(path)["get_config"]()


@pytest.mark.parametrize(
    ("requests", "rate", "kept"),
    [(4, 0, 4), (4, 0.5, 2), (4, 1, 0), (5, 0.5, 3), (1, 0.5, 1), (5, 0.9, 1), (4, 0.7, 1)],
)
def test_skipping_rounds_halves_up(requests, rate, kept):
    assert cost.not_skipped(requests, rate) == kept


def test_the_cost_grid_counts_what_the_loop_did():
    config = benchmark("adaptation_cost")
    config.grid.update(window=(32,), epochs=(1, 2), skip_rate=(0.0, 0.5, 1.0))
    config.data.update(history_bars=2000, later_bars=300)
    config.update(model_epochs=1, repeats=1)
    config.model.hidden_size, config.adapter.batch_size = 4, 3
    # Three windows, since the tail of one is dropped; four, with a tail of two; too short; four.
    config.request_bars = (97, 98, 7, 128)
    service = cost.prepare(config)
    ticks = itertools.accumulate(itertools.cycle([0, 5, 0, 2]))  # A warm-up, then a timed pass.
    found = cost.measure(service, config, clock=lambda: next(ticks))

    points = {(point["epochs"], point["skip_rate"]): point for point in found["points"]}
    assert {key: tuple(point[name] for name in COUNTS) for key, point in points.items()} == {
        (1, 0.0): (3, 11, 5, 322),
        (1, 0.5): (2, 7, 3, 194),
        (1, 1.0): (0, 0, 0, 0),
        (2, 0.0): (3, 22, 10, 644),
        (2, 0.5): (2, 14, 6, 388),
        (2, 1.0): (0, 0, 0, 0),
    }
    half, idle = points[1, 0.5], points[2, 1.0]
    assert (half["compile_ms"], half["ms"], half["ms_per_adaptation"]) == (3000, 2000, 1000)
    assert half["ms_per_thousand_positions"] == pytest.approx(2000 / 0.194)
    # With every request skipped, nothing is left of the earlier points' adapters.
    assert idle["r2"] == idle["fine_tune_r2"] == found["frozen_r2"] != half["r2"]
    assert half["fine_tune_r2"] not in (half["r2"], found["frozen_r2"])

    matrices = [(51, 4), (4, 4), (4, 8), (4, 1)]
    assert found["parameters"] == sum(rows * columns for rows, columns in matrices) + 4 + 8 + 1
    assert found["trainable"] == 4 * sum(map(sum, matrices))
    header, _, _, *lines = cost.table(json.loads(json.dumps(found, allow_nan=False))).splitlines()
    assert f"{found['trainable_share']:.1%}" in header
    assert (len(lines), len(set(map(len, lines)))) == (7, 1)

    longer = dataclasses.replace(service, requests=[slice(2000, 2130)])
    config.grid.update(window=(64,), epochs=(1,), skip_rate=(0.0,))
    [point] = cost.measure(longer, config)["points"]
    assert tuple(point[name] for name in COUNTS) == (1, 3, 1, 130)

    config.grid.skip_rate = (1.5,)
    with pytest.raises(LiquidJaxError, match="skip rate"):
        cost.prepare(config)
