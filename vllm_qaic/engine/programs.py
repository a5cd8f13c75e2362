"""Get the programs that an engine's plan calls for."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from vllm_qaic.engine.decoders import DecoderPlan
from vllm_qaic.engine.media import EncoderPlan
from vllm_qaic.engine.pooling import PoolingPlan
from vllm_qaic.errors import QaicCompilationComplete
from vllm_qaic.export.checkpoint import Checkpoint, stored_tensors
from vllm_qaic.program.build import Program, build_program
from vllm_qaic.program.trial import require_agreement
from vllm_qaic.store import default_store

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")


def check_model(model: "ModelConfig", plan: DecoderPlan | PoolingPlan) -> None:
    """Here an error reaches the caller; from the worker it would only reach the log."""
    if plan.config.qpc_path:
        return
    if Path(model.model).is_dir():
        stored_tensors(Path(model.model))
    require_agreement(model.hf_config, plan.spec.task, plan.backend, default_store())


def obtain_program(vllm_config: "VllmConfig") -> Program:
    return _obtain(vllm_config, vllm_config.qaic_plan, vllm_config.model_config)


def obtain_draft_program(vllm_config: "VllmConfig") -> Program:
    model = vllm_config.speculative_config.draft_model_config
    return _obtain(vllm_config, vllm_config.qaic_plan.draft, model)


def obtain_encoder_program(vllm_config: "VllmConfig") -> Program:
    return _obtain(vllm_config, vllm_config.qaic_plan.media.encoder, vllm_config.model_config)


def compile_and_stop(vllm_config: "VllmConfig") -> NoReturn:
    """In the caller's process, where a script can catch what this raises."""
    if vllm_config.speculative_config and vllm_config.qaic_plan.draft:
        logger.info("The draft's program is in %s.", obtain_draft_program(vllm_config).folder)
    if (media := vllm_config.qaic_plan.media) and media.encoder:
        logger.info("The encoder's program is in %s.", obtain_encoder_program(vllm_config).folder)
    raise QaicCompilationComplete(obtain_program(vllm_config).folder)


def _obtain(
    vllm_config: "VllmConfig", plan: DecoderPlan | PoolingPlan | EncoderPlan, model: "ModelConfig"
) -> Program:
    if plan.config.qpc_path:
        return Program(plan.config.qpc_path)
    checkpoint = find_checkpoint(vllm_config, model)
    return build_program(checkpoint, plan.spec, plan.backend, default_store(), label=model.model)


def find_checkpoint(vllm_config: "VllmConfig", model: "ModelConfig") -> Checkpoint:
    return Checkpoint.find(
        model.model,
        model.hf_config,
        revision=model.revision,
        download_dir=vllm_config.load_config.download_dir,
        token=model.hf_token,
    )
