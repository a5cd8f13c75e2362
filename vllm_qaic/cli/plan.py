"""vllm-qaic plan: whether a model fits a card, and how fast it would be, from its config.json."""

import argparse
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.cli.engine_flags import add_model, engine_arguments
from vllm_qaic.cli.output import Report, Subparsers, add_command, table
from vllm_qaic.cli.traffic import add_traffic, lengths_of, within
from vllm_qaic.config.tables import CARDS
from vllm_qaic.errors import ConfigError

if TYPE_CHECKING:
    from vllm_qaic.tools.sizing.dry_run import DryRun


def add_parser(commands: Subparsers) -> None:
    """Add `plan` and its flags."""
    parser = add_command(commands, "plan", run, "tell whether a model fits a card, and its speed")
    add_model(parser)
    parser.add_argument(
        "--card",
        choices=CARDS,
        default="pro",
        help="the product to plan for (default: pro)",
    )
    add_traffic(parser, "any of these adds an estimate of the speed")
    targets = parser.add_argument_group("targets", "any of these starts a search for settings")
    targets.add_argument("--max-ttft-ms", type=within(float, 1e9), help="time to first token")
    targets.add_argument("--max-tpot-ms", type=within(float, 1e9), help="time per output token")
    targets.add_argument("--requests-per-s", type=within(float, 1e9), help="the rate to sustain")
    targets.add_argument("--plot", type=Path, metavar="FILE", help="draw the settings tried")


def run(args: argparse.Namespace) -> Report:
    """Report a dry run: the memory, the largest settings, the concurrency and a bound on speed."""
    from vllm_qaic.cost.memory import gib
    from vllm_qaic.features.refine.graph import Refine
    from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
    from vllm_qaic.graph.passes.experts import ExpertForms
    from vllm_qaic.program.disk import export_needs
    from vllm_qaic.tools.sizing.dry_run import dry_run
    from vllm_qaic.tools.sizing.limits import concurrency_limits, largest_settings, speed_bound

    _check_plot(args.plot)
    request_len = sum(lengths_of(args))
    # A card attends over the compiled context, so in a search a longer one only costs.
    given = engine_arguments(args, tensor_parallel_size=None)
    dry = dry_run(given, args.card, request_len if _searches(args) else 0)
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
        "model": args.model,
        "runner": "pooling" if dry.pools else "generate",
        "card": args.card,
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
        ("Model", args.model),
        ("Card", f"{args.card}, {card.chips} chip(s): {parallelism}"),
        (
            "Settings",
            f"max_model_len={context}, max_num_seqs={batch}"
            + (", before the search" if _searches(args) else ""),
        ),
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
    speed_data, paragraphs, ok = _estimates(args, dry, fits=not problem)
    # An estimate for the user's traffic says more than the upper bound does.
    parts = [table(rows), problem if paragraphs else verdict, *paragraphs]
    return Report(data | speed_data, "\n\n".join(filter(None, parts)), ok)


def _searches(args: argparse.Namespace) -> bool:
    return bool(args.max_ttft_ms or args.max_tpot_ms or args.requests_per_s or args.plot)


def _check_plot(file: Path | None) -> None:
    if file and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib. Install it.")
    if file and not (file.parent.is_dir() and file.suffix.lower() in (".png", ".svg", ".pdf")):
        raise ConfigError(f"--plot must be a .png, .svg or .pdf file in a folder, not {file}.")


def _estimates(
    args: argparse.Namespace, dry: "DryRun", fits: bool
) -> tuple[dict[str, object], list[str], bool]:
    """What the flags for traffic and targets add: data, paragraphs, and whether all is well."""
    data: dict[str, object] = {"estimate": None, "search": None}
    searches = _searches(args)
    traffic = args.input_len or args.output_len or args.concurrency
    if not (searches or (fits and (traffic or args.acceptance_rate is not None))):
        return data, [], fits
    from vllm_qaic.cli.estimates import describe_estimate, describe_search
    from vllm_qaic.tools.sizing.estimator import Estimator
    from vllm_qaic.tools.sizing.search import Targets, search

    estimator = Estimator(dry, *lengths_of(args), args.acceptance_rate)
    if fits:
        data["estimate"], text = describe_estimate(estimator, args.concurrency or 1)
    if not searches:
        return data, [text], True
    targets = Targets(args.max_ttft_ms, args.max_tpot_ms, args.requests_per_s, args.concurrency)
    candidates = search(estimator, targets)
    data["search"], text = describe_search(estimator, candidates, args)
    if args.plot and candidates:
        from vllm_qaic.tools.sizing.plot import draw

        draw(candidates, f"{args.model} on {dry.product.title}", args.plot)
    return data, [text], any(candidate.excess <= 1 for candidate in candidates)
