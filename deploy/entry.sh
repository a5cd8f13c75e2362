#!/usr/bin/env bash
# The image's entry. Its arguments are those of `vllm serve`.
# SageMaker gives only the word "serve", and its flags as variables: SM_VLLM_MAX_MODEL_LEN=512.
set -euo pipefail

# A container has its own network, so only the ports that it publishes can be reached.
address=(--host=0.0.0.0 "--port=${SAGEMAKER_BIND_TO_PORT:-8080}")
if [[ ${1:-} == serve ]]; then
    exec python3 "$(dirname "${BASH_SOURCE[0]}")/sagemaker_entry.py" "${address[@]}" "${@:2}"
fi
if [[ ${1:--} == -* ]]; then
    echo "Give a model, and then the flags of vllm serve." >&2
    exit 2
fi
exec vllm serve "$1" "${address[@]}" "${@:2}"
