#!/usr/bin/env bash
# The image's entry. Its arguments are those of `vllm serve`.
# SageMaker gives only the word "serve", and its flags as variables: SM_VLLM_MAX_MODEL_LEN=512.
set -euo pipefail

flags=()
if [[ ${1:-} == serve ]]; then
    shift
    for name in "${!SM_VLLM_@}"; do
        flag=${name#SM_VLLM_}
        flag=${flag,,}
        case $flag=${!name} in
        model=*) ;;
        *=[Tt]rue) flags+=("--${flag//_/-}") ;;
        *=[Ff]alse) flags+=("--no-${flag//_/-}") ;;
        *) flags+=("--${flag//_/-}=${!name}") ;;
        esac
    done
    [[ ${1:--} != -* ]] || set -- "${SM_VLLM_MODEL:-/opt/ml/model}" "$@"
fi
if [[ ${1:--} == -* ]]; then
    echo "Give a model, and then the flags of vllm serve." >&2
    exit 2
fi
# A container has its own network, so only the ports that it publishes can be reached.
exec vllm serve "$1" --host=0.0.0.0 "--port=${SAGEMAKER_BIND_TO_PORT:-8080}" "${flags[@]}" "${@:2}"
