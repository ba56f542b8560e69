"""Runs the README's and the manual's examples, and checks its links and its reference."""

import doctest
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import cfc, lora, market, swarm
from tests.examples.manual import PAGES, ROOT, assert_examples_run, furnish, listed

pytestmark = pytest.mark.examples

# Their code blocks are signatures and synopses, which are not run.
REFERENCE = listed("docs/reference/README.md")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("manual"))


@pytest.mark.parametrize("page", PAGES)
def test_its_examples_run(page, folder):
    assert_examples_run((ROOT / page).read_text(), folder)


def test_the_docstrings_examples_run(tmp_path, monkeypatch):
    """The reference shows them all. Those of `tune` go first, since others use what they save."""
    text = "".join((ROOT / page).read_text() for page in REFERENCE)
    examples = re.findall(r"```pycon\n(.*?)```", text, re.S)
    assert len(examples) > 10
    monkeypatch.chdir(tmp_path)
    names = {"liquidjax": liquidjax, "cfc": cfc, "lora": lora, "market": market, "swarm": swarm}
    names |= {"jax": jax, "np": np, "pd": pd}
    for example in sorted(examples, key=lambda example: ".tune(" not in example):
        test = doctest.DocTestParser().get_doctest(example, dict(names), "example", None, 0)
        assert not doctest.DocTestRunner().run(test).failed


def test_every_page_is_listed_and_every_link_leads_somewhere():
    assert {ROOT / name for name in PAGES[1:] + REFERENCE} == set(ROOT.glob("docs/**/*.md"))
    others = ROOT / "CHANGELOG.md", *ROOT.glob("experiments/*/README.md")
    for page in (*(ROOT / name for name in PAGES + REFERENCE), *others):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
                assert anchor in slugs, f"{page.name} links to {name}#{anchor}"


def test_the_reference_lists_the_features_in_their_columns():
    text, first = (ROOT / "docs/reference/features.md").read_text(), 0
    for start, end, cell in re.findall(r"^\| (\d+)–?(\d*) \| (.*?) \|", text, re.M):
        assert int(start) == first
        names = market.FEATURE_NAMES[first : (first := int(end or start) + 1)]
        assert tuple(re.findall(r"\w+", cell)) == names
    assert first == len(market.FEATURE_NAMES)


def test_the_reference_check_names_what_is_stale_or_undescribed(tmp_path):
    pytest.importorskip("griffe", reason="needs the extra `lint`")
    for folder in ("liquidjax", "scripts", "docs/reference"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file, old, new in [
        ("market/simulator.py", "def simulate(", "def simulate(novelty: int = 0, "),
        ("search/pso.py", "Returns the points", "The points"),
        ("cli/parser.py", ', help="print JSON"', ""),
        (
            "config.py",
            "class SplitSettings:",
            'class SplitSettings:\n    gap: int = keys.key(0, "Gap")',
        ),
    ]:
        path = tmp_path / "liquidjax" / file
        path.write_text(path.read_text().replace(old, new))
    script = [sys.executable, tmp_path / "scripts/reference.py", "--check"]
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 1
    for fault in (
        "simulate does not describe novelty",
        "PSO.ask does not say what it returns",
        "The flag json has no help",
        *(f"{page}.md is out of date" for page in ("market", "search", "commands", "config")),
    ):
        assert fault in done.stderr
    assert "split.gap" not in (tmp_path / "docs/reference/config.md").read_text()
