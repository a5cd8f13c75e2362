"""Check the checkpoints that an engine's plan needs, and find or build their programs."""

import logging
from typing import TYPE_CHECKING, NoReturn

from vllm_qaic import model_files
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.checkpoints.draft_head import find_head_checkpoint
from vllm_qaic.checkpoints.find import find_checkpoint
from vllm_qaic.checkpoints.same_weights import require_same_weights
from vllm_qaic.errors import CacheError, CheckpointError, ConfigError, QaicCompilationComplete
from vllm_qaic.features.multimodal.plan import EncoderPlan
from vllm_qaic.features.pooling.plan import PoolingPlan
from vllm_qaic.frontend.text_only import offering_text_only
from vllm_qaic.frontend.trial import require_agreement
from vllm_qaic.models.quiet import quiet_libraries
from vllm_qaic.models.text_models import ENCODER_PARTS
from vllm_qaic.planner.decoders import DecoderPlan
from vllm_qaic.planner.heads import HeadPlan
from vllm_qaic.program.build import (
    Program,
    build_program,
    build_without_weights,
    exporter_identity,
    require_room,
)
from vllm_qaic.program.description import DRAFT, ENCODER, describe, fingerprint
from vllm_qaic.store import JSON, default_store

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

MAIN = "main"
_Plan = DecoderPlan | PoolingPlan | EncoderPlan


def check_model(model: "ModelConfig", plan: DecoderPlan | PoolingPlan) -> None:
    """Refuse an unlisted architecture unless a tiny model of it exports correctly.

    This runs in the frontend, where an error reaches the caller. From the worker it would only
    reach the log.
    """
    if plan.config.qpc_path:
        return
    require_agreement(model.hf_config, plan.spec.task, plan.backend, default_store())


def check_weights(vllm_config: "VllmConfig") -> None:
    """Fetch each checkpoint and check it and the disk, while errors reach the caller."""
    plan = vllm_config.qaic_plan
    model = vllm_config.model_config
    _check_auxiliary_files(model)
    for name, (own_plan, own_model) in planned_programs(vllm_config).items():
        config = own_plan.config
        if config.frontend_only or not own_plan.backend.computes:
            continue
        if config.qpc_path:
            weights = describe(config.qpc_path, own_plan.backend).weights
            require_same_weights(config.qpc_path, weights, vllm_config, own_model)
            continue
        try:
            checkpoint = _checkpoint_of(vllm_config, own_plan, own_model)
            # A decoder's check has loaded its encoder too.
            if name != ENCODER or plan.config.qpc_path:
                _check_checkpoint(checkpoint, own_plan.spec.task)
        except CheckpointError as error:
            # The message ends with the name of a tensor.
            if name != ENCODER and not ENCODER_PARTS.match(str(error).rpartition(" ")[2]):
                raise
            with offering_text_only(model, plan.config):
                raise
        require_room(checkpoint, own_plan.spec, own_plan.backend, default_store(), own_model.model)


def _check_auxiliary_files(model: "ModelConfig") -> None:
    """Fetch and check the files of the tokenizer, the processor and the generation config.

    Once a file is cached, transformers cannot mistake a fault of the hub for its absence.
    """
    names = ["generation_config.json"] if model.runner_type == "generate" else []
    names += model_files.PROCESSOR_FILES if model.multimodal_config else ()
    model_files.check_for_transformers(model.model, names, model.revision, model.hf_token)
    if not model.skip_tokenizer_init:
        model_files.check_for_transformers(
            model.tokenizer, model_files.TOKENIZER_FILES, model.tokenizer_revision, model.hf_token
        )


def _check_checkpoint(checkpoint: Checkpoint, task: str) -> None:
    """Load the checkpoint once, and note in the cache that this worked."""
    store = default_store()
    saved = checkpoint.saved_layers()
    layers = checkpoint.config.get_text_config().num_hidden_layers
    if layers < saved and not checkpoint.config.is_encoder_decoder:
        logger.warning("As overridden, only %d of the model's %d layers are used.", layers, saved)

    def load(_: object = None) -> None:
        from vllm_qaic.export.exporter import one_thread

        with one_thread(), quiet_libraries():
            checkpoint.load(task)

    key: dict[str, JSON] = {"weights": checkpoint.identity(store), "task": task, "layers": saved}
    try:
        store.get_or_build("trials", key | exporter_identity(), load, label=str(checkpoint.folder))
    except CacheError:  # A cache that holds the program already may be read-only.
        load()


def planned_programs(vllm_config: "VllmConfig") -> dict[str, tuple[_Plan, "ModelConfig"]]:
    """The plan and the model of each of an engine's programs: MAIN, DRAFT and ENCODER."""
    plan = vllm_config.qaic_plan
    model = vllm_config.model_config
    programs = {MAIN: (plan, model)}
    if draft := getattr(plan, "draft", None):
        programs[DRAFT] = draft, vllm_config.speculative_config.draft_model_config
    # In an engine that only encodes, the encoder is the main program.
    if plan.spec.task == "generate" and plan.multimodal and plan.multimodal.encoder:
        programs[ENCODER] = plan.multimodal.encoder, model
    return programs


class Programs:
    """Gives a worker its programs, at start-up and after each sleep."""

    def __init__(self, vllm_config: "VllmConfig") -> None:
        self._vllm_config = vllm_config
        self._fingerprints: dict[str, object] = {}

    def obtain(self, name: str = MAIN) -> Program:
        """A program from its qpc_path, from the cache, or built now. Each is checked for damage."""
        plan, model = planned_programs(self._vllm_config)[name]
        if not (folder := plan.config.qpc_path):
            return _build(self._vllm_config, plan, model)
        found = fingerprint(folder)
        if self._fingerprints.setdefault(name, found) != found:
            raise ConfigError(
                f"qpc_path: the program in {folder} has changed since the engine started. Start "
                "the engine again."
            )
        return Program(folder)


def compile_and_stop(vllm_config: "VllmConfig") -> NoReturn:
    """Build all the engine's programs for `compile_only`, and raise QaicCompilationComplete.

    This runs in the caller's process, so that a script can catch the exception.
    """
    programs = Programs(vllm_config)
    folders = {name: programs.obtain(name).folder for name in planned_programs(vllm_config)}
    main = folders.pop(MAIN)
    for name, folder in folders.items():
        logger.info("The %s's program is in %s.", name, folder)
    raise QaicCompilationComplete(main, folders)


def _checkpoint_of(vllm_config: "VllmConfig", plan: object, model: "ModelConfig") -> Checkpoint:
    if isinstance(plan, HeadPlan):
        return find_head_checkpoint(vllm_config, plan.model)
    return find_checkpoint(vllm_config, model)


def _build(vllm_config: "VllmConfig", plan: _Plan, model: "ModelConfig") -> Program:
    if not plan.backend.computes and isinstance(plan, DecoderPlan):
        config = plan.model if isinstance(plan, HeadPlan) else model.hf_config
        return build_without_weights(config, plan.spec, plan.backend, default_store(), model.model)
    checkpoint = _checkpoint_of(vllm_config, plan, model)
    return build_program(checkpoint, plan.spec, plan.backend, default_store(), label=model.model)
