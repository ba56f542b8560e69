"""Runs a manual's examples, as a reader would, in one folder.

A page's Python blocks are one program. Each `liquidjax tune` is cut to one short generation, and a
block after a comment `<!-- not run: why -->` is left out.
"""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from liquidjax import market

ROOT = Path(__file__).parents[2]


def listed(index):
    """The pages that start the rows of a page's tables."""
    names = re.findall(r"^\| \[.*?\]\(([\w/.-]+\.md)\)", (ROOT / index).read_text(), re.M)
    return [(Path(index).parent / name).as_posix() for name in names]


# In the order of the README's table, since later pages use the runs of earlier ones.
PAGES = ["README.md", *listed("README.md")]
COMMAND = f"""#!/bin/sh
[ $# = 0 ] && set -- tune
[ "$1" = tune ] && set -- "$@" --config.search.generations=1 --config.train.epochs=2 \\
  --config.space.hidden_size=17,32 --config.space.backbone_depth=1,1
[ "$1" = walk-forward ] && set -- "$@" --config.search.generations=1 --config.search.ensemble=1
exec "{sys.executable}" -m liquidjax "$@"
"""


def blocks(text):
    """The language and the code of each block that is run."""
    pattern = r"(<!-- not run: .*? -->\n)?```(sh|python)\n((?s:.*?))```"
    return [(language, code) for skip, language, code in re.findall(pattern, text) if not skip]


def furnish(folder):
    """Gives it the reader's own files, and stand-ins for the scripts that install or write."""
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


def assert_examples_run(text, folder):
    environment = os.environ | {"PATH": f"{folder / 'scripts'}{os.pathsep}{os.environ['PATH']}"}
    for language, program in {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}.items():
        if code := "\n".join(code for kind, code in blocks(text) if kind == language):
            done = subprocess.run(
                [*program, code], cwd=folder, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr[-3000:]
