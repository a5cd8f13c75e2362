"""vllm-qaic eval: measure what an engine's number formats cost, against transformers in float32."""

import argparse
import math
import os
from pathlib import Path

from vllm_qaic.cli.engine_flags import add_model
from vllm_qaic.cli.output import Report, Subparsers, add_command
from vllm_qaic.errors import ConfigError

MOST_TOKENS = 2**20


def add_parser(commands: Subparsers) -> None:
    """Add `eval` and its flags."""
    parser = add_command(commands, "eval", run, "compare an engine's results with transformers'")
    add_model(parser)
    add = parser.add_argument
    add("--text", metavar="FILE", type=Path, help="UTF-8 text; by default, the model writes some")
    add("--tokens", metavar="N", type=int, default=1024, help="the most to compare (default: 1024)")
    add("--max-kl", metavar="KL", type=float, help="exit with 1 if the mean KL is above this")
    add(
        "--write-node-precision-info",
        metavar="FILE",
        type=Path,
        help="write the list of values that must stay float32",
    )


def run(args: argparse.Namespace) -> Report:
    """Check the command's own flags, before the engine takes its time to start."""
    if not 2 <= args.tokens <= MOST_TOKENS:
        raise ConfigError(f"--tokens must be from 2 to {MOST_TOKENS}.")
    if args.max_kl is not None and not 0 <= args.max_kl < math.inf:
        raise ConfigError("--max-kl must be a number, 0 or more.")
    if args.write_node_precision_info:
        _require_writable(args.write_node_precision_info)
    text = _read(args.text) if args.text else None

    from vllm_qaic.tools.accuracy.evaluation import evaluate

    return evaluate(args, text)


def _require_writable(file: Path) -> None:
    is_new = not os.path.lexists(file)
    try:
        file.open("ab").close()
    except OSError as error:
        raise ConfigError(f"--write-node-precision-info: cannot write {file} ({error}).") from None
    if is_new:
        file.unlink()


def _read(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--text: cannot read {file} as UTF-8 ({error}).") from None
    if "\0" in text:
        raise ConfigError(f"--text: {file} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    if not text.strip():
        raise ConfigError(f"--text: {file} is empty.")
    return text.strip()
