"""What is promised of a stored thing, in terms of the public interface alone."""

import contextlib
import json
import shutil

import pytest

# A lost leader is trained again with only a warning, which would hide that it no longer opens.
NO_RETRAINING = pytest.mark.filterwarnings("error:.*trained again:liquidjax.LiquidJaxWarning")

_KEPT = ("status", "val_loss", "train_loss", "epochs", "best_epoch")


@contextlib.contextmanager
def only_read(fixture, copy):
    """Yields a read-only copy of the folder, which must end as it began.

    Root may write there all the same, so even a file that came and went is looked for: it would
    have changed its folder's time.
    """

    def contents():
        return {
            path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
            for path in (copy, *copy.rglob("*"))
        }

    shutil.copytree(fixture, copy)
    before = contents()
    for path in before:
        path.chmod(0o555)
    try:
        yield copy
    finally:
        for path in before:
            path.chmod(0o755)
    assert contents() == before


def stored_trials(fixture):
    """As the release wrote them. Today's code may lay a copy's file out in another way."""
    return [json.loads(line) for line in (fixture / "trials.jsonl").read_text().splitlines()]


def assert_run_keeps_its_trials(run, fixture, total):
    rows = run.trials.to_dict("records")
    assert len(rows) == total
    for row, stored in zip(rows, stored_trials(fixture), strict=False):
        expected = {key: stored[key] for key in _KEPT} | stored["hyperparameters"]
        assert {key: row[key] for key in expected} == expected


def assert_search_keeps_its_trials(result, fixture, total):
    assert len(result.trials) == total
    for trial, stored in zip(result.trials, stored_trials(fixture), strict=False):
        assert {key: getattr(trial, key) for key in _KEPT} == {key: stored[key] for key in _KEPT}
        assert list(trial.val_losses) == stored["val_losses"]
        assert trial.val_metric == stored.get("val_metric")
        assert stored["hyperparameters"].items() <= trial.hyperparameters.items()


def leaders(fixture):
    """The numbers of the trials whose weights the release kept."""
    return {int(path.name.removeprefix("leader-")) for path in fixture.glob("leader-*")}
