"""Write a search's answer as values for the chart in deploy/helm."""

import math
import shlex
import textwrap
from pathlib import Path
from typing import Any

import yaml

from vllm_qaic.errors import ConfigError
from vllm_qaic.planner.kv_blocks import host_pool
from vllm_qaic.redaction import hide_secrets
from vllm_qaic.tools.sizing.report import words
from vllm_qaic.tools.sizing.report.answer import Answer
from vllm_qaic.tools.sizing.search.commands import engine_flags, store_bytes
from vllm_qaic.tools.sizing.search.deployment import Deployment, Tier

# The chart's own defaults, in GiB: for a server with no prefix cache, and for the SDK's runtime.
_MEMORY = 16
_SHARED_MEMORY = 2


def write_values(file: Path, answer: Answer) -> None:
    """A pod is one replica, or one host's producers and consumers. The search has found some."""
    deployment = answer.found.best[0].deployment
    *producer, server = (
        _server(answer, deployment, tier, count)
        for tier, count in zip(deployment.tiers, deployment.counts, strict=True)
    )
    values: dict[str, Any] = {
        "model": answer.model,
        "card": answer.estimator.run.card,
        "replicas": deployment.groups,
        "server": server,
    }
    if answer.estimator.run.pools:
        values["autoscaling"] = {"metric": "busy"}
    if producer:
        store = math.ceil(store_bytes(deployment._replace(groups=1)) / 2**30)
        values["producer"] = {"enabled": True, **producer[0]}
        values["sharedMemory"] = f"{_SHARED_MEMORY + store}Gi"
    summary = f"{answer.headline} {answer.question} {words.caveat(answer.estimator)}"
    if Path(answer.model).exists():
        summary += " The model is a path: the pods need it too, by `volumes` and `volumeMounts`."
    comment = textwrap.fill(summary, 100, initial_indent="# ", subsequent_indent="# ")
    try:
        file.write_text(f"{comment}\n{yaml.safe_dump(values, sort_keys=False)}", "utf-8")
    except OSError as error:
        raise ConfigError(f"--helm-values cannot write {file}: {error.strerror}.") from None


def _server(answer: Answer, deployment: Deployment, tier: Tier, count: int) -> dict[str, Any]:
    flags = [*answer.flags, *engine_flags(deployment, tier, count)]
    pool = host_pool(tier.plan)
    memory = count * (_MEMORY + math.ceil(pool / 2**30))
    return {
        "chips": count * tier.plan.chips,
        "args": shlex.split(hide_secrets(shlex.join(flags))),
        # By default a pool has at most a quarter of the pod's memory.
        "serverArgs": [f"--kv-cache-memory-bytes={pool}"] if pool else [],
        "resources": {"requests": {"memory": f"{memory}Gi"}},
    }
