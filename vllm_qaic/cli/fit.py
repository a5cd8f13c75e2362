"""Print the part of `plan` that tells whether a model fits a card."""

from typing import Any

from vllm_qaic.cli.output import table
from vllm_qaic.cost.memory import gib
from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.program.disk import export_needs
from vllm_qaic.tools.sizing.dry_run import DryRun
from vllm_qaic.tools.sizing.limits import concurrency_limits, largest_settings, speed_bound


def describe_fit(dry: DryRun, name: str) -> tuple[dict[str, Any], str, str]:
    """The memory and the limits as data and as a table, and the problem or a bound on speed."""
    card = dry.placement
    model = dry.plan.main.model
    memory = dry.memory
    context = dry.plan.max_model_len
    batch = dry.plan.settings.slots
    weights = memory.weights // card.chips
    kv = 0 if dry.pools else memory.device_kv(context, batch) // card.chips
    usable = memory.capacity // card.chips
    largest_context, largest_batch = largest_settings(dry)
    limits = concurrency_limits(dry)
    tightest = min(limits, key=lambda limit: limit.sequences)
    problem = dry.problem
    if not (problem or tightest.sequences):
        problem = f"No request of max_model_len={context} can run. The limit: {tightest.cause}."
    decodes = not (dry.pools or dry.config.shapes.prefill_only)
    speed = speed_bound(dry) if decodes and dry.product.has_speed and not problem else None
    refined = bool(dry.plan.spec.find(Refine))
    needs = export_needs(model, memory, card, refined)
    pipeline = dry.arguments.pipeline_parallel_size
    parallelism = f"tensor_parallel_size={card.chips // pipeline}"
    if card.stages > 1:
        parallelism += f", in {card.stages} stages"
    forms = None if dry.problem else dry.plan.spec.find(ExpertForms)
    experts = forms.summary(bool(dry.plan.spec.find(ExpertLanes))) if forms else None
    data = {
        "model": name,
        "runner": "pooling" if dry.pools else "generate",
        "card": dry.card,
        "chips": card.chips,
        "stages": card.stages,
        "experts": experts,
        "max_model_len": context,
        "max_num_seqs": batch,
        "mxfp6": card.mxfp6,
        "mxfp6_refine": refined,
        "mxint8_kv": card.mxint8_kv,
        "bytes_per_chip": {"weights": weights, "kv_cache": kv, "usable": usable},
        "fits": not problem,
        "largest_max_model_len": largest_context,
        "largest_max_num_seqs": largest_batch,
        "concurrent_sequences": 0 if problem else tightest.sequences,
        "concurrency_limits": {limit.name: limit.sequences for limit in limits},
        "estimated_tokens_per_second": speed and speed._asdict(),
        "estimated_build_bytes": needs._asdict(),
        "problem": problem,
    }
    unrounded = "4 bits and fp16" if model.stored.four_bit else "fp16"
    weight_format = "refined " * refined + "MXFP6" if card.mxfp6 else unrounded
    kv_format = "MXINT8" if card.mxint8_kv else "fp16"
    rows = [
        ("Model", name),
        ("Card", f"{dry.card}, {card.chips} chip(s): {parallelism}"),
        ("Settings", f"max_model_len={context}, max_num_seqs={batch}"),
        ("Weights", f"{gib(weights)} a chip, in {weight_format}"),
        *([("Experts", experts)] if experts else []),
        ("KV cache", "none, for pooling" if dry.pools else f"{gib(kv)} a chip, in {kv_format}"),
        ("Usable", f"{gib(usable)} a chip"),
        ("Fits", "no" if problem else "yes"),
        ("Program", f"an estimated {gib(needs.program)}"),
        (
            "Export",
            f"an estimated {gib(needs.disk)} of disk and {gib(needs.host_memory)} of host memory",
        ),
        ("Largest context", f"{largest_context or 'none'} at max_num_seqs={batch}"),
        ("Largest batch", f"{largest_batch or 'none'} at max_model_len={context}"),
        (
            "At once",
            f"{data['concurrent_sequences']} sequence(s) of {context} tokens, the least of:",
        ),
        *(("", f"{limit.sequences} by {limit.cause}") for limit in limits),
    ]
    verdict = problem or ""
    if not (problem or dry.product.has_speed):
        verdict = f"No speed is published for the {dry.product.title}, so there is no estimate."
    if speed:
        verdict = (
            f"An estimate, from the card's published peaks alone: decoding gives at most "
            f"{speed.each_sequence:.1f} tokens/s a sequence, and {speed.full_batch:.1f} with a "
            "full batch."
        )
    return data, table(rows), verdict
