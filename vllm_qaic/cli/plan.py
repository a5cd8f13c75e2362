"""vllm-qaic plan: whether a model fits a card, from its config.json."""

import argparse

from vllm_qaic.cli.engine_flags import add_model
from vllm_qaic.cli.output import Report, Subparsers, add_command, table


def add_parser(commands: Subparsers) -> None:
    """Add `plan` and its flags."""
    parser = add_command(commands, "plan", run, "tell from config.json whether a model fits a card")
    add_model(parser)
    parser.add_argument(
        "--card",
        choices=("standard", "pro", "ultra", "080-ultra"),
        default="pro",
        help="the product to plan for (default: pro)",
    )


def run(args: argparse.Namespace) -> Report:
    """Report a dry run: the memory, the largest settings, the concurrency and a bound on speed."""
    from vllm_qaic.cli.dry_run import dry_run
    from vllm_qaic.cli.sizing import concurrency_limits, largest_settings, speed_bound
    from vllm_qaic.cost.memory import gib

    plan = dry_run(args)
    card = plan.card
    memory = plan.memory
    context = plan.context
    batch = plan.batch
    weights = memory.weights // card.chips
    kv = 0 if plan.pools else memory.kv(context, batch) // card.chips
    usable = memory.capacity // card.chips
    largest_context, largest_batch = largest_settings(plan)
    limits = concurrency_limits(plan)
    tightest = min(limits, key=lambda limit: limit.sequences)
    problem = plan.problem
    if not (problem or tightest.sequences):
        problem = f"No request of max_model_len={context} can run. The limit: {tightest.cause}."
    speed = None if problem or plan.pools else speed_bound(plan)
    data = {
        "model": args.model,
        "runner": "pooling" if plan.pools else "generate",
        "card": args.card,
        "chips": card.chips,
        "max_model_len": context,
        "max_num_seqs": batch,
        "mxfp6": card.config.mxfp6,
        "mxint8_kv": card.config.mxint8_kv,
        "bytes_per_chip": {"weights": weights, "kv_cache": kv, "usable": usable},
        "fits": not problem,
        "largest_max_model_len": largest_context,
        "largest_max_num_seqs": largest_batch,
        "concurrent_sequences": 0 if problem else tightest.sequences,
        "concurrency_limits": {limit.name: limit.sequences for limit in limits},
        "estimated_tokens_per_second": speed and speed._asdict(),
        "problem": problem,
    }
    kv_format = "MXINT8" if card.config.mxint8_kv else "fp16"
    rows = [
        ("Model", args.model),
        ("Card", f"{args.card}, {card.chips} chip(s): tensor_parallel_size={card.chips}"),
        ("Settings", f"max_model_len={context}, max_num_seqs={batch}"),
        ("Weights", f"{gib(weights)} a chip, in {'MXFP6' if card.config.mxfp6 else 'fp16'}"),
        ("KV cache", "none, for pooling" if plan.pools else f"{gib(kv)} a chip, in {kv_format}"),
        ("Usable", f"{gib(usable)} a chip"),
        ("Fits", "no" if problem else "yes"),
        ("Largest context", f"{largest_context or 'none'} at max_num_seqs={batch}"),
        ("Largest batch", f"{largest_batch or 'none'} at max_model_len={context}"),
        (
            "At once",
            f"{data['concurrent_sequences']} sequence(s) of {context} tokens, the least of:",
        ),
        *(("", f"{limit.sequences} by {limit.cause}") for limit in limits),
    ]
    verdict = problem or ""
    if speed:
        verdict = (
            f"An estimate, from the card's published peaks alone: decoding gives at most "
            f"{speed.each_sequence:.1f} tokens/s a sequence, and {speed.full_batch:.1f} with a "
            "full batch."
        )
    return Report(data, f"{table(rows)}\n\n{verdict}".rstrip(), ok=not problem)
