"""Check speculative_config, before vLLM has fetched any draft model."""

import logging
from typing import TYPE_CHECKING

from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.spec_decode.methods import method_named

if TYPE_CHECKING:
    from vllm import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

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
    """Refuse what the method does not support, and switch off async scheduling if it must be."""
    flags = dict(method="spec_method", model="spec_model", num_speculative_tokens="spec_tokens")
    given = {key: getattr(args, flag, None) for key, flag in flags.items()}
    given |= args.speculative_config or {}
    given = {key: value for key, value in given.items() if value is not None}
    if not given:
        return
    method = given.get("method") or ("ngram" if given.get("model") == "ngram" else "draft_model")
    # vLLM has older names for each family's MTP.
    method = "mtp" if str(method).endswith("_mtp") else method
    row = method_named(method)
    taken = (*flags, *row.keys, *_COMMON_KEYS)
    for key, value in given.items():
        if key not in taken and value and value not in _CHOICES.get(key, ()):
            raise UnsupportedError(
                f"speculative_config has {key}={value!r}, which vllm-qaic's {method} does not "
                f"support. It takes {', '.join(map(str, _CHOICES.get(key, taken)))}."
            )
    if given.get("draft_sample_method") == "probabilistic":
        row.require_sampling()
    if given.get("rejection_sample_method") == "synthetic":
        logger.warning(
            "rejection_sample_method='synthetic' accepts drafts at random, so the output is not "
            "the model's. Use it only to measure speed."
        )
    if row.needs_model and "model" not in given:
        raise ConfigError(f"speculative_config needs a method, or for {method} a name in `model`.")
    if row.allows_async:
        return
    if args.async_scheduling is not False:
        logger.info(
            "async_scheduling is off: each step's drafts follow from the last one's tokens."
        )
    args.async_scheduling = False
