"""Turn vLLM's kinds of parallelism into chips and stages, all of which one worker drives."""

import logging
from typing import TYPE_CHECKING

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.corrections import with_correction
from vllm_qaic.config.parse import with_override, with_top_key
from vllm_qaic.errors import ConfigError

if TYPE_CHECKING:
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
    chips = tensor * pipeline if tensor > 1 else given.chips.num_devices or pipeline
    stages = given.compiler.stages
    if pipeline > 1:
        _check_pipeline(pipeline, chips, given)
        stages = pipeline
    if args.enable_expert_parallel:
        stages = _stages_for_whole_experts(chips, stages, given)
    if tensor > 1 or (pipeline > 1 and not given.chips.num_devices):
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
    if given.chips.num_devices not in (None, chips):
        raise ConfigError(
            f"tensor_parallel_size x pipeline_parallel_size is {chips}, but device_group or "
            f"num_devices gives {given.chips.num_devices} device(s). Make them agree."
        )
    if chips % pipeline:
        raise ConfigError(
            f"pipeline_parallel_size={pipeline} must divide the {chips} chip(s) evenly."
        )


def _stages_for_whole_experts(chips: int, stages: int, given: QaicConfig) -> int:
    """The stages with which no expert is divided among chips.

    The compiler's own way is -mdts-mos=1, under which no card has decoded.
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
