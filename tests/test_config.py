import dataclasses
import json
from pathlib import Path

from liquidjax import config

RELEASES = Path(__file__).parent / "fixtures/interfaces"


def test_a_stored_run_that_lacks_a_key_keeps_its_old_meaning(monkeypatch):
    released = json.loads((RELEASES / "05fc6d6.json").read_text())["config"]
    meant = json.loads(json.dumps(config.flatten_stored({})))
    assert {key: meant[key] for key in released} == released

    changed = dataclasses.replace(config.ROWS["search.ensemble"], default=8, before=1)
    monkeypatch.setitem(config.ROWS, "search.ensemble", changed)
    assert config.flatten({})["search.ensemble"] == 8
    assert config.flatten_stored({"search": {"particles": 2}})["search.ensemble"] == 1
    assert config.flatten_stored({"search": {"ensemble": 3}})["search.ensemble"] == 3
