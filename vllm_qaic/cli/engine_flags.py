"""vLLM's own engine flags, for the subcommands that take a model."""

import argparse
from typing import TYPE_CHECKING, NoReturn

from vllm_qaic.errors import ConfigError

if TYPE_CHECKING:
    from vllm.engine.arg_utils import AsyncEngineArgs


def add_model(parser: argparse.ArgumentParser, or_file: bool = False) -> None:
    """Add the MODEL argument, and let vLLM's engine flags follow it."""
    file = ", or the file of `vllm-qaic serve`" * or_file
    parser.add_argument("model", metavar="MODEL", help=f"a checkpoint's folder or hub name{file}")
    parser.epilog = (
        "The engine flags of `vllm serve` may follow MODEL: --max-model-len, --max-num-seqs, "
        "--quantization, --kv-cache-dtype, --tensor-parallel-size, --additional-config and so on."
    )
    parser.set_defaults(engine_flags=[])


def engine_arguments(args: argparse.Namespace, **defaults: object) -> "AsyncEngineArgs":
    """Parse the engine flags with vLLM's own parser. `defaults` override vLLM's."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_qaic.frontend.arguments import settings_of

    class Parser(FlexibleArgumentParser):
        """vLLM's argument parser, which raises a ConfigError instead of exiting."""

        def error(self, message: str) -> NoReturn:
            raise ConfigError(f"{message}. Give MODEL first, then vLLM's engine flags.")

    if current_platform.device_name != "qaic":
        raise ConfigError("vLLM has not loaded the plugin. See `vllm-qaic doctor`.")
    parser = AsyncEngineArgs.add_cli_args(Parser())
    parser.set_defaults(model=args.model, **defaults)
    engine = AsyncEngineArgs.from_cli_args(parser.parse_args(args.engine_flags))
    if engine.model != args.model:
        raise ConfigError("MODEL names the model. Remove --model.")
    if settings_of(engine).program.qpc_path:
        raise ConfigError("qpc_path is precompiled, and this is for a new program. Unset it.")
    return engine
