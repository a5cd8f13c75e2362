"""Find the checkpoint that a model of an engine is built from."""

from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.checkpoints.gguf_checkpoint import GgufCheckpoint
from vllm_qaic.checkpoints.random_checkpoint import RandomCheckpoint

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def find_checkpoint(
    vllm_config: "VllmConfig", model: "ModelConfig", with_weights: bool = True
) -> Checkpoint:
    """Locate or download the weights of the target or draft model, as the engine's config says."""
    if vllm_config.load_config.load_format == "dummy" or not with_weights:
        return RandomCheckpoint(Path(model.model), (), model.hf_config)
    if model.model_weights:
        return GgufCheckpoint.at(
            model.model_weights,
            model.hf_config,
            revision=model.revision,
            download_dir=vllm_config.load_config.download_dir,
            token=model.hf_token,
        )
    return Checkpoint.find(
        model.model,
        model.hf_config,
        revision=model.revision,
        download_dir=vllm_config.load_config.download_dir,
        token=model.hf_token,
        load_format=vllm_config.load_config.load_format,
    )
