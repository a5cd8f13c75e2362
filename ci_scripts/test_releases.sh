#!/usr/bin/env bash
# Usage: test_releases.sh [RELEASE...] [-- PYTEST_ARGUMENT...]
# Builds an environment for each vLLM release (by default, all), and runs tests/smoke in it.
# A release is 0.31.0, or "newest", or 0.31.0+5.16.1 to choose the version of transformers too.
# The environments are kept in $RELEASES_DIR, or else in .venv-releases in the checkout.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1
# With no bytecode cache, every import of vLLM takes three times as long.
unset PYTHONDONTWRITEBYTECODE

supported=(0.28.0 0.29.0 0.30.0 0.31.0 0.32.0 0.33.0 0.34.0 0.35.0 0.36.0)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
folder=$(realpath -m "${RELEASES_DIR:-$root/.venv-releases}")
cd "$root"

releases=()
while (($#)) && [[ $1 != -- ]]; do
    release=${1/#newest/${supported[-1]}}
    if [[ ! $release =~ ^[0-9][0-9a-z.]*(\+[0-9][0-9a-z.]*)?$ ]]; then
        echo "'$1' is not a release. Write it as 0.31.0, 0.31.0+5.16.1 or newest." >&2
        exit 2
    fi
    releases+=("$release")
    shift
done
((${#releases[@]})) || releases=("${supported[@]}")
tests=("${@:2}")
((${#tests[@]})) || tests=(tests/smoke)

status=0
summary=()
for release in "${releases[@]}"; do
    venv=$folder/vllm-$release
    pins=("vllm==${release%+*}")
    [[ $release != *+* ]] || pins+=("transformers==${release#*+}")
    started=$SECONDS
    # vLLM's notes on architectures, which pytest's cache keeps, hold for one release only.
    if ci_scripts/setup_env.sh "$venv" "${pins[@]}" &&
        PATH=$venv/bin:$PATH python -m pytest -o "cache_dir=$venv/pytest-cache" "${tests[@]}"; then
        verdict=passed
    else
        verdict=FAILED status=1
    fi
    summary+=("$verdict: ${pins[*]} ($((SECONDS - started)) s)")
done
printf '%s\n' "${summary[@]}"
exit "$status"
