"""Between steps, ask the proposer for the tokens that the next step will verify."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from vllm.v1.outputs import DraftTokenIds

from vllm_qaic.backends.protocol import Device, Shape
from vllm_qaic.batching.protocols import InputProvider
from vllm_qaic.batching.request import Request
from vllm_qaic.sampling import Sampler
from vllm_qaic.spec_decode.draft_model import DraftModelProposer, greedy_draft
from vllm_qaic.spec_decode.ngram import NgramProposer
from vllm_qaic.spec_decode.proposer import Proposer
from vllm_qaic.spec_decode.rejection_sampler import RejectionSampler
from vllm_qaic.spec_decode.suffix import SuffixProposer

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig
    from vllm.v1.core.sched.output import SchedulerOutput


class Speculator(InputProvider):
    """Asks the engine's proposer for drafts, within what each request has room for."""

    def __init__(
        self,
        settings: "SpeculativeConfig",
        draft_device: Device | None,
        draft_shapes: Mapping[Shape, float],
        context: int,
        sampler: Sampler,
    ) -> None:
        self.rejection_sampler = RejectionSampler(sampler, settings.synthetic_acceptance_rates)
        samples_drafts = settings.draft_sample_method == "probabilistic"
        choose = self.rejection_sampler.sample_draft if samples_drafts else greedy_draft
        self._proposer = (
            DraftModelProposer(draft_device, draft_shapes, choose)
            if draft_device
            else _lookup_proposer(settings)
        )
        self._count = settings.num_speculative_tokens
        self._context = context

    def propose(self, requests: Sequence[Request]) -> DraftTokenIds:
        """The drafts of these requests, in the form that vLLM's scheduler reads."""
        drafts = self._proposer.propose(requests, list(map(self._limit, requests)))
        return DraftTokenIds([request.id for request in requests], drafts)

    def update(self, scheduled: "SchedulerOutput", requests: Mapping[str, Request]) -> None:
        """Tell the proposer which requests have ended."""
        for request_id in scheduled.finished_req_ids:
            self._proposer.forget(request_id)
            self.rejection_sampler.forget(request_id)

    def _limit(self, request: Request) -> int:
        # A run gives one token more than it accepts, and none may be past the request's end.
        room = min(self._context, request.max_len) - len(request) - 1
        return max(0, min(self._count, room))


def _lookup_proposer(settings: "SpeculativeConfig") -> Proposer:
    if settings.method == "ngram":
        return NgramProposer(settings.prompt_lookup_min, settings.prompt_lookup_max)
    return SuffixProposer(
        settings.suffix_decoding_max_tree_depth,
        settings.suffix_decoding_max_cached_requests,
        settings.suffix_decoding_max_spec_factor,
        settings.suffix_decoding_min_token_prob,
    )
