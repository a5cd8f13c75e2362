"""The flags that describe traffic, which `plan` and `tune` share."""

import argparse
from collections.abc import Callable

DEFAULT_INPUT_LEN = 1024
DEFAULT_OUTPUT_LEN = 256


def add_traffic(parser: argparse.ArgumentParser, purpose: str) -> None:
    """Add the flags, under a heading that says what they are for."""
    traffic = parser.add_argument_group("traffic", purpose)
    traffic.add_argument(
        "--input-len", type=within(int, 2**20), help="prompt tokens (default: 1024)"
    )
    traffic.add_argument("--output-len", type=within(int, 2**16), help="new tokens (default: 256)")
    traffic.add_argument(
        "--concurrency", type=within(int, 4096), help="clients at once (default: 1)"
    )
    traffic.add_argument(
        "--acceptance-rate",
        type=within(float, 1),
        help="with --speculative-config, the chance that each draft is accepted in its turn",
    )


def lengths_of(args: argparse.Namespace) -> tuple[int, int]:
    """The tokens of each prompt, and of each answer."""
    return args.input_len or DEFAULT_INPUT_LEN, args.output_len or DEFAULT_OUTPUT_LEN


def within(kind: type[float], most: float) -> Callable[[str], float]:
    """A parser of numbers above 0, up to a limit."""

    def number(text: str) -> float:
        if not 0 < kind(text) <= most:
            raise argparse.ArgumentTypeError(f"must be above 0, and at most {most:.0f}")
        return kind(text)

    return number
