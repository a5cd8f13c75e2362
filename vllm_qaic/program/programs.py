"""Open the back ends of an engine's plan, and find or build its programs."""

from typing import TYPE_CHECKING

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.protocol import Backend
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.checkpoints.draft_head import find_head_checkpoint
from vllm_qaic.checkpoints.find import find_checkpoint
from vllm_qaic.errors import ConfigError
from vllm_qaic.planner.records import Plan, ProgramPlan
from vllm_qaic.planner.settings import DRAFT, MAIN
from vllm_qaic.program.build import Build, Program
from vllm_qaic.program.description import fingerprint
from vllm_qaic.store import default_store

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def open_backends(plan: Plan) -> dict[str, Backend]:
    """A back end for each of the plan's programs."""
    main = open_backend(plan.main)
    programs = plan.programs.items()
    return {role: main if role == MAIN else open_backend(own, main) for role, own in programs}


def open_backend(program: ProgramPlan, host: Backend | None = None) -> Backend:
    """A back end for one program. `host` is the main program's, unless this is."""
    folder = program.precompiled and program.precompiled.folder
    backend = select_backend(program.config.updated(qpc_path=folder))
    if program.is_sharing:
        backend.share(program.cores, host)
    return backend


def model_config_of(vllm_config: "VllmConfig", role: str) -> "ModelConfig":
    """vLLM's config of the model that one of the engine's programs is made from."""
    if role == DRAFT:
        return vllm_config.speculative_config.draft_model_config
    return vllm_config.model_config


def build_of(vllm_config: "VllmConfig", plan: Plan, role: str, with_weights: bool = True) -> Build:
    """The build of one of a plan's programs. This downloads its weights, if it needs any."""
    program = plan.programs[role]
    model = model_config_of(vllm_config, role)
    with_weights = with_weights and plan.device.computes
    checkpoint: Checkpoint
    if program.model.head:
        checkpoint = find_head_checkpoint(vllm_config, with_weights)
    else:
        checkpoint = find_checkpoint(vllm_config, model, with_weights)
    return Build(checkpoint, program.model, program.spec, default_store(), model.model)


class Programs:
    """Gives a worker its programs, at start-up and after each sleep."""

    def __init__(self, vllm_config: "VllmConfig") -> None:
        self._vllm_config = vllm_config
        self._fingerprints: dict[str, object] = {}

    def obtain(self, role: str = MAIN) -> Program:
        """A program from its qpc_path, from the cache, or built now. Each is checked for damage."""
        config = self._vllm_config
        if (precompiled := config.qaic_plan.programs[role].precompiled) is None:
            return build_of(config, config.qaic_plan, role).program(config.qaic_backends[role])
        found = fingerprint(precompiled.folder)
        if self._fingerprints.setdefault(role, found) != found:
            raise ConfigError(
                f"qpc_path: the program in {precompiled.folder} has changed since the engine "
                "started. Start the engine again."
            )
        return Program(precompiled.folder)
