"""Get the programs that an engine's plan calls for."""

import logging
from typing import TYPE_CHECKING, NoReturn

from vllm_qaic.engine.decoders import DecoderPlan
from vllm_qaic.errors import QaicCompilationComplete
from vllm_qaic.export.checkpoint import Checkpoint
from vllm_qaic.program.build import Program, build_program
from vllm_qaic.store import default_store

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")


def obtain_program(vllm_config: "VllmConfig") -> Program:
    return _obtain(vllm_config, vllm_config.qaic_plan, vllm_config.model_config)


def obtain_draft_program(vllm_config: "VllmConfig") -> Program:
    model = vllm_config.speculative_config.draft_model_config
    return _obtain(vllm_config, vllm_config.qaic_plan.draft, model)


def compile_and_stop(vllm_config: "VllmConfig") -> NoReturn:
    """In the caller's process, where a script can catch what this raises."""
    if vllm_config.qaic_plan.draft:
        logger.info("The draft's program is in %s.", obtain_draft_program(vllm_config).folder)
    raise QaicCompilationComplete(obtain_program(vllm_config).folder)


def _obtain(vllm_config: "VllmConfig", plan: DecoderPlan, model: "ModelConfig") -> Program:
    if plan.config.qpc_path:
        return Program(plan.config.qpc_path)
    checkpoint = Checkpoint.find(
        model.model,
        model.hf_config,
        revision=model.revision,
        download_dir=vllm_config.load_config.download_dir,
        token=model.hf_token,
        trust_remote_code=model.trust_remote_code,
    )
    return build_program(checkpoint, plan.spec, plan.backend, default_store(), label=model.model)
