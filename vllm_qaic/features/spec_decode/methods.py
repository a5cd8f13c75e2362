"""The methods of speculation. A new one is a row here, and a module with its proposer."""

import enum
from typing import NamedTuple

from vllm_qaic.errors import UnsupportedError


class Draft(enum.Enum):
    """The program that a method drafts with."""

    # It looks its drafts up.
    NONE = enum.auto()
    MODEL = enum.auto()
    # It reads the target's hidden states, and its KV is cached and copied with the target's.
    HEAD = enum.auto()


class Method(NamedTuple):
    """One method of speculation."""

    name: str
    draft: Draft
    # The module of this package whose `start` makes its proposer.
    module: str
    # The keys of speculative_config that it takes, beside those that all methods take.
    keys: tuple[str, ...]
    # Whether `model` must name the weights that it drafts with.
    needs_model: bool = False
    # Whether the host gets logits to sample its drafts from.
    can_sample: bool = True

    @property
    def allows_async(self) -> bool:
        """Whether vLLM lets it run with async scheduling."""
        return self.draft is Draft.HEAD

    def require_sampling(self) -> None:
        """Raise an UnsupportedError unless it takes draft_sample_method="probabilistic"."""
        if not self.can_sample:
            raise UnsupportedError(
                "draft_sample_method='probabilistic' needs a draft model, EAGLE or MTP: "
                f"{self.name} gives the host no probabilities to sample from."
            )


_FORMATS = ("quantization", "kv_cache_dtype")
_CHECKPOINT = ("revision", "code_revision", *_FORMATS)
_SUFFIX = ("max_tree_depth", "max_cached_requests", "max_spec_factor", "min_token_prob")
METHODS = (
    Method(
        "ngram", Draft.NONE, "ngram", ("prompt_lookup_min", "prompt_lookup_max"), can_sample=False
    ),
    Method(
        "suffix",
        Draft.NONE,
        "suffix",
        tuple(f"suffix_decoding_{key}" for key in _SUFFIX),
        can_sample=False,
    ),
    Method("draft_model", Draft.MODEL, "draft_model", _CHECKPOINT, needs_model=True),
    Method("eagle3", Draft.HEAD, "head_proposer", _CHECKPOINT, needs_model=True),
    Method("eagle", Draft.HEAD, "head_proposer", _CHECKPOINT, needs_model=True),
    Method("mtp", Draft.HEAD, "head_proposer", _FORMATS),
    *(
        Method(name, Draft.HEAD, "block_proposer", _CHECKPOINT, needs_model=True, can_sample=False)
        for name in ("dflash", "dspark")
    ),
)


def method_named(name: str) -> Method:
    """The row of a method. Raises an UnsupportedError if there is none."""
    for method in METHODS:
        if method.name == name:
            return method
    names = ", ".join(method.name for method in METHODS)
    raise UnsupportedError(f"The speculative method {name!r} is not supported. Use one of {names}.")
