"""Check that a precompiled program was made from the weights that its model has, if it has any."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub

from vllm_qaic.checkpoints import weight_files
from vllm_qaic.errors import CheckpointError, ConfigError
from vllm_qaic.store import default_store

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

_WEIGHT_FILES = ("model*.safetensors", "consolidated*.safetensors", "pytorch_model*.bin")


def require_same_weights(
    folder: Path, compiled: Sequence[str], vllm_config: "VllmConfig", model: "ModelConfig"
) -> None:
    """Raise a ConfigError if the model's weights lack the hashes in `compiled`. None is fetched."""
    load = vllm_config.load_config
    if not compiled:
        logger.info("The program in %s does not record its weights, so any pass.", folder)
    elif load.load_format != "dummy" and (others := _other_weights(compiled, model, load)):
        raise ConfigError(
            f"The program in {folder} was compiled from other weights than {others}. Give the "
            "model and the revision that it was compiled from, or a folder with only their config "
            "and tokenizer, or compile again."
        )


def _other_weights(compiled: Sequence[str], model: "ModelConfig", load: "LoadConfig") -> str | None:
    """Name the model's weights if they are not those of the program."""
    if files := _local_files(model, load):
        digests = default_store().file_digests(files, label=str(files[0].parent))
        pairs = zip(files, digests, strict=True)
        return next((str(file) for file, digest in pairs if digest not in compiled), None)
    if Path(model.model).is_dir() or model.model_weights:
        return None
    published = _published_hashes(model)
    return f"those of {model.model}" if published and not published >= set(compiled) else None


def _local_files(model: "ModelConfig", load: "LoadConfig") -> Sequence[Path]:
    """The model's weight files, as far as they are in its folder or in the hub's cache."""
    if model.model_weights:
        return [file for file in [Path(model.model_weights)] if file.is_file()]
    home = Path(model.model)
    if not home.is_dir():
        config = huggingface_hub.try_to_load_from_cache(
            model.model, "config.json", load.download_dir, model.revision
        )
        if not isinstance(config, str):
            return ()
        home = Path(config).parent
    try:
        named = getattr(model.hf_config, "transformers_weights", None)
        return weight_files.find(home, named, load.load_format)
    except CheckpointError:
        # A part of a checkpoint still tells whose weights these are.
        return sorted(file for pattern in _WEIGHT_FILES for file in home.glob(pattern))


def _published_hashes(model: "ModelConfig") -> set[str]:
    """The SHA-256 that the hub lists for each large file. Empty if it cannot be asked."""
    try:
        listed = huggingface_hub.model_info(
            model.model, revision=model.revision, files_metadata=True, token=model.hf_token
        )
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        logger.info("The hub does not list the weights of %s to compare: %s", model.model, error)
        return set()
    return {file.lfs.sha256 for file in listed.siblings or () if file.lfs}
