"""Get the program that an engine's plan calls for."""

from typing import TYPE_CHECKING, NoReturn

from vllm_qaic.errors import QaicCompilationComplete
from vllm_qaic.export.checkpoint import Checkpoint
from vllm_qaic.program.build import Program, build_program
from vllm_qaic.store import default_store

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def obtain_program(vllm_config: "VllmConfig") -> Program:
    plan, model = vllm_config.qaic_plan, vllm_config.model_config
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


def compile_and_stop(vllm_config: "VllmConfig") -> NoReturn:
    """In the caller's process, where a script can catch what this raises."""
    raise QaicCompilationComplete(obtain_program(vllm_config).folder)
