"""What runs in a model's own process. The fork server imports this once, and vLLM with it."""

import argparse
import os
import signal
import threading
from collections.abc import Mapping, Sequence
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from typing import NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli import serve as vllm_serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_qaic.errors import ConfigError, explain
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.frontend.refusals import refuse_unsupported


class _Parser(FlexibleArgumentParser):
    """vLLM's argument parser, which raises a ConfigError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser()
    command = vllm_serve.ServeSubcommand()
    known = command.subparser_init(parser.add_subparsers())._option_string_actions
    given = []
    for argument in arguments:
        is_negation = argument.startswith("--no-") and argument not in known
        negated = known.get(f"--{argument[5:]}") if is_negation else None
        # A flag that can only be switched on has no "--no-" form, and is off already.
        if negated is None:
            given.append(argument)
        elif negated.nargs not in (0, "?"):
            raise ConfigError(f"{negated.dest} is not a switch. If its value is text, quote it.")
    args = parser.parse_args(["serve", *given])
    if args.ssl_keyfile or args.ssl_certfile:
        raise ConfigError("TLS is not supported here. Put a proxy in front.")
    command.validate(args)
    return args


def check(models: Mapping[str, Sequence[str]], keys: Sequence[str], report: Connection) -> None:
    """Check each model's arguments without loading it, and send the first error to `report`."""
    for alias, arguments in models.items():
        try:
            args = _parse(arguments)
            if not set(filter(None, args.api_key or ())) <= set(keys):
                # By --config or an abbreviation, so that the proxy would stay open.
                raise ConfigError("Give the key to `vllm-qaic serve`, as --api-key.")
            args.model = args.model_tag
            engine = AsyncEngineArgs.from_cli_args(args)
            refuse_unsupported(engine)
            settings_of(engine)
        except Exception as error:  # vLLM refuses bad input with errors of any type.
            report.send_bytes(f"{alias}: {explain(error)}"[:4000].encode(errors="replace"))
            return


def serve(arguments: Sequence[str], report: Connection) -> None:
    """Run `vllm serve` in a process group of its own, and send any error to `report`."""
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        vllm_serve.ServeSubcommand.cmd(_parse(arguments))
    except Exception as error:
        report.send_bytes(explain(error)[:4000].encode(errors="replace"))
        raise


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
