"""Check the checkpoints that an engine's plan needs, and find or build their programs."""

import logging
from typing import TYPE_CHECKING, NoReturn

from vllm_qaic import model_files
from vllm_qaic.errors import CacheError, QaicCompilationComplete
from vllm_qaic.export.checkpoint import Checkpoint
from vllm_qaic.models.quiet import quiet_libraries
from vllm_qaic.multimodal.plan import EncoderPlan
from vllm_qaic.planner.build import (
    Program,
    build_program,
    build_without_weights,
    exporter_identity,
    require_room,
)
from vllm_qaic.planner.decoders import DecoderPlan
from vllm_qaic.planner.heads import HeadPlan
from vllm_qaic.planner.trial import require_agreement
from vllm_qaic.pooling.plan import PoolingPlan
from vllm_qaic.program.checkpoints import find_checkpoint
from vllm_qaic.spec_decode.head_checkpoint import find_head_checkpoint
from vllm_qaic.store import JSON, default_store

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")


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
    wanted = [(model, plan)]
    if draft := getattr(plan, "draft", None):
        wanted.append((vllm_config.speculative_config.draft_model_config, draft))
    for own_model, own_plan in wanted:
        config = own_plan.config
        if not (config.qpc_path or config.frontend_only or not own_plan.backend.computes):
            checkpoint = _checkpoint_of(vllm_config, own_plan, own_model)
            _check_checkpoint(checkpoint, own_plan.spec.task)
            require_room(
                checkpoint, own_plan.spec, own_plan.backend, default_store(), own_model.model
            )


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


def obtain_program(vllm_config: "VllmConfig") -> Program:
    """The engine's main program: from qpc_path, from the cache, or built now."""
    return _obtain(vllm_config, vllm_config.qaic_plan, vllm_config.model_config)


def obtain_draft_program(vllm_config: "VllmConfig") -> Program:
    """The draft model's program: from its qpc_path, from the cache, or built now."""
    model = vllm_config.speculative_config.draft_model_config
    return _obtain(vllm_config, vllm_config.qaic_plan.draft, model)


def obtain_encoder_program(vllm_config: "VllmConfig") -> Program:
    """The image or speech encoder's program: from the cache, or built now."""
    return _obtain(vllm_config, vllm_config.qaic_plan.multimodal.encoder, vllm_config.model_config)


def compile_and_stop(vllm_config: "VllmConfig") -> NoReturn:
    """Build all the engine's programs for `compile_only`, and raise QaicCompilationComplete.

    This runs in the caller's process, so that a script can catch the exception.
    """
    if vllm_config.speculative_config and vllm_config.qaic_plan.draft:
        logger.info("The draft's program is in %s.", obtain_draft_program(vllm_config).folder)
    if (multimodal := vllm_config.qaic_plan.multimodal) and multimodal.encoder:
        logger.info("The encoder's program is in %s.", obtain_encoder_program(vllm_config).folder)
    raise QaicCompilationComplete(obtain_program(vllm_config).folder)


def _checkpoint_of(vllm_config: "VllmConfig", plan: object, model: "ModelConfig") -> Checkpoint:
    if isinstance(plan, HeadPlan):
        return find_head_checkpoint(vllm_config, plan.model)
    return find_checkpoint(vllm_config, model)


def _obtain(
    vllm_config: "VllmConfig", plan: DecoderPlan | PoolingPlan | EncoderPlan, model: "ModelConfig"
) -> Program:
    if plan.config.qpc_path:
        return Program(plan.config.qpc_path)
    if not plan.backend.computes and isinstance(plan, DecoderPlan):
        config = plan.model if isinstance(plan, HeadPlan) else model.hf_config
        return build_without_weights(config, plan.spec, plan.backend, default_store(), model.model)
    checkpoint = _checkpoint_of(vllm_config, plan, model)
    return build_program(checkpoint, plan.spec, plan.backend, default_store(), label=model.model)
