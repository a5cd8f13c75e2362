"""The requests that the runner knows, kept in step with vLLM's scheduler."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from vllm_qaic.runtime.batching.prompt_logprobs import PromptLogprobs
from vllm_qaic.runtime.sampling import SamplingState

if TYPE_CHECKING:
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput


class Request:
    """A request's tokens and settings, and where its state is."""

    def __init__(self, data: "NewRequestData") -> None:
        params = data.sampling_params
        self.params = params
        self.id: str = data.req_id
        # [tokens, hidden size], if the prompt came as embeddings. A token's row is infinite.
        self.embeds = None if data.prompt_embeds is None else data.prompt_embeds.numpy()
        self.is_embedded = np.isfinite(() if self.embeds is None else self.embeds[:, 0])
        ids = data.prompt_token_ids
        self.given_token_ids: list[int] | None = None if ids is None else list(ids)
        self.prompt = self.given_token_ids or [0] * len(self.is_embedded)
        self.max_len: int = len(self.prompt) + params.max_tokens
        # A hash of whatever its KV cache depends on, apart from its tokens and features.
        self.salt = 0
        # Its images or its speech.
        self.features: list[MultiModalFeatureSpec] = list(data.mm_features)
        self.sampling = self._new_state()
        self.prompt_logprobs: PromptLogprobs | None = None
        if params.prompt_logprobs is not None:
            self.prompt_logprobs = PromptLogprobs(self.prompt, params.prompt_logprobs)
        # The same, until they are sent to the scheduler.
        self.pending_prompt_logprobs = self.prompt_logprobs
        # The scheduler's view: how many tokens have their KV, and in which blocks.
        self.computed = 0
        self.blocks: list[int] = []
        self.slot: int | None = None
        # Why it cannot be served. The runner then runs it no more, and tells the scheduler.
        self.error: str | None = None

    def __len__(self) -> int:
        return len(self.prompt) + len(self.sampling.output_token_ids)

    @property
    def is_prefilling(self) -> bool:
        """Whether it is within its prompt, and needs nothing of another request's step."""
        has_new_hit = self.slot is None and self.computed > 0
        return self.computed < len(self.prompt) and not has_new_hit

    def tokens(self, start: int, stop: int) -> list[int]:
        """The token ids at these positions of the prompt and the output together."""
        skip = len(self.prompt)
        output = self.sampling.output_token_ids[max(0, start - skip) : max(0, stop - skip)]
        return self.prompt[start:stop] + output

    def content(self, start: int, stop: int) -> list[Hashable]:
        """What the KV at these positions depends on: tokens, images' ids and embeddings."""
        spans = ((feature.identifier, feature.mm_position) for feature in self.features)
        images = [name for name, span in spans if start - span.length < span.offset < stop]
        vectors = [] if self.embeds is None else [self.embeds[start:stop].tobytes()]
        return [*self.tokens(start, stop), *images, *vectors]

    def resume_from(self, token_ids: Sequence[int]) -> None:
        """Take the scheduler's tokens, which may lack one that was sampled here."""
        output = list(token_ids[len(self.prompt) :])
        # The prompt's logprobs travel with the first token, and are dropped with it.
        self.pending_prompt_logprobs = None if output else self.prompt_logprobs
        if output != self.sampling.output_token_ids:
            # A sampling state can only grow.
            self.sampling = self._new_state()
            self.sampling.output_token_ids += output

    def _new_state(self) -> SamplingState:
        if self.embeds is None:
            return SamplingState(self.params, self.prompt)
        # A penalty counts only real tokens.
        return SamplingState(self.params, [*itertools.compress(self.prompt, ~self.is_embedded)])


class RequestTable(dict[str, Request]):
    """The requests by id. A preempted one gives up its slot, but not its tokens."""

    def follow(self, step: "SchedulerOutput", release: Callable[[int], None]) -> None:
        """Add, advance and remove requests as the scheduler has, and release their slots."""
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            request = self.get(request_id)
            if request is not None and request.slot is not None:
                release(request.slot)
                request.slot = None
                request.blocks = []
        for request_id in step.finished_req_ids:
            self.pop(request_id, None)

        # A resumed request may come back in either list, with all its blocks.
        for data in step.scheduled_new_reqs:
            if data.req_id not in self:
                self[data.req_id] = Request(data)
            self._advance(data.req_id, data.num_computed_tokens, data.block_ids)
        cached = step.scheduled_cached_reqs
        for progress in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            self._advance(*progress)

    def _advance(self, request_id: str, computed: int, new_blocks: tuple[list[int]] | None) -> None:
        request = self[request_id]
        request.computed = computed
        if new_blocks:
            request.blocks += new_blocks[0]
