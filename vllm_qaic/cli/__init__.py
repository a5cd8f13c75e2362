"""The vllm-qaic command. Subcommands import vLLM and torch only once they run and need them."""

import argparse
import json
import sys
from collections.abc import Sequence

from vllm_qaic.cli import cache, compile, doctor, eval, plan, route, serve, tune
from vllm_qaic.cli.output import stdout_to_stderr
from vllm_qaic.errors import explain
from vllm_qaic.redaction import hide_secrets, hide_secrets_in_output
from vllm_qaic.version import __version__

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and print its report. Returns 0, 1 for a failed check, or 2 for an error."""
    hide_secrets_in_output()
    parser = argparse.ArgumentParser(
        prog="vllm-qaic",
        description="Check a host; size, tune or evaluate a model; manage programs; run a proxy.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (doctor, plan, tune, compile, eval, cache, serve, route):
        command.add_parser(commands)
    args, others = parser.parse_known_args(argv)
    if "engine_flags" in args:
        args.engine_flags = others
    elif others:
        parser.error(hide_secrets(f"unrecognized arguments: {' '.join(others)}"))

    try:
        with stdout_to_stderr():
            report = args.run(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:  # vLLM and transformers refuse bad input with errors of any type.
        print(f"vllm-qaic: {explain(error)}", file=sys.stderr)
        return 2
    print(json.dumps(report.data, indent=2, default=str) if args.json else report.text)
    return 0 if report.ok else 1
