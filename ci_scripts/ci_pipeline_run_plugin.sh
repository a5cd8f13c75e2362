#!/usr/bin/env bash
# Runs the fast test, with the given arguments, in an environment made from requirements/test.txt.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Naming the environment makes the fast test set it up, whichever one is active.
export VENV_DIR=${VENV_DIR:-$root/.venv}
exec "$root/ci_scripts/ci_fasttest_qaic_aot.sh" "$@"
