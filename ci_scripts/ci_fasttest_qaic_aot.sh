#!/usr/bin/env bash
# Runs the end-to-end jobs on a card or on the simulator. --help lists the flags.
# Uses $VENV_DIR, or else the active environment if it has what is needed, or else sets up .venv.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1
# With no bytecode cache, every import of vLLM takes three times as long.
unset PYTHONDONTWRITEBYTECODE

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
installed='from importlib.metadata import version; version("vllm-qaic"), version("pytest-timeout")'
if [[ -n ${VENV_DIR:-} ]] || ! python3 -I -c "$installed" 2>/dev/null; then
    VENV_DIR=$(realpath -m "${VENV_DIR:-$root/.venv}")
    export VENV_DIR PATH=$VENV_DIR/bin:$PATH
    "$root/ci_scripts/setup_env.sh"
fi

exec python3 "$root/ci_scripts/fasttest.py" "$@"
