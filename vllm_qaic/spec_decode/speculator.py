"""Between steps: ask the drafter for the tokens that the next step will verify."""

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.v1.outputs import DraftTokenIds

from vllm_qaic.backends.protocol import Device
from vllm_qaic.batching.request import Request
from vllm_qaic.spec_decode.draft_model import ModelDrafter
from vllm_qaic.spec_decode.ngram import NgramDrafter
from vllm_qaic.spec_decode.proposer import Drafter
from vllm_qaic.spec_decode.suffix import SuffixDrafter


class Drafting:
    def __init__(self, settings: Any, draft_device: Device | None, context: int) -> None:
        """`settings` is vLLM's SpeculativeConfig."""
        self._drafter = ModelDrafter(draft_device) if draft_device else _lookup_drafter(settings)
        self._count, self._context = settings.num_speculative_tokens, context

    def propose(self, requests: Sequence[Request]) -> DraftTokenIds:
        # A run gives one token more than it accepts, and none may be past the request's end.
        ends = (min(self._context, request.most_tokens) for request in requests)
        room = (end - len(request) - 1 for end, request in zip(ends, requests, strict=True))
        drafts = self._drafter.propose(requests, [max(0, min(self._count, n)) for n in room])
        return DraftTokenIds([request.id for request in requests], drafts)

    def forget(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._drafter.forget(request_id)


def _lookup_drafter(settings: Any) -> Drafter:
    if settings.method == "ngram":
        return NgramDrafter(settings.prompt_lookup_min, settings.prompt_lookup_max)
    return SuffixDrafter(
        settings.suffix_decoding_max_tree_depth,
        settings.suffix_decoding_max_cached_requests,
        settings.suffix_decoding_max_spec_factor,
        settings.suffix_decoding_min_token_prob,
    )
