"""Get the program that an engine's plan calls for."""

from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import vllm.envs

from vllm_qaic.errors import QaicCompilationComplete
from vllm_qaic.export.checkpoint import Checkpoint
from vllm_qaic.program.build import Program, build_program
from vllm_qaic.program.store import Store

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
    store = Store(Path(vllm.envs.VLLM_CACHE_ROOT) / "qaic")
    return build_program(checkpoint, plan.spec, plan.backend, store, label=model.model)


def compile_and_stop(vllm_config: "VllmConfig") -> NoReturn:
    """In the caller's process, where a script can catch what this raises."""
    raise QaicCompilationComplete(obtain_program(vllm_config).folder)
