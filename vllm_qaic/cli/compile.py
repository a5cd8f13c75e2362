"""vllm-qaic compile: build a model's programs into a folder that `vllm serve` takes."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from vllm_qaic.cli.engine_flags import add_model, engine_arguments
from vllm_qaic.cli.output import Report, Subparsers, add_command
from vllm_qaic.cli.residents import compile_file, is_file_of_models
from vllm_qaic.cli.traffic import within
from vllm_qaic.config.tables import CARDS
from vllm_qaic.errors import ConfigError


def add_parser(commands: Subparsers) -> None:
    """Add `compile` and its flags."""
    parser = add_command(commands, "compile", run, "build a folder that can be served anywhere")
    add_model(parser, or_file=True)
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    add("--card", choices=CARDS, help="the product to compile for (default: this host's chips)")
    add("--cards-per-host", type=within(int, 64), help="with a file and --card (default: 1)")


def run(args: argparse.Namespace) -> Report:
    """Build the programs, and write the output folder, which appears whole or not at all."""
    from vllm_qaic.tools.shipping import appearing_whole, ship

    output = args.output.resolve()
    is_file = is_file_of_models(args.model)
    if args.cards_per_host and not (is_file and args.card):
        raise ConfigError("--cards-per-host needs --card, and a file of models.")
    with appearing_whole(output) as folder:
        if is_file:
            return compile_file(args, folder, output)
        ship(engine_arguments(args), args.card, folder)
    return _report(output, args)


def _report(output: Path, args: argparse.Namespace) -> Report:
    from vllm_qaic.cost.memory import gib
    from vllm_qaic.frontend.shipped import unsaved
    from vllm_qaic.program.description import read_description

    program = read_description(output)
    data: dict[str, Any] = {
        "qpc_path": output,
        "backend": program.backend,
        "chips": program.chips,
        "target": program.target and vars(program.target),
        "max_model_len": program.spec.ctx_len,
        "max_num_seqs": program.spec.slots,
        "bytes": sum(file.stat().st_size for file in output.rglob("*") if file.is_file()),
    }
    cores = f" of {program.target.cores} cores" if program.target else ""
    # Only these two are ever chosen with no word from the user.
    variable = f"VLLM_QAIC_BACKEND={program.backend} " * (program.backend not in ("card", "sim"))
    text = (
        f"Wrote a program of {gib(data['bytes'])} for the {data['backend']} back end: "
        f"{data['chips']} chip(s){cores}, max_model_len={data['max_model_len']}, "
        f"max_num_seqs={data['max_num_seqs']}.\n"
        f"To serve it: {variable}vllm serve {shlex.quote(str(output))} --host 127.0.0.1"
    )
    plain = engine_arguments(argparse.Namespace(model=args.model, engine_flags=[]))
    if flags := unsaved(engine_arguments(args), plain):
        text += f"\nThe folder does not keep these, so give them again: {' '.join(flags)}"
    return Report(data | {"unsaved_flags": flags}, text)
