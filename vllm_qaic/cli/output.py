"""The report that a subcommand returns, and how it is printed."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeAlias

FORMAT_VERSION = 1
# What `add_subparsers` returns. argparse has no public name for it.
Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


class Report:
    """A subcommand's result: `data` for --json, `text` otherwise, and `ok` for the exit code."""

    def __init__(self, data: dict[str, Any], text: str, ok: bool = True) -> None:
        self.data = {"format_version": FORMAT_VERSION, **data}
        self.text = text
        self.ok = ok


def add_command(
    commands: Subparsers, name: str, run: Callable[[argparse.Namespace], Report], summary: str
) -> argparse.ArgumentParser:
    """Add a subcommand that calls `run` and takes --json. Returns its parser."""
    # An abbreviation of one of our flags might be a flag of vLLM's.
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="report as JSON")
    parser.set_defaults(run=run)
    return parser


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows of text in left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send all output to stderr for the block, so that stdout has only the report.

    vLLM logs to stdout, and the SDK's native code may.
    """
    stdout = sys.stdout
    saved = os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
