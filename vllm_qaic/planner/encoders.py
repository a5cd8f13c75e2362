"""Plan the encoder of a model that takes images or speech."""

from dataclasses import replace

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Formats
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import EncoderSpec
from vllm_qaic.models.info import EncoderInfo, ModelInfo
from vllm_qaic.planner.precompiled import mismatch, require_fit
from vllm_qaic.planner.records import Plan, ProgramPlan
from vllm_qaic.planner.rules.weights import passes_for_weights
from vllm_qaic.planner.settings import ENCODER, ContextRule, Settings
from vllm_qaic.planner.shapes import DEFAULT_CONTEXT, warn_of_count
from vllm_qaic.planner.sharing import share_chips


def add_encoder(plan: Plan) -> Plan:
    """Plan the encoder beside a decoder, unless the engine takes only vectors."""
    settings = plan.settings
    assert settings.media and plan.main.model.encoder
    _check_sizes(settings.config, plan.main.model.encoder)
    if not settings.media.modalities:
        return plan
    config = _encoder_config(settings.config)
    try:
        main, cores = share_chips(plan, config, parts=2)
    except ConfigError:
        # The vendor's language engine takes every core, and only vectors.
        if settings.media.enable_mm_embeds:
            return plan
        raise
    encoder = _plan_encoder(settings, config, main.model, plan.device)
    encoder = replace(encoder, is_sharing=cores is not None, cores=cores or 0)
    return replace(plan, main=main, encoder=encoder)


def plan_lone_encoder(settings: Settings, model: ModelInfo, device: DeviceInfo) -> Plan:
    """Plan an engine whose one program is the image encoder. To vLLM it is a pooling engine."""
    assert settings.media and model.encoder
    _check_sizes(settings.config, model.encoder)
    if not settings.media.modalities:
        raise ConfigError("An engine that encodes images needs an image limit above 0.")
    config = settings.config.updated(mxfp6=False, role=ENCODER)
    length = settings.context
    if settings.context_rule is ContextRule.UNSET:
        length = min(length, DEFAULT_CONTEXT)
    return Plan(settings, device, _plan_encoder(settings, config, model, device), length)


def _plan_encoder(
    settings: Settings, config: QaicConfig, model: ModelInfo, device: DeviceInfo
) -> ProgramPlan:
    assert settings.media
    # An encoder for pieces of one size takes one piece in a run.
    shapes = tuple(Shape(1, length) for length in settings.media.lengths or [1])
    spec = EncoderSpec("encode", shapes).with_passes(*passes_for_weights(model, Formats()))
    if precompiled := settings.precompiled.get(ENCODER):
        if precompiled.spec.task != spec.task:
            raise mismatch(precompiled, "an encoder", f"the task {precompiled.spec.task}")
        require_fit(precompiled, config, model, device)
        if precompiled.spec.shapes != shapes:
            raise mismatch(precompiled, "these sizes of image", "other sizes")
    size = replace(model.size, matmul_weights=0)
    memory = MemoryPlan.of(size, device.footprint(config.formats), device.memory(config.chips))
    warnings = warn_of_count(len(shapes), "height and width")
    return ProgramPlan(config, model, spec, memory, precompiled, warnings=warnings)


def _check_sizes(config: QaicConfig, encoder: EncoderInfo) -> None:
    keys = config.vision
    if not encoder.piece:
        if keys.encoder_ctx_len:
            raise ConfigError("The encoder takes any size: remove encoder_ctx_len.")
    elif {*keys.height, *keys.width} - {encoder.piece[-1]}:
        raise ConfigError(
            f"The encoder's size is fixed at {encoder.piece}: remove height and width."
        )
    elif keys.encoder_ctx_len not in (None, encoder.tokens_per_piece):
        raise ConfigError(f"encoder_ctx_len is fixed at {encoder.tokens_per_piece}. Remove it.")


def _encoder_config(config: QaicConfig) -> QaicConfig:
    """The encoder's settings: the decoder's, less its number formats, chips and compiler files."""
    group = config.vision.encoder_device_group
    return config.updated(
        formats=Formats(),
        compiler=config.compiler.for_role(ENCODER, config.compiler),
        num_cores=None,
        stages=1,
        mdp_load_partition_config=None,
        device_group=group,
        num_devices=max(1, len(group) // config.chips.replicas) if group else None,
    )
