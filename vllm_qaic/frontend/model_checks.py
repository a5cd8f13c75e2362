"""Check the models and the checkpoints that a plan needs, before anything is exported."""

import logging
from typing import TYPE_CHECKING

from vllm_qaic import model_files
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.checkpoints.same_weights import require_same_weights
from vllm_qaic.config.schema import Purpose
from vllm_qaic.errors import CacheError, CheckpointError
from vllm_qaic.frontend.text_only import offering_text_only
from vllm_qaic.frontend.trial import require_agreement
from vllm_qaic.models.architectures import check_positions
from vllm_qaic.models.quiet import quiet_libraries
from vllm_qaic.models.text_models import ENCODER_PARTS
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import ENCODER
from vllm_qaic.program.build import exporter_identity
from vllm_qaic.program.programs import build_of, model_config_of, open_backends
from vllm_qaic.program.shipped.record import SERVE_FILE
from vllm_qaic.store import JSON, default_store

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")


def check_models(vllm_config: "VllmConfig", plan: Plan) -> None:
    """Refuse a model that cannot encode the planned context, or that fails its trial."""
    for role, program in plan.programs.items():
        if program.precompiled or program.spec.task == "encode":
            continue
        if program.model.head:
            check_positions(
                vllm_config.speculative_config.qaic_head, "generate", plan.max_model_len
            )
            continue
        config = model_config_of(vllm_config, role).hf_config
        check_positions(config, program.spec.task, plan.max_model_len)
        require_agreement(config, program.spec.task, plan.device, default_store())


def check_weights(vllm_config: "VllmConfig", plan: Plan) -> None:
    """Fetch each checkpoint, and check it and the disk."""
    config = plan.settings.config
    _check_auxiliary_files(vllm_config.model_config)
    if config.program.purpose is not Purpose.SERVE or not plan.device.computes:
        return
    backends = open_backends(plan)
    for role, program in plan.programs.items():
        model = model_config_of(vllm_config, role)
        if ready := program.precompiled:
            # The large files of a compiled folder are no weights.
            if not model_files.read_bytes(model.model, SERVE_FILE, model.revision, model.hf_token):
                require_same_weights(ready.folder, ready.weights, vllm_config, model)
            continue
        try:
            build = build_of(vllm_config, plan, role)
            # A decoder's check has loaded its encoder too.
            if role != ENCODER or plan.main.precompiled:
                _check_checkpoint(build.checkpoint, program.spec.task)
        except CheckpointError as error:
            # The message ends with the name of a tensor.
            if role != ENCODER and not ENCODER_PARTS.match(str(error).rpartition(" ")[2]):
                raise
            with offering_text_only(vllm_config.model_config, config):
                raise
        build.require_room(backends[role])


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
