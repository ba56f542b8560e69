#!/usr/bin/env bash
# Installs liquidjax if needed, then runs the tests. Arguments go to pytest.
set -euo pipefail
extras=test
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

cd "$root"
export OPENBLAS_NUM_THREADS=1  # The tests fill every core already.
unset PYTHONDONTWRITEBYTECODE  # Or each process that a test starts compiles the source again.
exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 4 \
  --dist loadfile --no-loadscope-reorder "$@"
