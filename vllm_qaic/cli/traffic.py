"""The flags that describe traffic, which `plan` and `tune` share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

# argparse has no public name for it.
_Group: TypeAlias = argparse._ArgumentGroup


def add_traffic(parser: argparse.ArgumentParser, purpose: str) -> _Group:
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
    return traffic


def add_arrivals(traffic: _Group) -> None:
    """Add the flags that only `plan` has."""
    add = traffic.add_argument
    add("--prefix-len", type=within(int, 2**20), help="how many of the prompt's tokens are shared")
    add("--prefix-hit-rate", type=_share, help="the share of prompts that have them (default: 1)")
    add("--trace", type=Path, metavar="FILE", help="a log of requests, in CSV or JSON Lines")
    add("--images", type=within(int, 256), help="the images of each request")
    add("--image-tokens", type=within(int, 2**16), help="the tokens that each image makes")
    add("--texts", type=within(int, 1024), help="texts in each request to an embedder or reranker")


def _share(text: str) -> float:
    if not 0 <= (share := float(text.removesuffix("%")) / (100 if "%" in text else 1)) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return share


def within(kind: type[float], most: float) -> Callable[[str], float]:
    """A parser of numbers above 0, up to a limit."""

    def number(text: str) -> float:
        if not 0 < kind(text) <= most:
            raise argparse.ArgumentTypeError(f"must be above 0, and at most {most:.0f}")
        return kind(text)

    return number
