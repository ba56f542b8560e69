"""A program written against any release keeps working."""

import json
from pathlib import Path

import pytest

from liquidjax import config
from tests.compatibility.interface import interface

RELEASES = sorted((Path(__file__).parents[1] / "fixtures/interfaces").glob("*.json"))


@pytest.fixture(scope="module")
def today():
    return interface()


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def accepts_every_call(new, old):
    """Old parameters keep their names, defaults and places, and new ones may be left out."""

    def positional(parameters):
        return [parameter for parameter in parameters if parameter.startswith("positional")]

    def is_optional(parameter):
        return parameter.startswith("var_") or len(parameter.split()) > 2

    def is_kept(parameter):  # One that was required may have gained a default.
        return any(p == parameter or p.startswith(f"{parameter} ") for p in new)

    names = {parameter.split()[1] for parameter in old}
    places = zip(positional(new), positional(old), strict=False)
    return (
        all(map(is_kept, old))
        and all(now.split()[1] == then.split()[1] for now, then in places)
        and all(is_optional(p) for p in new if p.split()[1] not in names)
    )


@pytest.mark.parametrize(
    ("new", "is_accepted"),
    [
        (["positional_or_keyword a", "positional_or_keyword b 1", "keyword_only c 2"], True),
        (["positional_or_keyword a null", "positional_or_keyword b 1"], True),
        (["positional_or_keyword a", "positional_or_keyword b 10"], False),
        (["positional_or_keyword a", "keyword_only b 1"], False),
        (["positional_or_keyword a", "positional_or_keyword b 1", "keyword_only c"], False),
        (
            ["positional_or_keyword a", "positional_or_keyword c 2", "positional_or_keyword b 1"],
            False,
        ),
    ],
)
def test_the_check_tells_a_break_from_an_addition(new, is_accepted):
    old = ["positional_or_keyword a", "positional_or_keyword b 1"]
    assert accepts_every_call(new, old) == is_accepted


def test_every_name_is_still_there_and_takes_the_same_calls(today, released):
    assert not released["names"].keys() - today["names"].keys()
    broken = {
        name: (old, today["names"][name])
        for name, old in released["names"].items()
        if old is not None and not accepts_every_call(today["names"][name], old)
    }
    assert not broken


def test_every_flag_is_still_taken_and_no_new_one_is_required(today, released):
    for flag, old in released["flags"].items():
        new = today["flags"][flag]
        assert (new["nargs"], new["default"]) == (old["nargs"], old["default"]), flag
        assert new["required"] <= old["required"], flag
        assert new["choices"] is None or set(old["choices"]) <= set(new["choices"]), flag
    commands = {flag.rpartition(" ")[0] for flag in released["flags"]}
    for flag in today["flags"].keys() - released["flags"].keys():
        assert not (today["flags"][flag]["required"] and flag.rpartition(" ")[0] in commands), flag


def test_every_config_key_keeps_its_default_for_stored_runs(today, released):
    """A new run's default may change, if its row gives the earlier one as `before`."""
    meant = json.loads(json.dumps(config.flatten_stored({})))
    for key, default in released["config"].items():
        assert default in (today["config"][key], meant[key]), key
