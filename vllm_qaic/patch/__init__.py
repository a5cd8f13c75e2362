"""The changes that vLLM needs to run with no torch accelerator. Importing this applies them.

It runs in every process, so a patch imports the code that does its work only when called.
"""

from vllm_qaic.patch import (
    patch_beam_search,
    patch_block_drafts,
    patch_block_table,
    patch_choices,
    patch_damaged_tensors,
    patch_embeddings_only,
    patch_engine_args,
    patch_failed_requests,
    patch_guidance,
    patch_health,
    patch_hub_token,
    patch_huge_images,
    patch_input_processor,
    patch_kv_cache_dtype,
    patch_late_interaction,
    patch_lora_calls,
    patch_lora_routes,
    patch_media_inputs,
    patch_mem_utils,
    patch_model_config,
    patch_model_files,
    patch_model_modules,
    patch_other_servers,
    patch_parallel_state,
    patch_pooling_errors,
    patch_pooling_tasks,
    patch_pooling_texts,
    patch_rejection_sampler,
    patch_request_bodies,
    patch_request_errors,
    patch_round_trip,
    patch_shutdown,
    patch_speech_beams,
    patch_suffix_decoding,
    patch_tool_use,
    patch_transcription,
    patch_usage_errors,
    patch_video_loader,
    patch_video_template,
    patch_whole_requests,
)
from vllm_qaic.patch.base import STATES, PatchState

__all__ = ["PatchState", "states"]

PATCHES = (
    patch_parallel_state.PATCH,
    patch_block_table.PATCH,
    patch_rejection_sampler.PATCH,
    patch_mem_utils.PATCH,
    patch_kv_cache_dtype.PATCH,
    patch_engine_args.PATCH,
    patch_round_trip.PATCH,
    patch_usage_errors.PATCH,
    patch_input_processor.PATCH,
    patch_media_inputs.PATCH,
    patch_whole_requests.PATCH,
    patch_model_config.PATCH,
    patch_model_files.PATCH,
    patch_hub_token.PATCH,
    patch_model_modules.PATCH,
    patch_video_loader.PATCH,
    patch_video_template.PATCH,
    patch_health.PATCH,
    patch_shutdown.PATCH,
    patch_lora_calls.PATCH,
    patch_lora_routes.PATCH,
    patch_late_interaction.PATCH,
    patch_pooling_errors.PATCH,
    patch_pooling_tasks.PATCH,
    patch_pooling_texts.PATCH,
    patch_suffix_decoding.PATCH,
    patch_block_drafts.PATCH,
    patch_beam_search.PATCH,
    patch_request_bodies.PATCH,
    patch_other_servers.PATCH,
    patch_tool_use.PATCH,
    patch_request_errors.PATCH,
    patch_failed_requests.PATCH,
    patch_choices.PATCH,
    patch_guidance.PATCH,
    patch_transcription.PATCH,
    patch_speech_beams.PATCH,
    patch_huge_images.PATCH,
    patch_damaged_tensors.PATCH,
    patch_embeddings_only.PATCH,
)
STATES.extend((patch, patch.apply()) for patch in PATCHES)


def states() -> tuple[PatchState, ...]:
    """Each patch's name, whether it is in force in this process, and why."""
    return tuple(state for _, state in STATES)
