"""Print the part of `plan` that estimates speed, and searches for settings."""

import argparse
import shlex

from vllm_qaic.cli.output import table
from vllm_qaic.redaction import hide_secrets
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.search import Candidate, chosen_flags

_SHOWN = 5


def describe_estimate(estimator: Estimator, clients: int) -> tuple[dict[str, object], str]:
    """The estimate for one replica with the command line's settings, as data and as text."""
    result = estimator.estimate(estimator.run.plan, clients)
    rate = f"{result.output_tokens_per_s:.1f} tokens/s"
    rows = [
        ("Time to first token", f"{result.ttft_ms:.1f} ms", f"bound by {result.ttft_bound}"),
        ("Time per token", f"{result.tpot_ms:.1f} ms", f"bound by {result.tpot_bound}"),
        ("Output", rate, f"bound by {result.throughput_bound}"),
    ]
    heading = (
        f"For {clients} client(s) of one replica, with {estimator.input_len} tokens in and "
        f"{estimator.output_len} out:"
    )
    data = {
        "input_len": estimator.input_len,
        "output_len": estimator.output_len,
        "concurrency": clients,
        **result._asdict(),
        "calibration": estimator.calibration,
    }
    return data, f"{heading}\n{table(rows)}\n{_caveat(estimator)}"


def describe_search(
    estimator: Estimator, candidates: list[Candidate], args: argparse.Namespace
) -> tuple[dict[str, object], str]:
    """The best few settings, each with its command, as data and as text."""
    meeting = [candidate for candidate in candidates if candidate.excess <= 1]
    if meeting:
        lines = ["These settings meet the targets on the fewest cards:"]
    elif candidates:
        lines = ["No setting meets the targets. These come nearest:"]
    else:
        lines = ["No setting fits the memory of the chips that were tried."]
    settings: list[object] = []
    for candidate in (meeting or candidates)[:_SHOWN]:
        placement = candidate.placement
        result = candidate.estimate
        flags = [*args.engine_flags, *chosen_flags(estimator.run, candidate)]
        command = hide_secrets(shlex.join(["vllm", "serve", args.model, *flags]))
        lines.append(
            f"\n{candidate.cards} card(s), as {candidate.replicas} replica(s) of "
            f"{placement.chips} chip(s): first token {result.ttft_ms:.0f} ms, "
            f"{result.tpot_ms:.1f} ms a token, {candidate.output_tokens_per_s:.0f} tokens/s "
            f"in all\n  {command}"
        )
        settings.append(
            {
                "cards": candidate.cards,
                "replicas": candidate.replicas,
                "chips": placement.chips,
                "stages": placement.stages,
                "max_num_seqs": candidate.batch,
                "prefill_chunk": candidate.chunk,
                "mxfp6": placement.mxfp6,
                "mxint8_kv": placement.mxint8_kv,
                "estimate": result._asdict(),
                "command": command,
            }
        )
    text = "\n".join([*lines, f"\n{_caveat(estimator)}"])
    return {"meets_targets": bool(meeting), "settings": settings}, text


def _caveat(estimator: Estimator) -> str:
    file = estimator.calibration
    source = f"with the constants in {file}" if file else "and no card has checked them"
    return f"These are estimates from a cost model, {source}."
