"""The paper's tasks, against its authors' counts and against their definitions."""

import numpy as np
import pandas as pd
import pytest

from experiments.paper import tasks, trees
from tests.experiments.test_scripts import run


def test_xor_has_the_published_test_set_and_its_events_give_the_parity():
    x, labels, dt, mask = tasks.xor(10_000, 48736)
    assert (labels.sum(), mask.sum()) == (5089, 93_144)
    bits, gaps = x[..., 0], np.rint(32 * dt)
    # Between two events, the earlier one's bit repeats.
    ones = bits.sum(axis=1) + (bits[:, :-1] * (gaps[:, 1:] - 1) * mask[:, 1:]).sum(axis=1)
    np.testing.assert_array_equal(ones % 2, labels)


def test_cheetah_has_the_papers_split_and_its_targets_are_the_next_states(data):
    path = data / "cheetah/traces.npz"
    states, parts = np.load(path)["states"].astype(np.float32), tasks.cheetah(path)
    assert [part.x.shape for part in parts] == [(97 * n, 32, 17) for n in (10, 5, 10)]
    for (x, y), first in zip(parts, (15, 0, 5), strict=True):
        np.testing.assert_array_equal(x[98], states[first + 1, 10:42])
        np.testing.assert_array_equal(y[98], states[first + 1, 11:43])


def test_walker_targets_are_the_next_states_and_a_tenth_of_steps_are_missing(data):
    parts = tasks.walker(data / "walker/rollouts.npz")
    assert [part.x.shape for part in parts] == [(n, 64, 17) for n in (9684, 1272, 1937)]
    x, y, dt = parts[0]
    follows = (x[:, 1:] == y[:, :-1]).all(axis=-1)
    np.testing.assert_array_equal(follows, dt[:, 1:] == 1)
    assert abs(1 / dt.mean() - 0.9) < 0.005


def test_the_trees_summaries_follow_the_times_and_count_an_absent_channel():
    rows = [(7, 30, "HR", 90.0), (7, 10, "HR", 60.0), (7, 20, "HR", 120.0), (8, 0, "pH", 7.4)]
    table = trees.summaries(pd.DataFrame(rows, columns=[*"itcv"]), *"itcv")
    expected = {"mean": 90, "std": 30, "min": 60, "max": 120, "first": 60, "last": 90, "count": 3}
    assert {name: table.loc[7, f"HR_{name}"] for name in trees.SUMMARIES} == expected
    assert table.loc[8].filter(like="HR").dropna().to_dict() == {"HR_count": 0}


@pytest.fixture
def stays(tmp_path):
    """Invented sets A and B, in which those who die have a higher pulse."""
    rng = np.random.default_rng(0)
    for name, first in (("a", 0), ("b", 1000)):
        died = pd.Series(rng.random(200) < 0.3, first + rng.permutation(200), int, name="died")
        events = pd.DataFrame({"id": np.repeat(died.index, 12)})
        events["minute"] = rng.integers(0, 240, len(events))
        events["variable"] = rng.choice(["HR", "pH"], len(events))
        pulse = rng.normal(80, 10, len(events)) + 20 * died[events["id"]].to_numpy()
        events["value"] = np.where(
            events["variable"] == "HR", pulse, rng.normal(7.4, 0.1, len(pulse))
        )
        events.to_parquet(tmp_path / f"set-{name}-events.parquet")
        died.to_csv(tmp_path / f"set-{name}-outcomes.csv", index_label="id")
    return tmp_path


def test_the_physionet_script_makes_its_table(stays):
    settings = "seeds=2", "rows=('cfc','trees')", "search.generations=1", "search.particles=1"
    done = run("paper/physionet.py", f"--data={stays}", *(f"--config.{s}" for s in settings))
    rows = {
        row[1]: row[2] for row in (f" {line}".split(" | ") for line in done.stdout.splitlines()[2:])
    }
    assert list(rows) == ["CfC", "LightGBM on summaries", "The CfC paper's, on set A alone"]
    *ours, published = (float(figure.split()[0]) for figure in rows.values())
    assert min(ours) > 0.9
    assert published == 0.839
