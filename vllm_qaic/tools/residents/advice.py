"""Say why the models do not fit together, and what would."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from vllm_qaic.config.values import MAX_DEVICES
from vllm_qaic.cost.memory import USABLE_SHARE, gib
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.residents.division import Host, Tenant, divide
from vllm_qaic.tools.residents.model import Model

_SHORTEST_CONTEXT = 1024


def refusal(models: Mapping[str, Model], host: Host) -> str:
    """What each model takes, and the changes with which all would fit."""
    tenants = [model.tenant for model in models.values()]
    room = gib(min(host.memory.values(), default=0))
    where = f"{len(host.memory)} chip(s) of {room} and {host.cores} cores" if host.cores else room
    needs = "; ".join(map(_needs, tenants))
    fixes = [*_smaller(models, host)]
    if host.cores:
        size = max(host.memory.values(), default=int(USABLE_SHARE * PRODUCTS["pro"].memory))
        counts = range(len(host.memory) + 1, MAX_DEVICES + 1)
        hosts = (Host(dict.fromkeys(range(n), size), host.cores) for n in counts)
        if larger := next((own for own in hosts if divide(tenants, own)), None):
            fixes.append(f"on {len(larger.memory)} chips")
    if any(own.chips or own.cores for own in tenants):
        free = [dataclasses.replace(own, chips=(), cores=0) for own in tenants]
        if divide(free, host) and not any(own.is_compiled for own in models.values()):
            fixes.append("with no device_group, num_cores or max_cores")
    advice = f"They would fit {', or '.join(fixes)}." if fixes else "Keep fewer of them resident."
    return f"The models do not fit together in {where}: {needs}. {advice}"


def _needs(tenant: Tenant) -> str:
    text = f"{tenant.alias} takes {gib(tenant.total)}"
    text += f" on chips {list(tenant.chips)}" if tenant.chips else ""
    return text + (f" with {tenant.cores} cores a chip" if tenant.cores else "")


def _smaller(models: Mapping[str, Model], host: Host) -> Iterator[str]:
    """Settings of the largest model with which all would fit."""
    largest = max(models.values(), key=lambda own: own.tenant.total)
    if largest.is_compiled:
        return
    plan = largest.run.plan
    others = [own.tenant for own in models.values() if own is not largest]
    formats = {"quantization": "mxfp6"}
    slots = plan.settings.slots
    contexts = (plan.max_model_len >> n for n in range(1, 8))
    series: list[list[dict[str, object]]] = [[dict(formats)]]
    if not largest.run.pools:
        series[0].append(formats | {"kv_cache_dtype": "mxint8"})
        if pool := largest.run.memory.pool_bytes:
            series.append([{"kv_cache_memory_bytes": pool >> n} for n in range(1, 10)])
        series.append([{"max_num_seqs": slots >> n} for n in range(1, slots.bit_length())])
        series.append([{"max_model_len": n} for n in contexts if n >= _SHORTEST_CONTEXT])
    for tries in series:
        for changes in tries:
            with contextlib.suppress(ConfigError):
                if divide([largest.changed(**changes).tenant, *others], host):
                    settings = " and ".join(f"{key}: {value}" for key, value in changes.items())
                    yield f"if {largest.tenant.alias} had {settings}"
                    break
