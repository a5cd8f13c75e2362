#!/usr/bin/env bash
# Installs the programs that the tests start, if they are missing. It needs apt, and root or sudo.
set -euo pipefail

missing=()
for program in espeak-ng redis-server; do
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
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq "${missing[@]}" >&2
