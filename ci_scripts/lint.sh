#!/usr/bin/env bash
# Sets up the environment, then runs the checks that need no test: style, types, imports and docs.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV_DIR=$(realpath -m "${VENV_DIR:-$root/.venv}")
export VENV_DIR PATH=$VENV_DIR/bin:$PATH
"$root/ci_scripts/setup_env.sh"

cd "$root"
ruff check .
ruff format --check .
mypy
lint-imports
mkdocs build --strict
