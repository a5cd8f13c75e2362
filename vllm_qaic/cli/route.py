"""vllm-qaic route: one address for replicas, or for prefill servers and decode servers."""

import argparse
import asyncio
import contextlib
import re
import sys
from typing import Any

from vllm_qaic.cli.output import Report, Subparsers, add_command
from vllm_qaic.cli.serve import add_address
from vllm_qaic.errors import ConfigError


def add_parser(commands: Subparsers) -> None:
    """Add `route` and its flags."""
    parser = add_command(
        commands, "route", run, "route to replicas, or to prefill and decode servers"
    )
    urls: dict[str, Any] = dict(metavar="URL", nargs="+", action="extend", default=[])
    parser.add_argument("--prefill", **urls, help="each kv_producer, if there are any")
    parser.add_argument("--decode", **urls, required=True, help="each kv_consumer, or replica")
    add_address(parser)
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
        if not all(re.fullmatch(r"https?://[^/\s?#]+/?", url) for url in getattr(args, flag)):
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
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        prefill = [await enter(client_of(url, TCPConnector(**POOL))) for url in args.prefill]
        decode = [await enter(client_of(url, TCPConnector(**POOL))) for url in args.decode]
        app = Router(prefill, decode, args.prefill_timeout, keys).app()
        await enter(listening(app, args.host, args.port, args.shutdown_timeout))
        print(f"Routing on http://{args.host}:{args.port}", file=sys.stderr)
        await asyncio.Event().wait()
