"""vllm-qaic route: one address for a prefill server and a decode server."""

import argparse
import asyncio
import re
import sys

from vllm_qaic.cli.output import Report, Subparsers, add_command
from vllm_qaic.errors import ConfigError


def add_parser(commands: Subparsers) -> None:
    """Add `route` and its flags."""
    parser = add_command(commands, "route", run, "route to a prefill and a decode server")
    parser.add_argument("--prefill", metavar="URL", required=True, help="the kv_producer")
    parser.add_argument("--decode", metavar="URL", required=True, help="the kv_consumer")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument(
        "--api-key", "--api_key", nargs="+", help="by default, VLLM_API_KEY, or else the consumer's"
    )
    parser.add_argument(
        "--prefill-timeout",
        metavar="SECONDS",
        type=float,
        default=60,
        help="after this long the decode server computes the prompt (60)",
    )


def run(args: argparse.Namespace) -> Report:
    """Check the flags, and run the router until it is stopped."""
    for flag in ("prefill", "decode"):
        if not re.fullmatch(r"https?://[^/\s?#]+/?", getattr(args, flag)):
            raise ConfigError(f"--{flag} must be a URL with no path, as http://127.0.0.1:8100 is.")
    if not args.prefill_timeout > 0:
        raise ConfigError("--prefill-timeout must be above 0.")
    asyncio.run(_route(args))
    return Report({}, "Stopped.")


async def _route(args: argparse.Namespace) -> None:
    from aiohttp import TCPConnector

    from vllm_qaic.frontend.api_keys import api_keys
    from vllm_qaic.tools.proxy.relay import POOL, client_of, listening
    from vllm_qaic.tools.proxy.router import Router

    keys = api_keys(args.api_key)
    async with (
        client_of(args.prefill, TCPConnector(**POOL)) as prefill,
        client_of(args.decode, TCPConnector(**POOL)) as decode,
        listening(Router(prefill, decode, args.prefill_timeout, keys).app(), args.host, args.port),
    ):
        print(f"Routing on http://{args.host}:{args.port}", file=sys.stderr)
        await asyncio.Event().wait()
