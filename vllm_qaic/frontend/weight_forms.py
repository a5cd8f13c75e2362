"""The arguments that name a GGUF file, or a checkpoint of bitsandbytes.

vLLM leaves both to plugins for GPUs. Their command lines work here without those plugins.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.checkpoints.weight_files import GGUF_SUFFIX
from vllm_qaic.config.corrections import with_correction
from vllm_qaic.config.tables import MXFP6
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError
from vllm_qaic.model_files import read_json

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

# Such as Qwen/Qwen3-0.6B-GGUF:Q8_0.
_GGUF_ON_HUB = re.compile(r"[\w.-]+/[\w.-]+:[\w-]+")


def resolve_weight_forms(args: "EngineArgs") -> None:
    """Rewrite those arguments as ones that vLLM itself takes. A second call changes nothing."""
    if _is_gguf(args.model):
        _move_gguf_to_weights(args)
    if args.model_weights and not _is_gguf(args.model_weights):
        raise UnsupportedError("model_weights may name only a GGUF file: leave it unset.")
    for name, default in (("quantization", None), ("load_format", "auto")):
        if getattr(args, name) == "gguf" and args.model_weights:
            setattr(args, name, default)
    if "bitsandbytes" in (args.quantization, args.load_format):
        _require_quantised(args)
    if args.load_format == "bitsandbytes":
        args.load_format = "auto"


def _is_gguf(model: object) -> bool:
    if Path(str(model)).is_dir():
        return False
    return str(model).endswith(GGUF_SUFFIX) or _GGUF_ON_HUB.fullmatch(str(model)) is not None


def _move_gguf_to_weights(args: "EngineArgs") -> None:
    """Make the model the one that the file was made from, which has the config and tokenizer."""
    reference = str(args.model)
    is_local = reference.endswith(GGUF_SUFFIX)
    if is_local and not Path(reference).is_file():
        raise CheckpointError(f"The model {reference} is not a file that exists.")
    if _is_gguf(args.tokenizer):
        args.tokenizer = None
    beside = str(Path(reference).parent) if is_local else reference.rpartition(":")[0]
    source = str(args.hf_config_path or args.tokenizer or beside)
    if read_json(source, "config.json", args.revision, args.hf_token) is None:
        raise ConfigError(
            f"A GGUF file needs the config.json of the model that it was made from, and {source} "
            "has none. Name that model with --tokenizer or --hf-config-path."
        )
    args.model = source
    args.model_weights = reference
    args.served_model_name = args.served_model_name or reference


def _require_quantised(args: "EngineArgs") -> None:
    """On a GPU, these arguments also quantise a plain checkpoint as it loads."""
    source = str(args.hf_config_path or args.model)
    config = read_json(source, "config.json", args.revision, args.hf_token)
    if not isinstance(config, dict):
        return
    if not any("quantization_config" in part for part in (config, config.get("text_config") or {})):
        error = UnsupportedError(
            f"{source} is not quantised, and bitsandbytes is supported only for a checkpoint that "
            "it has saved. Leave load_format unset, and use quantization='mxfp6'."
        )
        raise with_correction(error, load_format=None, quantization=MXFP6)
