"""Get the programs that an engine's plan calls for."""

import logging
from typing import TYPE_CHECKING, NoReturn

from vllm_qaic import model_files
from vllm_qaic.engine.decoders import DecoderPlan
from vllm_qaic.engine.media import EncoderPlan
from vllm_qaic.engine.pooling import PoolingPlan
from vllm_qaic.errors import CacheError, QaicCompilationComplete
from vllm_qaic.export.checkpoint import Checkpoint
from vllm_qaic.export.quiet import quiet_libraries
from vllm_qaic.program.build import Program, build_program, exporter_identity
from vllm_qaic.program.trial import require_agreement
from vllm_qaic.store import JSON, default_store

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")


def check_model(model: "ModelConfig", plan: DecoderPlan | PoolingPlan) -> None:
    """Here an error reaches the caller; from the worker it would only reach the log."""
    if plan.config.qpc_path:
        return
    require_agreement(model.hf_config, plan.spec.task, plan.backend, default_store())


def check_weights(vllm_config: "VllmConfig") -> None:
    """Fetch each checkpoint and hold it to its config, while an error can reach the caller."""
    plan, model = vllm_config.qaic_plan, vllm_config.model_config
    _check_side_files(model)
    wanted = [(model, plan)]
    if draft := getattr(plan, "draft", None):
        wanted.append((vllm_config.speculative_config.draft_model_config, draft))
    for own_model, own_plan in wanted:
        if not (own_plan.config.qpc_path or own_plan.config.front_only):
            _check_checkpoint(find_checkpoint(vllm_config, own_model), own_plan.spec.task)


def _check_side_files(model: "ModelConfig") -> None:
    """Once a file is cached, transformers cannot take a fault of the hub for its absence."""
    names = ["generation_config.json"] if model.runner_type == "generate" else []
    names += model_files.PROCESSOR_FILES if model.multimodal_config else ()
    model_files.check_for_transformers(model.model, names, model.revision, model.hf_token)
    if not model.skip_tokenizer_init:
        model_files.check_for_transformers(
            model.tokenizer, model_files.TOKENIZER_FILES, model.tokenizer_revision, model.hf_token
        )


def _check_checkpoint(checkpoint: Checkpoint, task: str) -> None:
    store, saved = default_store(), checkpoint.saved_layers()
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
