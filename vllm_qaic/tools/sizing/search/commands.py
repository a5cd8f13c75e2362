"""The commands that start a deployment on one full host."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_qaic.config.parse import with_override, with_top_key
from vllm_qaic.tools.sizing.search.deployment import Deployment, Tier
from vllm_qaic.tools.sizing.search.variants import CONNECTOR, CONSUMER, LOOKUP, PRODUCER

_PORTS = {PRODUCER: 8100, CONSUMER: 8200}
# The store drops its oldest entries, so it has room for this many of each producer's longest.
_ENTRIES = 4


def commands(deployment: Deployment, model: str, flags: Sequence[str]) -> list[list[str]]:
    """The words of each. `flags` are the user's own, which the search's follow."""
    servers = []
    first_chip = 0
    for tier, count in zip(deployment.tiers, deployment.counts, strict=True):
        replicas = count * deployment.groups_a_host
        chosen = _chosen(tier, replicas)
        if role := tier.family.role:
            chips = [*range(first_chip, first_chip + replicas * tier.plan.chips)]
            first_chip += len(chips)
            keys = chosen["additional-config"] or tier.family.run.arguments.additional_config
            chosen["additional-config"] = with_top_key(keys, "device_group", chips)
            chosen |= {"kv-transfer-config": _transfer(deployment, role)}
            chosen |= {"host": "127.0.0.1", "port": _PORTS[role]}
        servers.append(["vllm", "serve", model, *flags, *_words(chosen)])
    if len(servers) > 1:
        prefill, decode = (f"http://127.0.0.1:{port}" for port in _PORTS.values())
        servers.append(["vllm-qaic", "route", "--prefill", prefill, "--decode", decode])
    return servers


def engine_flags(deployment: Deployment, tier: Tier, replicas: int) -> list[str]:
    """The search's flags for a server of one group, which sees only its own chips."""
    chosen = _chosen(tier, replicas)
    if role := tier.family.role:
        chosen["kv-transfer-config"] = _transfer(deployment._replace(groups=1), role)
    return [*_words(chosen)]


def _chosen(tier: Tier, replicas: int) -> dict[str, Any]:
    """Each flag's value, which is false if the user's own will do."""
    run = tier.family.run
    given = run.arguments
    config = run.plan.settings.config
    chips, stages, formats = tier.layout
    keys = tier.family.keys(tier.choice)
    if tier.family.role == PRODUCER:
        keys["prefill_only"] = True
    if stages != config.compiler.stages or config.shapes.prefill_only:
        keys["stages"] = stages
    additional = given.additional_config
    for key, value in keys.items():
        additional = with_override(additional, key, value)
    context = run.plan.max_model_len
    return {
        "max-model-len": given.max_model_len != context and context,
        "tensor-parallel-size": not given.tensor_parallel_size
        and chips // given.pipeline_parallel_size,
        "data-parallel-size": replicas != given.data_parallel_size and replicas,
        "max-num-seqs": not given.max_num_seqs and tier.choice.batch,
        "long-prefill-token-threshold": tier.family.threshold(tier.choice),
        "no-enable-chunked-prefill": tier.family.whole_prompts,
        "quantization": formats.mxfp6 > config.formats.mxfp6 and "mxfp6",
        "kv-cache-dtype": formats.mxint8_kv > config.formats.mxint8_kv and "mxint8",
        "speculative-config": tier.family.looks_up and LOOKUP,
        "additional-config": keys and additional,
    }


def store_bytes(deployment: Deployment) -> int:
    """The shared memory through which one host's producers hand their entries over."""
    producer = deployment.tiers[0].plan
    entry = producer.main.memory.kv(producer.max_model_len, 1)
    size = _ENTRIES * deployment.counts[0] * deployment.groups_a_host * entry
    return max(1, -(-size // 10**9)) * 10**9


def _transfer(deployment: Deployment, role: str) -> dict[str, object]:
    options = {"kv_buffer_size": store_bytes(deployment)}
    return {"kv_connector": CONNECTOR, "kv_role": role, "kv_connector_extra_config": options}


def _words(chosen: dict[str, Any]) -> Iterator[str]:
    for flag, value in chosen.items():
        if value:
            yield f"--{flag}"
        if value and value is not True:
            yield json.dumps(value) if isinstance(value, dict) else str(value)
