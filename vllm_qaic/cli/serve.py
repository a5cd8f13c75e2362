"""vllm-qaic serve: one address for the models in a file, with POST /v1/models/switch."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.cli.output import Report, Subparsers, add_command
from vllm_qaic.cli.residents import describe_shares
from vllm_qaic.errors import ConfigError
from vllm_qaic.frontend.draining import DRAIN_SECONDS

if TYPE_CHECKING:
    from vllm_qaic.tools.proxy.switch import ModelSwitch


def add_parser(commands: Subparsers) -> None:
    """Add `serve` and its flags."""
    parser = add_command(commands, "serve", run, "serve the models in a file, at one address")
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="YAML or JSON that lists the models"
    )
    add_address(parser)
    parser.add_argument("--api-key", "--api_key", nargs="+", help="by default, VLLM_API_KEY")
    parser.epilog = "Other flags of `vllm serve` may follow. They apply to every model."
    parser.set_defaults(engine_flags=[])


def add_address(parser: argparse.ArgumentParser) -> None:
    """Add the flags by which a proxy listens, and stops."""
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument(
        "--shutdown-timeout",
        "--shutdown_timeout",
        metavar="SECONDS",
        type=_seconds,
        default=DRAIN_SECONDS,
        help=f"how long running requests may take after SIGTERM ({DRAIN_SECONDS})",
    )


def _seconds(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("must be a whole number, 0 or more")
    return int(text)


def run(args: argparse.Namespace) -> Report:
    """Check every model's arguments, and run the model switch until it is stopped."""
    from vllm_qaic.frontend.api_keys import api_keys
    from vllm_qaic.tools.proxy.catalogue import read_catalogue
    from vllm_qaic.tools.proxy.model_server import Launch, check_models
    from vllm_qaic.tools.proxy.switch import ModelSwitch

    for flag in (given.partition("=")[0].replace("_", "-") for given in args.engine_flags):
        if flag in ("--served-model-name", "--uds"):
            raise ConfigError(f"Remove {flag}: each model is served by its alias, on --port.")
    catalogue = read_catalogue(args.file)
    args.api_key = api_keys(args.api_key)
    shared = [*args.engine_flags, *(["--api-key", *args.api_key] if args.api_key else [])]
    models = {
        alias: [*own, f"--served-model-name={alias}"]
        for alias, own in catalogue.with_flags(shared).items()
    }
    shares = check_models(models, args.api_key, catalogue.resident)
    if any(share.chips for share in shares.values()):
        print(describe_shares(shares), file=sys.stderr)
    launches = {
        alias: Launch(own, shares[alias].environ if shares else {}) for alias, own in models.items()
    }
    with tempfile.TemporaryDirectory(prefix="vllm-qaic-") as private:
        board = ModelSwitch(
            launches, args.api_key, Path(private), catalogue.default, catalogue.resident
        )
        asyncio.run(_serve(board, args))
    return Report({}, "Stopped.")


async def _serve(board: "ModelSwitch", args: argparse.Namespace) -> None:
    from vllm_qaic.tools.proxy.relay import listening

    try:
        async with listening(board.app(), args.host, args.port, args.shutdown_timeout):
            started = ", ".join(await board.start())
            print(f"Serving {started} on http://{args.host}:{args.port}", file=sys.stderr)
            await asyncio.Event().wait()
    finally:
        await board.close()
