#!/usr/bin/env bash
# Usage: setup_env.sh [DIR [PIN...]]
# Makes a virtual environment with the plugin (editable) and its test tools. Needs only python3.
# DIR defaults to $VENV_DIR, or else to .venv in the checkout.
# Pins such as vllm==0.35.0 take the place of requirements/constraints.txt.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$(realpath -m "${1:-${VENV_DIR:-$root/.venv}}")
cd "$root"
pins=("${@:2}")
((${#pins[@]})) || pins=(--constraint requirements/constraints.txt -r requirements/lmcache.txt)

stamp=$venv/.vllm-qaic-setup
wanted=$({ echo "$root $venv ${pins[*]}"; cat requirements/*.txt setup.py pyproject.toml; } | sha256sum)
if [[ -x $venv/bin/python && -f $stamp && $(<"$stamp") == "$wanted" ]]; then
    exit 0
fi

python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "python3 must be 3.11 or newer")'
echo "Setting up $venv" >&2
rm -f "$stamp"
python3 -m venv "$venv"

uv=uv
if ! uv --version &>/dev/null; then
    "$venv/bin/python" -m pip install --quiet uv >&2
    uv=$venv/bin/uv
fi
"$uv" pip install --python "$venv/bin/python" \
    "${pins[@]}" -r requirements/test.txt -r requirements/services.txt --editable .
# Tests load single files of these, so they stay off the path and need no dependencies.
"$uv" pip install --python "$venv/bin/python" --no-deps --target "$venv/oracles" -r requirements/oracles.txt
echo "$wanted" >"$stamp"
