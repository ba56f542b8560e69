"""Which Python the scripts choose, among imitations, and what they say where none can serve."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[1] / "scripts/run.sh"
SUPPORTED = "Python 3.11 to 3.14, on Linux, on Macs with Apple silicon, and on Windows under WSL 2"

# It answers questions as that version would, makes environments of itself, and installs nothing.
PYTHON = """#!/bin/sh
case "$1 $2" in
  -c*) exec "{real}" -S -c "import platform, sys
sys.version_info = {version}
platform.system, platform.machine = lambda: '{system}', lambda: '{machine}'
$2" ;;
  "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "-m liquidjax") echo "{version}" ;;
esac
"""


@pytest.fixture
def launch(tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("awk", "cat", "cksum", "cp", "dirname", "mkdir", "tr"):
        (tools / name).symlink_to(shutil.which(name))

    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def launch(pythons, system="Linux", machine="x86_64", rosetta=False, **environment):
        write(tools / "uname", f'#!/bin/sh\n[ "$1" = -s ] && echo {system} || echo {machine}\n')
        write(tools / "sysctl", f"#!/bin/sh\necho {int(rosetta)}\n")
        for name, minor in pythons.items():
            facts = {"version": (3, minor), "system": system, "machine": machine}
            write(tools / name, PYTHON.format(real=sys.executable, **facts))
        environment |= {"PATH": str(tools), "LIQUIDJAX_VENV": str(tools / "venv")}
        command = [shutil.which("bash"), RUN]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return launch


@pytest.mark.parametrize(
    ("pythons", "settings", "chosen"),
    [
        ({"python3": 15, "python3.14": 14, "python3.12": 12}, {}, 14),
        ({"python3": 10, "python3.11": 11}, {}, 11),
        ({"python3": 12, "python3.14": 14}, {"system": "Darwin", "machine": "arm64"}, 12),
        ({"python3": 12, "mine": 13}, {"PYTHON": "mine"}, 13),
    ],
)
def test_a_supported_python_is_chosen(launch, pythons, settings, chosen):
    result = launch(pythons, **settings)
    assert (result.returncode, result.stdout) == (0, f"(3, {chosen})\n"), result.stderr


@pytest.mark.parametrize(
    ("pythons", "settings", "cause"),
    [
        ({"python3": 15, "python": 10}, {}, "no supported Python"),
        ({"python3": 12, "mine": 15}, {"PYTHON": "mine"}, "PYTHON is mine"),
        ({"python3": 12, "venv/bin/python": 15}, {}, "Delete that folder"),
        ({"python3": 12}, {"system": "Darwin"}, "Intel Macs"),
        ({"python3": 12}, {"system": "Darwin", "rosetta": True}, "no supported Python"),
        ({"python3": 12}, {"system": "MINGW64_NT-10.0"}, "run this script under WSL 2"),
    ],
)
def test_otherwise_it_says_what_is_supported_and_installs_nothing(launch, pythons, settings, cause):
    result = launch(pythons, **settings)
    assert result.returncode == 2
    assert cause in result.stderr
    assert SUPPORTED in result.stderr
    assert "Installing" not in result.stderr
