"""Runs the examples of the released manual on today's code, since users' programs are like them."""

import functools
import re

import pytest

from tests.examples.manual import PAGES, ROOT, assert_examples_run, blocks, furnish

pytestmark = pytest.mark.examples

# What a user must change, from the old text to the new. CHANGELOG.md names each old text.
UPGRADES: dict[str, str] = {}

# The earlier pages whose runs a page uses.
NEEDS = {
    "docs/sensitivity.md": ["README.md"],
    "docs/optimizers.md": ["README.md"],
    "docs/hardware.md": ["README.md"],
    "docs/results.md": ["docs/tuning.md"],
    "docs/forecasting.md": ["README.md", "docs/tuning.md"],
    "docs/live.md": ["README.md"],
    "docs/export.md": ["README.md"],
    "docs/score.md": ["docs/tuning.md"],
}


def upgraded_pages():
    text = (ROOT / "tests/fixtures/40c9f3c/manual.md").read_text()
    changelog = (ROOT / "CHANGELOG.md").read_text()
    for old, new in UPGRADES.items():
        assert old in text, f"No released example has {old!r}."
        assert old in changelog, f"CHANGELOG.md does not name {old!r}."
        text = text.replace(old, new)
    _, *parts = re.split(r"^## (\S+\.md)$", text, flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


RELEASED = upgraded_pages()


def is_in_todays_manual(page):
    """If so, `test_manual.py` runs it."""
    return page in PAGES and blocks((ROOT / page).read_text()) == blocks(RELEASED[page])


@pytest.fixture(scope="module")
def assert_runs(tmp_path_factory):
    folder = furnish(tmp_path_factory.mktemp("released"))
    return functools.cache(lambda page: assert_examples_run(RELEASED[page], folder))


@pytest.mark.parametrize("page", [page for page in RELEASED if not is_in_todays_manual(page)])
def test_its_examples_still_run(page, assert_runs):
    for each in (*NEEDS.get(page, ()), page):
        assert_runs(each)
