#!/usr/bin/env bash
# Runs the image's install and entry scripts in a clean folder, and asks SageMaker's two routes.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'kill "${server:-}" 2>/dev/null && wait; rm -rf "$scratch"' EXIT
git clone --quiet "$root" "$scratch/source"
"$scratch/source/deploy/install.sh" "$scratch/env"
rm -rf "$scratch/source"
cd "$scratch"

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
PATH=$scratch/env/bin:$PATH VLLM_CACHE_ROOT=$scratch/cache SAGEMAKER_BIND_TO_PORT=$port \
    SM_VLLM_HOST=127.0.0.1 HF_MODEL_ID=HuggingFaceTB/SmolLM2-135M-Instruct \
    SM_VLLM_MAX_MODEL_LEN=256 SM_VLLM_DISABLE_LOG_STATS=FALSE vllm-qaic-entry serve &
server=$!
until curl --silent --fail --noproxy '*' "127.0.0.1:$port/ping"; do
    kill -0 "$server"
    sleep 1
done
curl --silent --fail --noproxy '*' "127.0.0.1:$port/invocations" \
    --json '{"prompt": "The capital of Japan is", "temperature": 0}' | grep Tokyo
