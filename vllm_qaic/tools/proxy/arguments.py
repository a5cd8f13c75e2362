"""Parse one model's command line, with the parser of `vllm serve`."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli import serve as vllm_serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_qaic.errors import ConfigError


class _Parser(FlexibleArgumentParser):
    """vLLM's argument parser, which raises a ConfigError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def parse_server(arguments: Sequence[str], **defaults: object) -> argparse.Namespace:
    """Raises a ConfigError for what `vllm serve` would refuse. `defaults` override vLLM's."""
    parser = _Parser()
    command = vllm_serve.ServeSubcommand()
    flags = command.subparser_init(parser.add_subparsers())
    flags.set_defaults(**defaults)
    known = flags._option_string_actions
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


def engine_of(args: argparse.Namespace) -> AsyncEngineArgs:
    """The engine's part of a server's flags."""
    args.model = args.model_tag
    return AsyncEngineArgs.from_cli_args(args)


def engine_to_place(arguments: Sequence[str]) -> AsyncEngineArgs:
    """Its tensor_parallel_size is None if the arguments leave that to the division."""
    return engine_of(parse_server(arguments, tensor_parallel_size=None))
