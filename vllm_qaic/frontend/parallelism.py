"""Turn vLLM's kinds of parallelism into chips and stages, all of which one worker drives."""

import logging
from typing import TYPE_CHECKING

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.corrections import with_correction
from vllm_qaic.config.parse import with_override, with_top_key
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.models.architectures import native_config
from vllm_qaic.models.recurrent import recurrent_layers
from vllm_qaic.models.size import measure

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")


def move_to_settings(args: "EngineArgs", given: QaicConfig) -> None:
    """Move the arguments into additional_config, so that vLLM starts only one worker.

    `given` has the plugin's settings as they were before.
    """
    tensor = args.tensor_parallel_size
    pipeline = args.pipeline_parallel_size
    if pipeline < 1:
        raise ConfigError(f"pipeline_parallel_size is {pipeline}, but must be 1 or more.")
    # As without a pipeline, a tensor_parallel_size of 1 leaves the chips to the other settings.
    chips = tensor * pipeline if tensor > 1 else given.num_devices or pipeline
    stages = given.compiler.stages
    if pipeline > 1:
        _check_pipeline(pipeline, chips, given)
        stages = pipeline
    if args.enable_expert_parallel:
        stages = _stages_for_whole_experts(chips, stages, given)
    if tensor > 1 or (pipeline > 1 and not given.num_devices):
        args.additional_config = with_top_key(args.additional_config, "tensor_parallel_size", chips)
    if stages != given.compiler.stages:
        args.additional_config = with_override(args.additional_config, "stages", stages)
    args.tensor_parallel_size = min(tensor, 1)
    args.pipeline_parallel_size = 1
    args.enable_expert_parallel = False


def _check_pipeline(pipeline: int, chips: int, given: QaicConfig) -> None:
    if given.compiler.stages not in (1, pipeline):
        raise ConfigError(
            f"pipeline_parallel_size={pipeline} and stages={given.compiler.stages} are one "
            "setting and disagree. Keep one."
        )
    if given.compiler.mdp_load_partition_config:
        raise ConfigError(
            "pipeline_parallel_size and mdp_load_partition_config both set the stages. Keep one."
        )
    if given.num_devices not in (None, chips):
        raise ConfigError(
            f"tensor_parallel_size x pipeline_parallel_size is {chips}, but device_group or "
            f"num_devices gives {given.num_devices} device(s). Make them agree."
        )
    if chips % pipeline:
        raise ConfigError(
            f"pipeline_parallel_size={pipeline} must divide the {chips} chip(s) evenly."
        )


def _stages_for_whole_experts(chips: int, stages: int, given: QaicConfig) -> int:
    """The stages with which no expert is divided among chips.

    The compiler's own way, -mdts-mos=1, has lost the KV cache on a card, so only a user sets it.
    """
    options = given.compiler
    if options.mdts_mos == 1 or (chips == stages and not options.mdp_load_partition_config):
        return stages
    if stages > 1 or options.mdp_load_partition_config:
        error = ConfigError(
            "enable_expert_parallel keeps experts whole by giving each chip a stage of its own. "
            "Remove it, or else pipeline_parallel_size, stages and mdp_load_partition_config."
        )
        raise with_correction(error, enable_expert_parallel=None)
    logger.warning(
        "enable_expert_parallel makes a pipeline of %d stages, so that each expert is whole on "
        "one chip. A lone request then uses one chip at a time: compare with `vllm-qaic plan`.",
        chips,
    )
    return chips


def check_model_divides(model: "ModelConfig", config: QaicConfig) -> None:
    """Raise unless the model has the layers for its stages, and any experts that were asked for."""
    options = config.compiler
    is_cut = options.stages > 1 and not (options.mdp_load_partition_config or config.qpc_path)
    if not (is_cut or config.expert_parallel):
        return
    setting = "pipeline_parallel_size (or stages)"
    if config.expert_parallel:
        setting = "enable_expert_parallel"
    if model.runner_type == "pooling":
        # An engine that only encodes images may share its settings with the decoder's.
        if config.expert_parallel or not model.is_multimodal_model:
            raise UnsupportedError(f"{setting} is for a model that generates: leave it unset.")
        return
    size = measure(model.hf_config)
    if config.expert_parallel and not size.experts:
        error = ConfigError(
            "enable_expert_parallel is set, but the model has no experts. Remove it."
        )
        raise with_correction(error, enable_expert_parallel=None)
    layers = size.layers or recurrent_layers(native_config(model.hf_config))
    if is_cut and options.stages > layers:
        raise ConfigError(
            f"{setting} gives {options.stages} stages, and the model has {layers} layer(s) "
            f"with {'attention' if size.layers else 'a recurrence'}. Use fewer."
        )
