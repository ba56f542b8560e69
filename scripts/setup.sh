# Sourced by run.sh and test.sh. Makes the virtual environment if needed and installs into it, with
# the extras in $extras. Sets $root and $venv. LIQUIDJAX_VENV and PYTHON override the defaults.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${LIQUIDJAX_VENV:-$root/.venv}

find_python() {
  local name
  for name in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11 python; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  echo "error: liquidjax needs Python 3.11 or later. Install it, or name it in PYTHON." >&2
  return 2
}

# CUDA 13 needs driver 580 and a GPU of compute capability 7.5; older ones get CUDA 12.
cuda_extra() {
  [ "$(uname -s)" = Linux ] || return 0
  { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null || true; } |
    awk -F', ' 'NR == 1 && /^[0-9]/ { print ($1 + 0 >= 580 && $2 + 0 >= 7.5) ? "cuda13" : "cuda12" }'
}

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
  python=$(find_python)
  echo "Making a virtual environment in $venv" >&2
  "$python" -m venv "$venv" >&2
fi

extras=$(echo $extras $(cuda_extra) | tr ' ' ,)
stamp="$venv/.installed-${extras:-base}"
wanted="$root $(cksum <"$root/pyproject.toml")"
if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing liquidjax${extras:+ with $extras}; this takes a minute or two, once" >&2
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    --editable "$root${extras:+[$extras]}" >&2
  echo "$wanted" >"$stamp"
fi
