"""What a release stored opens, and a search that it began ends as it would have."""

import json
import shutil

import pytest

import liquidjax
from tests.compatibility.searches import FIXTURES, MARKETS, tune_arrays, tune_market

pytestmark = pytest.mark.usefixtures("blank_charts", "optimized")

_LOSSES = ("val_loss", "objective")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", [*MARKETS, "arrays"])
def test_an_unfinished_search_resumes_to_the_trials_of_its_release(name, tmp_path):
    folder = shutil.copytree(FIXTURES / "unfinished" / name, tmp_path / name)
    begun = (folder / "trials.jsonl").read_text()
    tune_arrays(folder) if name == "arrays" else tune_market(name, folder)

    expected = lines(FIXTURES / f"unfinished/{name}.jsonl")
    assert 0 < begun.count("\n") < len(expected)
    assert (folder / "trials.jsonl").read_text().startswith(begun)
    for trial, released in zip(lines(folder / "trials.jsonl"), expected, strict=True):
        if name == "market-sharpe":  # That release's Sharpe ratios were of log returns.
            del released["objective"]
        for key, value in released.items():
            # Processors round differently, which moves the losses and a swept threshold.
            is_rounded = key in (*_LOSSES, "hyperparameters")
            assert trial[key] == (pytest.approx(value, rel=1e-3) if is_rounded else value), key
        searched = [key for key in released["hyperparameters"] if not key.startswith("signal")]
        assert all(trial["hyperparameters"][k] == released["hyperparameters"][k] for k in searched)


@pytest.mark.charts
def test_a_stored_sensitivity_is_shown_in_the_report(tmp_path):
    folder = shutil.copytree(FIXTURES / "unfinished/market", tmp_path / "run")
    tune_market("market", folder)
    shutil.copy(FIXTURES / "sensitivity-1/sensitivity.json", folder)
    stored = json.loads((folder / "sensitivity.json").read_text())
    page = liquidjax.Run(folder).write_report().read_text()
    assert all(row["recommendation"] in page for row in stored["dimensions"])
