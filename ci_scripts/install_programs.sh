#!/usr/bin/env bash
# Installs the programs that the tests start, if they are missing. It needs apt, and root or sudo.
set -euo pipefail

# Debian has no helm. Without it, the chart's tests are skipped, and say so.
venv=${VENV_DIR:-$(dirname "${BASH_SOURCE[0]}")/../.venv}
if [[ ! -e $venv/bin/helm ]] && ! command -v helm >/dev/null && command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$(realpath "$venv")/helm" -c conda-forge kubernetes-helm >&2
    ln -s ../helm/bin/helm "$venv/bin/helm"
fi

missing=()
for program in espeak-ng prometheus redis-server; do
    command -v "$program" >/dev/null || missing+=("$program")
done
((${#missing[@]})) || exit 0

if ! command -v apt-get >/dev/null; then
    echo "The tests need these Debian packages, or their like: ${missing[*]}" >&2
    exit 1
fi
as_root=()
((EUID == 0)) || as_root=(sudo)
echo "Installing ${missing[*]}" >&2
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    "${missing[@]}" >&2
