"""The paper's tasks, against its authors' counts and against their definitions."""

import numpy as np

from experiments.paper import tasks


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
