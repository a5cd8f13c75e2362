"""The requests that the runner knows, kept in step with vLLM's scheduler."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm_qaic.batching.prompt_logprobs import PromptScores
from vllm_qaic.compat import resent_media
from vllm_qaic.frontend.requests import ADAPTER_ARGUMENT
from vllm_qaic.kv_cache.slots import Slots
from vllm_qaic.sampling import SamplingState

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput


class Request:
    def __init__(self, data: "NewRequestData") -> None:
        params = self._params = data.sampling_params
        self.id: str = data.req_id
        self.prompt: list[int] = list(data.prompt_token_ids)
        self.most_tokens: int = len(self.prompt) + params.max_tokens
        self.adapter: str | None = (params.extra_args or {}).get(ADAPTER_ARGUMENT)
        self.salt = hash(self.adapter)
        # Its images or its speech.
        self.features: list[Any] = list(data.mm_features)
        self.rope_offsets: np.ndarray | None = None
        self.sampling = SamplingState(params, self.prompt)
        self.prompt_scores: PromptScores | None = None
        self.prompt_scores_due = params.prompt_logprobs is not None
        if self.prompt_scores_due:
            self.prompt_scores = PromptScores(self.prompt, params.prompt_logprobs)
        # The scheduler's view: how many tokens have their KV, and in which blocks.
        self.computed = 0
        self.blocks: list[int] = []
        self.slot: int | None = None
        # Set until its state is on the way to a consumer.
        self.save_key: str | None = None

    def __len__(self) -> int:
        return len(self.prompt) + len(self.sampling.output_token_ids)

    @property
    def is_prefilling(self) -> bool:
        """Its next tokens are known, whatever the last step draws."""
        return self.slot is not None and self.computed < len(self.prompt)

    def tokens(self, start: int, stop: int) -> list[int]:
        skip = len(self.prompt)
        output = self.sampling.output_token_ids[max(0, start - skip) : max(0, stop - skip)]
        return self.prompt[start:stop] + output

    def content(self, start: int, stop: int) -> list[Hashable]:
        """The tokens, and the images for which some of them stand."""
        spans = ((feature.identifier, feature.mm_position) for feature in self.features)
        images = [name for name, span in spans if start - span.length < span.offset < stop]
        return [*self.tokens(start, stop), *images]

    def resume_from(self, token_ids: Sequence[int]) -> None:
        """The scheduler's tokens win: it may have dropped one that was sampled here."""
        output = list(token_ids[len(self.prompt) :])
        # The prompt's logprobs travel with the first token, and are dropped with it.
        self.prompt_scores_due = self.prompt_scores is not None and not output
        if output != self.sampling.output_token_ids:
            # A sampling state can only grow.
            self.sampling = SamplingState(self._params, self.prompt)
            self.sampling.output_token_ids += output


class RequestTable:
    """A running request keeps one slot. A preempted one gives it up, and keeps its tokens."""

    def __init__(self, slots: Slots) -> None:
        self._requests: dict[str, Request] = {}
        self.slots = slots

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def __getitem__(self, request_id: str) -> Request:
        return self._requests[request_id]

    def update(self, step: "SchedulerOutput") -> None:
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            request = self._requests.get(request_id)
            if request is not None and request.slot is not None:
                self.slots.release(request.slot)
                request.slot, request.blocks = None, []
        for request_id in step.finished_req_ids:
            self._requests.pop(request_id, None)

        # A resumed request may come back in either list, with all its blocks.
        for data in step.scheduled_new_reqs:
            if data.req_id not in self._requests:
                self._requests[data.req_id] = Request(data)
            self._requests[data.req_id].features = list(data.mm_features)
            self._advance(data.req_id, data.num_computed_tokens, data.block_ids)
        for request_id, index, item in resent_media(step):
            features = self._requests[request_id].features
            features[index] = dataclasses.replace(features[index], data=item)
        cached = step.scheduled_cached_reqs
        for news in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            self._advance(*news)

    def _advance(self, request_id: str, computed: int, new_blocks: tuple[list[int]] | None) -> None:
        request = self._requests[request_id]
        request.computed = computed
        if new_blocks:
            request.blocks += new_blocks[0]
