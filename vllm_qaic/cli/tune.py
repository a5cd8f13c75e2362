"""vllm-qaic tune: time candidate programs on the card, and save the settings of the fastest."""

import argparse
import json
from typing import TYPE_CHECKING

from vllm_qaic.cli.engine_flags import add_model, engine_arguments
from vllm_qaic.cli.output import Report, Subparsers, add_command, table
from vllm_qaic.cli.traffic import add_traffic, within
from vllm_qaic.version import __version__

if TYPE_CHECKING:
    from vllm_qaic.tools.conformance.tune.search import Candidate

_WEEK_IN_MINUTES = 7 * 24 * 60


def add_parser(commands: Subparsers) -> None:
    """Add `tune` and its flags."""
    parser = add_command(commands, "tune", run, "find the fastest program for a model on this card")
    add_model(parser)
    parser.add_argument(
        "--minutes",
        type=within(float, _WEEK_IN_MINUTES),
        default=60,
        help="how long to go on trying candidates (default: 60)",
    )
    add_traffic(parser, "the requests to be fast for")


def run(args: argparse.Namespace) -> Report:
    """Report each candidate, and the best one's gain over the default."""
    from vllm_qaic.tools.conformance.tune.choices import keys_of
    from vllm_qaic.tools.conformance.tune.session import tune
    from vllm_qaic.tools.sizing.described import Described

    described = Described(args.input_len, args.output_len)
    clients = args.concurrency or 1
    tuned = tune(engine_arguments(args), described, clients, args.acceptance_rate, args.minutes)
    default = tuned.candidates[0]
    plan = default.plan
    gain = tuned.best.rate / default.rate
    data = {
        "version": __version__,
        "model": args.model,
        "family": plan.main.model.family,
        "sdk": plan.device.sdk,
        "card": tuned.card,
        "chips": plan.main.config.chips.count,
        "cores": plan.device.cores,
        "max_model_len": plan.max_model_len,
        "max_num_seqs": plan.settings.slots,
        "mxfp6": plan.spec.formats.mxfp6,
        "mxint8_kv": plan.spec.formats.mxint8_kv,
        "input_len": tuned.traffic.input_len,
        "output_len": tuned.traffic.output_len,
        "concurrency": clients,
        "left_out": tuned.left_out,
        "candidates": [{"settings": keys_of(c.chosen), **_results(c)} for c in tuned.candidates],
        "settings": keys_of(tuned.best.chosen),
        "gain": gain,
        "complete": tuned.is_complete,
        "file": tuned.file,
    }
    rows = [
        (
            f"{c.rate:.1f}" if c.speed else "failed",
            f"{c.rate / default.rate:.2f}x" if c.speed else "",
            f"{c.noise:.0%}" if c.speed else "",
            json.dumps(keys_of(c.chosen)) if c.chosen else "the default",
        )
        for c in sorted(tuned.candidates, key=lambda c: -c.rate)
    ]
    best = f"{json.dumps(data['settings'])} is {gain:.2f} times as fast as the default."
    lines = [
        table([("Tokens/s", "Gain", "Noise", "Settings"), *rows]),
        "\nThese are estimates for the whole model, from the times of a small copy.",
        *tuned.left_out,
        best if tuned.best.chosen else "No candidate is faster than the default.",
        f"Later starts, and `plan`, read {tuned.file}",
        "" if tuned.is_complete else "The time ran out. Run the same command to go on.",
    ]
    return Report(data, "\n".join(filter(None, lines)))


def _results(candidate: "Candidate") -> dict[str, object]:
    times = zip(candidate.plan.spec.shapes, candidate.seconds, strict=False)
    return {
        "failure": candidate.failure,
        "cost_model": candidate.estimated.to_json(),
        "estimate": candidate.speed and candidate.speed.to_json(),
        "noise": candidate.noise,
        "copy_shapes": [{**shape._asdict(), "seconds": seconds} for shape, seconds in times],
    }
