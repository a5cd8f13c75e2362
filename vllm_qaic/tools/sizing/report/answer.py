"""A search's answer, as data and as lines of text."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm_qaic.cost.memory import gib
from vllm_qaic.planner.kv_blocks import host_memory_for
from vllm_qaic.redaction import hide_secrets
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.report import words
from vllm_qaic.tools.sizing.search.commands import commands
from vllm_qaic.tools.sizing.search.deployment import Candidate, Tier
from vllm_qaic.tools.sizing.search.search import Found
from vllm_qaic.tools.sizing.search.targets import MAX_LOAD, Targets


class Answer(NamedTuple):
    """`model` and `flags` are as the user has typed them."""

    estimator: Estimator
    targets: Targets
    found: Found
    model: str
    flags: Sequence[str]
    usd_per_card_hour: float | None

    @property
    def headline(self) -> str:
        """The answer in one sentence."""
        if not self.found.best:
            return "No setting fits the memory of the chips that were tried."
        deployment = self.found.best[0].deployment
        cards = words.counted(deployment.cards, f"{deployment.product.title} card")
        verdict = "Use" if self.found.meets_targets else "No setting meets the targets. Nearest:"
        return f"{verdict} {cards}, as {words.layout(deployment)}."

    @property
    def question(self) -> str:
        """The traffic and the targets."""
        targets = self.targets
        rate = self.estimator.traffic.requests_per_s
        load = f"{rate:.4g} requests/s" if rate else "a client for every slot"
        wanted = [
            f"p{targets.percentile:g} {name.lower()} within {most:,g} ms"
            for name, most in zip(words.latency_names(self.estimator), targets, strict=False)
            if most
        ]
        wanted += [words.counted(targets.concurrency, "slot")] if targets.concurrency else []
        wanted += [f"at most {MAX_LOAD:.0%} of the capacity in use"] if rate else []
        text = f"For {load}, with {words.requests(self.estimator)}."
        return f"{text} Targets: {', '.join(wanted)}." if wanted else text

    def command(self, candidate: Candidate) -> str:
        """What to run on each host, for a shell."""
        return " &\n".join(self._commands(candidate))

    def host_memory(self, candidate: Candidate) -> str:
        """A sentence on what a host needs, or nothing."""
        size = _host_memory(candidate)
        return f"A host needs {gib(size)} of memory for the prefix caches." if size >= 2**30 else ""

    def to_json(self) -> dict[str, Any]:
        """The `search` of a report."""
        return {
            "meets_targets": self.found.meets_targets,
            "percentile": self.targets.percentile,
            "settings": [*map(self._setting, self.found.shown)],
        }

    def _commands(self, candidate: Candidate) -> list[str]:
        each = commands(candidate.deployment, self.model, self.flags)
        return [hide_secrets(shlex.join(own)) for own in each]

    def _setting(self, candidate: Candidate) -> dict[str, Any]:
        deployment = candidate.deployment
        *producers, last = (
            _tier(tier, count * deployment.groups, count * deployment.groups_a_host)
            for tier, count in zip(deployment.tiers, deployment.counts, strict=True)
        )
        return {
            "cards": deployment.cards,
            "hosts": deployment.hosts,
            **last,
            "producers": next(iter(producers), None),
            "host_memory_bytes": _host_memory(candidate),
            "estimate": candidate.estimate.to_json(self.usd_per_card_hour),
            "total": candidate.costs(self.usd_per_card_hour),
            "unchecked": words.unchecked(self.estimator, deployment),
            "command": self.command(candidate),
            "commands": self._commands(candidate),
        }


def _tier(tier: Tier, replicas: int, replicas_per_host: int) -> dict[str, Any]:
    settings = tier.plan.settings
    return {
        "replicas": replicas,
        "replicas_per_host": replicas_per_host,
        "chips": tier.layout.chips,
        "stages": tier.layout.stages,
        "max_num_seqs": settings.slots,
        "prefill_chunk": tier.plan.main.decoder.chunk if settings.task == "generate" else None,
        "chunked_prefill": tier.family.has_chunks,
        "mxfp6": tier.layout.formats.mxfp6,
        "mxint8_kv": tier.layout.formats.mxint8_kv,
        "paged_kv": bool(settings.config.passes.paged_kv),
        "mixed_batches": bool(settings.config.passes.mixed_batches),
        "num_speculative_tokens": settings.drafts,
    }


def _host_memory(candidate: Candidate) -> int:
    deployment = candidate.deployment
    pairs = zip(deployment.tiers, deployment.counts, strict=True)
    return sum(host_memory_for(tier.plan, n * deployment.groups_a_host) for tier, n in pairs)
