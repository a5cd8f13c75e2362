"""vllm-qaic serve: one address for the models in a file, with POST /v1/models/switch."""

import argparse
import asyncio
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from vllm_qaic.cli.output import Report, Subparsers, add_command
from vllm_qaic.errors import ConfigError


def add_parser(commands: Subparsers) -> None:
    """Add `serve` and its flags."""
    parser = add_command(commands, "serve", run, "serve the models in a file, one at a time")
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="YAML or JSON that lists the models"
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-key", "--api_key", nargs="+", help="by default, VLLM_API_KEY")
    parser.epilog = "Other flags of `vllm serve` may follow. They apply to every model."
    parser.set_defaults(engine_flags=[])


def run(args: argparse.Namespace) -> Report:
    """Check every model's arguments, and run the model switch until it is stopped."""
    from vllm_qaic.frontend.api_keys import api_keys
    from vllm_qaic.tools.proxy.catalogue import read_catalogue
    from vllm_qaic.tools.proxy.model_server import check_arguments

    for flag in (given.partition("=")[0].replace("_", "-") for given in args.engine_flags):
        if flag in ("--served-model-name", "--uds"):
            raise ConfigError(f"Remove {flag}: each model is served by its alias, on --port.")
    catalogue = read_catalogue(args.file)
    args.api_key = api_keys(args.api_key)
    shared = [*args.engine_flags, *(["--api-key", *args.api_key] if args.api_key else [])]
    models = {
        alias: [model, *shared, *own, f"--served-model-name={alias}"]
        for alias, (model, *own) in catalogue.models.items()
    }
    check_arguments(models, args.api_key)
    with tempfile.TemporaryDirectory(prefix="vllm-qaic-") as private:
        asyncio.run(_serve(models, catalogue.default, args, Path(private) / "model"))
    return Report({}, "Stopped.")


async def _serve(
    models: Mapping[str, list[str]], first: str, args: argparse.Namespace, socket: Path
) -> None:
    from vllm_qaic.tools.proxy.relay import listening
    from vllm_qaic.tools.proxy.switch import ModelSwitch

    board = ModelSwitch(models, args.api_key, socket)
    try:
        async with listening(board.app(), args.host, args.port):
            await board.start(first)
            print(f"Serving {first} on http://{args.host}:{args.port}", file=sys.stderr)
            await asyncio.Event().wait()
    finally:
        await board.close()
