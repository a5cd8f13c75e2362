"""The sentences that the terminal, the plot and the page share."""

from collections.abc import Iterator

from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.search.deployment import Deployment, Tier
from vllm_qaic.tools.sizing.search.variants import CONSUMER, PRODUCER
from vllm_qaic.tools.sizing.trace.log import LoggedTraffic

_ROLES = {PRODUCER: "producer", CONSUMER: "consumer", "": "replica"}


def counted(count: int, noun: str) -> str:
    """Such as "1 card" or "2 cards"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def figure(value: float) -> str:
    """A number to three digits or so, with no exponent."""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.{2 - min(1, int(f'{value:e}'.partition('e')[2]))}f}"


def dollars(value: float) -> str:
    """A price to the cent, or to three digits if it is below ten cents."""
    return f"${value:,.2f}" if value >= 0.1 else f"${figure(value)}"


def latency_names(estimator: Estimator) -> tuple[str, str]:
    """What the two latencies are called for this model."""
    return "Time to the result" if estimator.run.pools else "Time to first token", "Time per token"


def requests(estimator: Estimator) -> str:
    """The traffic's requests."""
    traffic = estimator.traffic
    run = estimator.run
    text = f"{traffic.input_len} tokens in and {traffic.output_len} out"
    if run.model.takes_speech:
        text = f"a clip of up to 30 s and {traffic.output_len} tokens out"
    elif run.pools:
        text = f"{counted(traffic.texts, 'text')} of {counted(traffic.input_len, 'token')}"
    if isinstance(traffic, LoggedTraffic):
        text += f" on average, from a trace of {len(traffic.log.times):,} requests"
    elif traffic.prefix_len:
        text += f", of which {100 * traffic.prefix_hit_rate:g}% share {traffic.prefix_len} tokens"
    if traffic.images:
        text += f", and {counted(traffic.images, 'image')} of {traffic.image_tokens} tokens"
    elif run.plan.encoder and not run.model.takes_speech:
        text += ", and no image (see --images)"
    return text


def layout(deployment: Deployment) -> str:
    """Its replicas and their chips."""
    parts = []
    for tier, count in zip(deployment.tiers, deployment.counts, strict=True):
        replicas = counted(count * deployment.groups, _ROLES[tier.family.role])
        stages = f" in {tier.layout.stages} stages" * (tier.layout.stages > 1)
        parts.append(f"{replicas} of {counted(tier.plan.chips, 'chip')}{stages}")
    return " and ".join(parts)


def hosts(deployment: Deployment) -> str:
    """Where its commands run."""
    if deployment.hosts == 1:
        return "On one host:"
    rest = deployment.groups % deployment.groups_a_host
    tiers = zip(deployment.tiers, deployment.counts, strict=True)
    last = " and ".join(counted(rest * count, _ROLES[tier.family.role]) for tier, count in tiers)
    fewer = f" (the last needs only {last})" * bool(rest)
    return f"On each of {deployment.hosts} hosts{fewer}, behind a load balancer:"


def caveat(estimator: Estimator) -> str:
    """Where the estimates come from."""
    file = estimator.calibration
    source = f"with the constants in {file}" if file else "and no card has checked them"
    return f"These are estimates from a cost model, {source}."


def unchecked(estimator: Estimator, deployment: Deployment) -> list[str]:
    """What this deployment has that none of the figures behind the cost model had."""
    found = dict.fromkeys(own for tier in deployment.tiers for own in _unchecked(estimator, tier))
    return [*found]


def _unchecked(estimator: Estimator, tier: Tier) -> Iterator[str]:
    plan = tier.plan
    model = plan.main.model
    settings = plan.settings
    weights = model.size.matmul_weights
    generates = settings.task == "generate"
    is_dense = generates and not model.size.experts
    for what, has in {
        "a dense model above 13B parameters": is_dense and weights > 14e9,
        "a model below 1B parameters": is_dense and weights < 0.7e9,
        "experts, which were timed for one model only": model.size.experts,
        "recurrent layers": model.recurrent_layers,
        "4-bit weights": model.stored.four_bit,
        "a model that pools, of which two were compared and none fitted": not generates,
        "an encoder of images or speech": model.takes_speech or estimator.traffic.images,
        "more than four chips in a replica": tier.layout.chips > 4,
        "a context above 4,096 tokens": plan.max_model_len > 4096,
        "prefill chunks above 128 tokens": is_dense and plan.main.decoder.chunk > 128,
        "more than 16 requests in a batch": generates and settings.slots > 16,
        "speculation, at an acceptance rate that you have assumed": settings.speculation,
        "the device's sampler": plan.spec.find(DeviceSampler),
        "disaggregated serving": settings.transfer,
        "paged_kv, whose graph no card has run": settings.config.passes.paged_kv,
        "mixed_batches, whose graph no card has run": settings.config.passes.mixed_batches,
        "the AI 080 Ultra": estimator.run.card == "080-ultra",
    }.items():
        if has:
            yield what
