from liquidjax.search import Dimension, loop

SPACE = {"x": Dimension(-2, 2)}


def search(earlier, generations, commits):
    def evaluate(points, _):
        return [p | {"status": "ok" if p["x"] > 0 else "pruned"} for p in points]

    return loop.run(
        loop.searcher("pso", SPACE, 4, 0, {}),
        earlier,
        particles=4,
        generations=generations,
        keep=2,
        evaluate=evaluate,
        score=lambda trial: round(trial["x"] ** 2, 1),
        commit=lambda trials, leaders: commits.append((len(trials), leaders)),
    )


def test_a_replayed_search_goes_on_as_an_unbroken_one_and_the_earliest_finished_trials_lead():
    unbroken, resumed = [], []
    trials = search([], 6, unbroken)
    assert search(trials[:8], 6, resumed) == trials
    assert resumed == unbroken[2:]
    ranked = sorted((round(t["x"] ** 2, 1), i) for i, t in enumerate(trials) if t["x"] > 0)
    assert ranked[0][0] == ranked[1][0]
    assert unbroken[-1] == (24, [i for _, i in ranked[:2]])
