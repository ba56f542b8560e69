import dataclasses
import json

import numpy as np
import pytest

from liquidjax import LiquidJaxError, swarm
from liquidjax.report.diagnostics import race_text
from liquidjax.swarm.diagnostics.race import built_in_task, epochs_to_reach
from tests.swarm.common import NETWORK, task

RATES = (1e-5, 1e-3, 1e-2, 0.1)


@pytest.fixture(scope="module")
def race():
    with pytest.MonkeyPatch.context() as patch:  # No test needs the timings to be steady.
        patch.setattr("liquidjax.swarm.diagnostics.race._TIMING_SECONDS", 0)
        return swarm.rank_optimizers(
            NETWORK, *task(), needs={"memory": 1}, steps=60, learning_rates=RATES
        )


def names(race):
    return [entrant.name for entrant in race.ranking]


def test_low_memory_ranks_sgd_first_because_its_measured_state_is_smallest(race):
    weights = 3 * 16 + 16 * 16 + 17 * 32 + 17
    assert (race.weights, names(race)[0]) == (weights, "sgd")
    copies = {entrant.name: entrant.state_bytes // (4 * weights) for entrant in race.ranking}
    assert copies == {"sgd": 1, "adam": 2, "adamw": 2, "hn_adam": 3, "bge_adam": 3}

    bloated = dataclasses.replace(race.ranking[0], state_bytes=10**6)
    other = dataclasses.replace(race, ranking=(bloated, *race.ranking[1:]))
    assert names(other.for_needs({"memory": 1}))[-1] == "sgd"


def test_each_figure_is_that_of_the_optimizers_own_trials(race):
    for entrant in race.ranking:
        particles = [NETWORK | {"learning_rate": rate} for rate in RATES]
        settings = {"epochs": 15, "patience": 15, "optimizer": entrant.name, "backend": "jax"}
        trials = swarm.evaluate(particles, *task(), **settings)
        losses = np.array([trial.val_loss for trial in trials])
        assert (entrant.learning_rate, entrant.val_loss) == (RATES[losses.argmin()], losses.min())
        assert list(entrant.working_rates) == list(np.array(RATES)[losses <= race.target_loss])
        reached = np.flatnonzero(np.array(trials[losses.argmin()].val_losses) <= race.target_loss)
        if len(reached):
            assert 4 * reached[0] < entrant.steps_to_target <= 4 * (reached[0] + 1)
        else:
            assert entrant.steps_to_target is None
    assert len({entrant.learning_rate for entrant in race.ranking}) > 1


def test_each_need_is_won_by_the_best_figure_for_it(race):
    def winner(need):
        return race.for_needs({need: 1}).ranking[0]

    assert winner("time").step_seconds == min(e.step_seconds for e in race.ranking)
    steps = [e.steps_to_target for e in race.ranking if e.steps_to_target is not None]
    assert winner("convergence").steps_to_target == min(steps)
    assert len(winner("robustness").working_rates) == max(
        len(e.working_rates) for e in race.ranking
    )
    assert set(names(race.for_needs({"adaptive": 1}))[:2]) == {"hn_adam", "bge_adam"}

    mixed = race.for_needs({"memory": 3, "adaptive": 1}).to_json()
    scores = {
        e["name"]: e["score"] for e in json.loads(json.dumps(mixed, allow_nan=False))["ranking"]
    }
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    assert (scores["sgd"], scores["hn_adam"]) == pytest.approx((0.75, 0.5))


def test_the_advice_gives_the_rates_at_which_the_first_works(race):
    def advice(**first):
        result = race.to_json()
        result["ranking"][0] |= first
        return race_text(result).split("\n\n")[-1]

    text = advice(learning_rate=0.1, working_rates=[0.03, 0.1, 0.3])
    assert "hyperparameters.learning_rate=0.1\n" in text
    assert text.endswith('space.learning_rate="(0.03,0.3)"')
    assert "never reached the target" in advice(working_rates=[])
    assert "--config" not in advice(learning_rate=None, working_rates=[])


def test_the_target_is_crossed_between_epochs():
    assert epochs_to_reach(2, [9, 5, 1, 3]) == 1.75
    assert epochs_to_reach(2, [9, np.nan, 3]) is None


def test_the_built_in_task_needs_memory():
    train, _ = built_in_task()
    x, y = train.arrays.x, train.arrays.y
    products = np.column_stack([x, np.tanh(x[:, :1]) * np.tanh(x), np.tanh(x)])
    unexplained = np.linalg.lstsq(products, y)[1][0] / len(y)
    assert 0.2 < unexplained / y.var() < 0.8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"needs": {"memmory": 1}}, "Did you mean 'memory'"),
        ({"needs": {"time": 0}}, "above zero"),
        ({"needs": {"time": -1}}, "weight of time"),
        ({"learning_rates": []}, "at least one"),
        ({"steps": 0}, "steps"),
        ({"particle": {"hidden_size": 0}}, "hidden_size"),
        ({"particle": {"hidden_size": 10**6}}, "does not fit"),
        ({"train": task()[0]}, "validation"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        swarm.rank_optimizers(**options)
