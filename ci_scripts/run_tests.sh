#!/usr/bin/env bash
# Usage: run_tests.sh [--quick] [PYTEST_ARGUMENT...]
# Sets up the environment, then runs pytest in the checkout.
# --quick runs only the modules that tests/tiers.py lists, and fails any test that starts an engine.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1
# With no bytecode cache, every import of vLLM takes three times as long.
unset PYTHONDONTWRITEBYTECODE

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV_DIR=$(realpath -m "${VENV_DIR:-$root/.venv}")
export VENV_DIR PATH=$VENV_DIR/bin:$PATH
"$root/ci_scripts/setup_env.sh"
[[ " $* " == *" --quick "* ]] || "$root/ci_scripts/install_programs.sh"

cd "$root"
exec "$VENV_DIR/bin/python" -m pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder "$@"
