#!/usr/bin/env bash
# Installs the programs that the tests start, if they are missing. It needs apt, and root or sudo.
set -euo pipefail

missing=()
for program in espeak-ng redis-server; do
    command -v "$program" >/dev/null || missing+=("$program")
done
# These test the simulator's matmul for other processors.
command -v qemu-aarch64 >/dev/null || missing+=(qemu-user)
if [[ $(uname -m) == x86_64 ]]; then
    [[ -d /usr/include/simde ]] || missing+=(libsimde-dev)
    command -v aarch64-linux-gnu-gcc >/dev/null || missing+=(gcc-aarch64-linux-gnu)
    [[ -d /usr/aarch64-linux-gnu/include ]] || missing+=(libc6-dev-arm64-cross)
fi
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
