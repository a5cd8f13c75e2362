"""Plan an engine, and apply the plan to vLLM's config."""

import functools
import logging
from typing import TYPE_CHECKING, NoReturn

from vllm_qaic.backends import select_backend
from vllm_qaic.config.schema import Purpose
from vllm_qaic.errors import EncoderError, QaicCompilationComplete
from vllm_qaic.features.multimodal.media import Media
from vllm_qaic.frontend.adapters import make_validator
from vllm_qaic.frontend.model_checks import check_models, check_weights
from vllm_qaic.frontend.pooling import make_pooling
from vllm_qaic.frontend.settings import read_engine, read_keys
from vllm_qaic.frontend.text_only import check_processor, offering_text_only
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import MAIN
from vllm_qaic.program.card_trial.verdicts import tried_plan
from vllm_qaic.program.programs import Programs, open_backends
from vllm_qaic.program.tuning import tuned_plan
from vllm_qaic.runtime.batching.scheduler import scheduler_for

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

_WORKERS = {
    "generate": "vllm_qaic.worker.worker.QaicWorkerAoT",
    "pool": "vllm_qaic.worker.pooling_worker.PoolingWorker",
    "encode": "vllm_qaic.worker.vision_worker.VisionWorker",
}


def plan_engine(vllm_config: "VllmConfig") -> None:
    """Plan the engine for this host's device, and attach the plan and its parts to the config.

    This runs in the caller's process, where an error reaches the caller and not only the log.
    """
    config = read_keys(vllm_config)
    if config.program.purpose is Purpose.SIZING:
        return
    model = vllm_config.model_config
    backend = select_backend(config)
    settings, info = read_engine(vllm_config, backend)
    replan = functools.partial(tuned_plan, model=info, device=backend.info())
    try:
        plan = replan(settings)
    except EncoderError:
        with offering_text_only(model, config):
            raise
    check_plan(vllm_config, plan)
    check_weights(vllm_config, plan)
    if (tried := tried_plan(vllm_config, settings, plan, replan)) != plan:
        plan = tried
        check_plan(vllm_config, plan)
        check_weights(vllm_config, plan)
    log_context(plan, model.max_model_len)
    vllm_config.qaic_plan = plan
    vllm_config.qaic_backends = open_backends(plan)
    vllm_config.qaic_pooling = make_pooling(vllm_config, plan)
    vllm_config.qaic_media = None
    if media := settings.media:
        has_encoder = bool(plan.encoder) or settings.task == "encode"
        vllm_config.qaic_media = Media.of(model, info, media.lengths, media.modalities, has_encoder)
    if config.program.compile_only:
        _compile_and_stop(vllm_config, plan)
    apply_plan(vllm_config, plan)


def apply_plan(vllm_config: "VllmConfig", plan: Plan) -> None:
    """Change vLLM's settings to those that the plan's programs have."""
    settings = plan.settings
    scheduler = vllm_config.scheduler_config
    if vllm_config.parallel_config.worker_cls == "auto":
        vllm_config.parallel_config.worker_cls = _WORKERS[settings.task]
    vllm_config.model_config.max_model_len = plan.max_model_len
    if settings.task != "generate":
        return
    if settings.media and "video" in settings.media.modalities:
        # vLLM's encoder cache counts on a short video, and must hold any that fits the context.
        for name in ("encoder_cache_size", "max_num_encoder_input_tokens"):
            setattr(scheduler, name, max(getattr(scheduler, name), plan.max_model_len))
    vllm_config.cache_config.enable_prefix_caching = settings.cache.prefix_caching
    # vLLM has set this for a hybrid, and refuses it with prefix caching off. Nothing reads it.
    vllm_config.cache_config.mamba_block_size = None
    spec = plan.main.decoder
    scheduler.max_num_seqs = settings.slots
    if scheduler.scheduler_cls is None:
        scheduler.scheduler_cls = scheduler_for(spec, plan.device.pads, scheduler.async_scheduling)
    if scheduler.enable_chunked_prefill:
        # One chunk of a prompt in a step, so that a long one does not stall the others.
        scheduler.long_prefill_token_threshold = spec.chunk


def check_plan(vllm_config: "VllmConfig", plan: Plan) -> None:
    """Make the checks that need no weights and no device, and log what the planner has to say."""
    model = vllm_config.model_config
    config = plan.settings.config
    if plan.settings.task == "generate":
        with offering_text_only(model, config):
            check_processor(model)
    for program in plan.programs.values():
        for warning in program.warnings:
            logger.warning("%s", warning)
    check_models(vllm_config, plan)
    vllm_config.qaic_adapters = make_validator(model.model, plan)
    # An engine that serves has them in its start-up report.
    if config.program.compile_only or config.program.purpose is Purpose.SIZING:
        for note in plan.all_notes:
            logger.info("Note: %s.", note)


def log_context(plan: Plan, longest: int) -> None:
    """Log the engine's context, and how to raise it if the model allows a `longest` one."""
    context = plan.max_model_len
    if context >= longest:
        logger.info("Using max model len %d.", context)
        return
    how = "compile it again with a larger" if plan.main.precompiled else "set"
    logger.info(
        "Using max model len %d, though the model allows %d. To raise it, %s --max-model-len.",
        context,
        longest,
        how,
    )


def _compile_and_stop(vllm_config: "VllmConfig", plan: Plan) -> NoReturn:
    programs = Programs(vllm_config)
    folders = {role: programs.obtain(role).folder for role in plan.programs}
    main = folders.pop(MAIN)
    for role, folder in folders.items():
        logger.info("The %s's program is in %s.", role, folder)
    raise QaicCompilationComplete(main, folders, vllm_config)
