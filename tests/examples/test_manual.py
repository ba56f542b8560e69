"""Runs the README's and the manual's examples, as a reader would, in one folder.

A page's Python blocks are one program. Each `liquidjax tune` is cut to one short generation, and a
block after a comment `<!-- not run: why -->` is left out.
"""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from liquidjax import market

pytestmark = pytest.mark.examples

ROOT = Path(__file__).parents[2]


def listed(index):
    """The pages that start the rows of a page's tables."""
    names = re.findall(r"^\| \[.*?\]\(([\w/.-]+\.md)\)", (ROOT / index).read_text(), re.M)
    return [(Path(index).parent / name).as_posix() for name in names]


# In the order of the README's table, since later pages use the runs of earlier ones.
PAGES = ["README.md", *listed("README.md")]
# Their code blocks are signatures and synopses, which are not run.
REFERENCE = listed("docs/reference/README.md")
COMMAND = f"""#!/bin/sh
[ $# = 0 ] && set -- tune
[ "$1" = tune ] && set -- "$@" --config.search.generations=1 --config.train.epochs=2 \\
  --config.space.hidden_size=17,32 --config.space.backbone_depth=1,1
[ "$1" = walk-forward ] && set -- "$@" --config.search.generations=1 --config.search.ensemble=1
exec "{sys.executable}" -m liquidjax "$@"
"""


def blocks(page, language):
    pattern = rf"(<!-- not run: .*? -->\n)?```{language}\n((?s:.*?))```"
    return [code for skip, code in re.findall(pattern, (ROOT / page).read_text()) if not skip]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the reader's own files, and stand-ins for the scripts that install or write."""
    folder = tmp_path_factory.mktemp("manual")
    bars = market.simulate(16_000).bars
    shift = np.datetime64("2025-01-01") - bars.time[14_000].astype("M8[D]")
    bars = dataclasses.replace(bars, time=bars.time + shift, symbol="NQ.v.0")
    for name in ("bars", "newer", "nq"):
        market.write_dbn(bars, folder / f"{name}.dbn.zst")
    (folder / "configs").symlink_to(ROOT / "configs")
    (folder / "scripts").mkdir()
    for name, text in {"liquidjax": COMMAND, "run.sh": COMMAND, "test.sh": "#!/bin/sh\n"}.items():
        (folder / "scripts" / name).write_text(text)
        (folder / "scripts" / name).chmod(0o755)
    (folder / "scripts/reference.py").touch()  # CI runs the real one, with --check.
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_its_examples_run(page, folder):
    environment = os.environ | {"PATH": f"{folder / 'scripts'}{os.pathsep}{os.environ['PATH']}"}
    for language, program in {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}.items():
        if code := "\n".join(blocks(page, language)):
            done = subprocess.run(
                [*program, code], cwd=folder, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr[-3000:]


def test_every_page_is_listed_and_every_link_leads_somewhere():
    assert {ROOT / name for name in PAGES[1:] + REFERENCE} == set(ROOT.glob("docs/**/*.md"))
    for page in (ROOT / name for name in PAGES + REFERENCE):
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
            'class SplitSettings:\n    gap: int = _row(0, "Gap")',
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


def test_optuna_drives_the_swarm():
    pytest.importorskip("optuna", reason="needs Optuna")
    script = [
        sys.executable,
        ROOT / "experiments/studies/optuna_swarm.py",
        "--batches=2",
        "--particles=3",
    ]
    output = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    first, second = map(float, re.findall(r"loss ([\d.]+)", output))
    assert second <= first < 0.3  # The target's variance is about 2.
