#!/usr/bin/env bash
# Installs liquidjax if needed, then runs `liquidjax ARGS`: by default, `tune` on a simulated market.
set -euo pipefail
extras="trees garch"
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

[ $# -gt 0 ] || set -- tune
exec "$venv/bin/python" -m liquidjax "$@"
