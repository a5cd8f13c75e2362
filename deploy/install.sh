#!/usr/bin/env bash
# Usage: install.sh DIR
# Makes DIR a virtual environment with vLLM, the plugin and the image's entry script.
set -euo pipefail

deploy=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$deploy/versions.env"
"python$PYTHON_VERSION" -m venv "$1"
"$1/bin/pip" install --quiet --no-cache-dir "uv==$UV_VERSION"
"$1/bin/uv" pip install --no-cache --compile-bytecode --python "$1/bin/python" \
    "vllm==$VLLM_VERSION" "$deploy/..[audio,redis]"
install -m 755 "$deploy/entry.sh" "$1/bin/vllm-qaic-entry"
install -m 644 "$deploy/sagemaker_entry.py" "$1/bin/"
