"""vllm-qaic plan: whether a model fits a card, from its config.json."""

import argparse
from typing import Any

from vllm_qaic.cli.engine_flags import add_model
from vllm_qaic.cli.output import Report, add_command, table


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "plan", run, "tell from config.json whether a model fits a card")
    add_model(parser)
    parser.add_argument(
        "--card",
        choices=("standard", "pro", "ultra", "080-ultra"),
        default="pro",
        help="the product to plan for (default: pro)",
    )


def run(args: argparse.Namespace) -> Report:
    from vllm_qaic.cli.paper import plan_on_paper
    from vllm_qaic.program.memory import gib

    card, memory, context, batch, longest = plan_on_paper(args)
    fits, chips = memory.fits(context, batch), card.chips
    weights, kv, usable = (
        size // chips for size in (memory.weights, memory.kv(context, batch), memory.capacity)
    )
    largest_context = min(longest, max(memory.largest_context(batch), context * fits))
    largest_batch = min(card.max_slots, memory.largest_batch(context))
    steps = memory.steps_per_second(context, batch, card.product.bandwidth * chips)
    estimate = {"each_sequence": round(steps, 2), "full_batch": round(steps * batch, 2)}
    data = {
        "model": args.model,
        "card": args.card,
        "chips": chips,
        "max_model_len": context,
        "max_num_seqs": batch,
        "mxfp6": card.config.mxfp6,
        "mxint8_kv": card.config.mxint8_kv,
        "bytes_per_chip": {"weights": weights, "kv_cache": kv, "usable": usable},
        "fits": fits,
        "largest_max_model_len": largest_context,
        "largest_max_num_seqs": largest_batch,
        "estimated_tokens_per_second": estimate if fits else None,
        "problem": None if fits else memory.refusal(context, batch),
    }
    rows = [
        ("Model", args.model),
        ("Card", f"{args.card}, {chips} chip(s): tensor_parallel_size={chips}"),
        ("Settings", f"max_model_len={context}, max_num_seqs={batch}"),
        ("Weights", f"{gib(weights)} a chip, in {'MXFP6' if card.config.mxfp6 else 'fp16'}"),
        ("KV cache", f"{gib(kv)} a chip, in {'MXINT8' if card.config.mxint8_kv else 'fp16'}"),
        ("Usable", f"{gib(usable)} a chip"),
        ("Fits", "yes" if fits else "no"),
        ("Largest context", f"{largest_context or 'none'} at max_num_seqs={batch}"),
        ("Largest batch", f"{largest_batch or 'none'} at max_model_len={context}"),
    ]
    speed = (
        f"An estimate, from memory bandwidth alone: decoding gives at most {steps:.1f} tokens/s "
        f"a sequence, and {steps * batch:.1f} with a full batch."
    )
    return Report(data, f"{table(rows)}\n\n{data['problem'] or speed}", ok=fits)
