"""Speculative decoding's settings: those that are refused, and those that must give way."""

import dataclasses
import logging
from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.program.precompiled import mismatch

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

MAX_DRAFTS = 64
HEAD_METHODS = ("eagle3", "eagle", "mtp")
_SUFFIX_KEYS = ("max_tree_depth", "max_cached_requests", "max_spec_factor", "min_token_prob")
_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "suffix": tuple(f"suffix_decoding_{key}" for key in _SUFFIX_KEYS),
    **dict.fromkeys(
        ("draft_model", "eagle3", "eagle"),
        ("revision", "code_revision", "quantization", "kv_cache_dtype"),
    ),
    "mtp": ("quantization", "kv_cache_dtype"),
}
_COMMON_KEYS = (
    "synthetic_acceptance_rates",
    "synthetic_acceptance_length",
    "num_speculative_tokens_per_batch_size",
)
# Keys that are honoured with these values only.
_CHOICES = {
    "draft_sample_method": ("greedy", "probabilistic"),
    "rejection_sample_method": ("standard", "synthetic"),
    "draft_tensor_parallel_size": (1,),
}


def check_speculation(args: "EngineArgs") -> None:
    """Refuse unsupported speculative settings, before vLLM has fetched any draft model.

    It also switches off async scheduling in `args`, unless a head drafts.
    """
    flags = dict(method="spec_method", model="spec_model", num_speculative_tokens="spec_tokens")
    given = {key: getattr(args, flag, None) for key, flag in flags.items()}
    given |= args.speculative_config or {}
    given = {key: value for key, value in given.items() if value is not None}
    if not given:
        return
    method = given.get("method") or ("ngram" if given.get("model") == "ngram" else "draft_model")
    # vLLM has older names for each family's MTP.
    method = "mtp" if str(method).endswith("_mtp") else method
    require_supported_method(method)
    taken = (*flags, *_KEYS[method], *_COMMON_KEYS)
    for key, value in given.items():
        if key not in taken and value and value not in _CHOICES.get(key, ()):
            raise UnsupportedError(
                f"speculative_config has {key}={value!r}, which vllm-qaic's {method} does not "
                f"support. It takes {', '.join(map(str, _CHOICES.get(key, taken)))}."
            )
    if given.get("draft_sample_method") == "probabilistic" and method in ("ngram", "suffix"):
        raise UnsupportedError(
            f"draft_sample_method='probabilistic' needs a draft model: {method} has no "
            "probabilities to sample from."
        )
    if given.get("rejection_sample_method") == "synthetic":
        logger.warning(
            "rejection_sample_method='synthetic' accepts drafts at random, so the output is not "
            "the model's. Use it only to measure speed."
        )
    if method == "draft_model" and "model" not in given:
        raise ConfigError("speculative_config needs a method, or the draft's name in `model`.")
    if method.startswith("eagle") and "model" not in given:
        raise ConfigError(f"speculative_config needs the name of the {method} head in `model`.")
    if method in HEAD_METHODS:
        return
    if args.async_scheduling is not False:
        logger.info(
            "async_scheduling is off: each step's drafts follow from the last one's tokens."
        )
    args.async_scheduling = False


def require_supported_method(method: str) -> None:
    """Raise unless the plugin implements this speculative method."""
    if method not in _KEYS:
        raise UnsupportedError(
            f"The speculative method {method!r} is not supported. Use one of {', '.join(_KEYS)}."
        )


def as_target(config: QaicConfig) -> QaicConfig:
    """The settings without what the vendor's tools never compile beside speculation."""
    notes = list(config.notes)
    if config.ccl_enabled or config.prefill_contexts or config.decode_contexts:
        notes.append("compute context lengths are off: a card does not take them with speculation")
    if config.include_sampler:
        notes.append("aic_include_sampler is off: a card does not take it with speculation")
    return dataclasses.replace(
        without_sampler(config),
        ccl_enabled=False,
        prefill_contexts=(),
        decode_contexts=(),
        notes=tuple(notes),
    )


def without_sampler(config: QaicConfig) -> QaicConfig:
    """The settings with the device's sampler switched off."""
    return dataclasses.replace(
        config,
        include_sampler=False,
        guided_sampler=False,
        max_top_k=None,
        sample_without_top_k=False,
    )


def check_draft_count(drafts: int, chunk: int, is_hybrid: bool) -> None:
    """Raise unless one run of at most `chunk` tokens can verify so many drafts."""
    most = min(MAX_DRAFTS, (chunk - 1) // (2 if is_hybrid else 1))
    if drafts > most:
        raise ConfigError(
            f"num_speculative_tokens={drafts} is above {most}. It must be below the prefill chunk "
            f"of {chunk}, or half that for a hybrid, and at most {MAX_DRAFTS}."
        )


def draft_count(vllm_config: "VllmConfig") -> int:
    """The engine's `num_speculative_tokens`, or 0 with no speculation."""
    speculation = vllm_config.speculative_config
    return speculation.num_speculative_tokens if speculation else 0


def check_precompiled_drafts(
    vllm_config: "VllmConfig", config: QaicConfig, spec: ProgramSpec, is_hybrid: bool
) -> None:
    """Raise unless the program in qpc_path has a shape that verifies the engine's drafts."""
    drafts = draft_count(vllm_config)
    longest = drafts * (2 if is_hybrid else 1)
    if drafts and is_hybrid and names.IS_DRAFT not in dict(spec.token_inputs):
        raise mismatch(config, "speculative_config", "a recurrent state that would take in drafts")
    if drafts and not any(s.num_logits > longest and not s.context for s in spec.shapes):
        raise mismatch(config, f"num_speculative_tokens={drafts}", "no shape to verify them")
    if spec.rings and 2 * drafts > spec.rings.longest_row:
        raise mismatch(config, f"num_speculative_tokens={drafts}", "rings with no room for them")
