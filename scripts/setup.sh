# Sourced by run.sh and test.sh. Makes the virtual environment if needed and installs into it, with
# the extras in $extras. Sets $root and $venv. LIQUIDJAX_VENV and PYTHON override the defaults.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${LIQUIDJAX_VENV:-$root/.venv}

# Databento's reader has no build for a later Python, and JAX has none for an Intel Mac.
refuse() {
  echo "error: $1" >&2
  echo "liquidjax runs on Python 3.11 to 3.14, on Linux, on Macs with Apple silicon, and on" \
    "Windows under WSL 2." >&2
  exit 2
}

# An Intel build of Python can run on Apple silicon, and cannot install JAX there either.
is_supported() {
  "$1" -c 'import platform, sys
is_intel_mac = (platform.system(), platform.machine()) == ("Darwin", "x86_64")
sys.exit(is_intel_mac or not (3, 11) <= sys.version_info[:2] <= (3, 14))' 2>/dev/null
}

find_python() {
  local name
  if [ -n "${PYTHON:-}" ]; then
    is_supported "$PYTHON" || refuse "PYTHON is $PYTHON, which is not a supported Python."
  fi
  for name in ${PYTHON:+"$PYTHON"} python3 python3.{14,13,12,11} python; do
    if is_supported "$name"; then
      echo "$name"
      return
    fi
  done
  refuse "There is no supported Python here. Install one, or name it in PYTHON."
}

# CUDA 13 needs driver 580 and a GPU of compute capability 7.5; older ones get CUDA 12.
cuda_extra() {
  [ "$(uname -s)" = Linux ] || return 0
  { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null || true; } |
    awk -F', ' 'NR == 1 && /^[0-9]/ { print ($1 + 0 >= 580 && $2 + 0 >= 7.5) ? "cuda13" : "cuda12" }'
}

case "$(uname -s) $(uname -m)" in
  MINGW* | MSYS* | CYGWIN*) refuse "On Windows, run this script under WSL 2." ;;
  "Darwin x86_64") # A shell under Rosetta says the same.
    [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" = 1 ] || refuse "JAX has no build for Intel Macs."
    ;;
esac

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
  python=$(find_python)
  echo "Making a virtual environment in $venv" >&2
  "$python" -m venv "$venv" >&2
fi
is_supported "$venv/bin/python" ||
  refuse "The Python in $venv is not supported. Delete that folder, and run this again."

extras=$(echo $extras $(cuda_extra) | tr ' ' ,)
stamp="$venv/.installed-${extras:-base}"
wanted="$root $(cksum <"$root/pyproject.toml")"
if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing liquidjax${extras:+ with $extras}; this takes a minute or two, once" >&2
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    --editable "$root${extras:+[$extras]}" >&2
  echo "$wanted" >"$stamp"
fi
