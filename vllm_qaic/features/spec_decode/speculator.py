"""Ask the proposer for the tokens that the next step will verify."""

import random
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from vllm.v1.outputs import DraftTokenIds

from vllm_qaic.compat import report_unused_drafts
from vllm_qaic.features.spec_decode.back_off import BackOff
from vllm_qaic.features.spec_decode.methods import Draft
from vllm_qaic.features.spec_decode.proposer import Proposer
from vllm_qaic.features.spec_decode.rejection_sampler import RejectionSampler
from vllm_qaic.graph import names
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.runtime.batching.protocols import InputProvider
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import RequestRow

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput


class Speculator(InputProvider):
    """Asks the engine's proposer for drafts, within what each request has room for.

    With async scheduling, vLLM schedules a step before it knows the last one's tokens. It leaves
    room for every draft, and the rows get theirs just before they run.
    """

    def __init__(
        self,
        vllm_config: "VllmConfig",
        spec: ProgramSpec,
        proposer: Proposer,
        rejection_sampler: RejectionSampler,
        back_off: BackOff | None,
    ) -> None:
        self.rejection_sampler = rejection_sampler
        self._proposer = proposer
        self._back_off = back_off
        self._is_lookup = vllm_config.qaic_plan.settings.draft is Draft.NONE
        self._is_async = vllm_config.scheduler_config.async_scheduling
        self._most = self._count = vllm_config.speculative_config.num_speculative_tokens
        # A producer's head only fills its KV cache, for the consumer's.
        self._only_prefills = vllm_config.qaic_plan.main.config.shapes.prefill_only
        self._context = vllm_config.qaic_plan.max_model_len
        self._simulated_acceptance_rate = (
            vllm_config.qaic_plan.main.config.speculation.acceptance_rate
        )
        self._random = random.Random(vllm_config.model_config.seed)
        self._is_hybrid = spec.input(names.IS_DRAFT) is not None
        # By request: how many tokens a hybrid's recurrent state has taken in.
        self._committed: dict[str, int] = {}
        # The drafts of the step under way, with async scheduling.
        self._given: dict[str, list[int]] = {}

    def take_drafts(self, decoding: Sequence[Request]) -> DraftTokenIds:
        """The drafts that vLLM's scheduler asks for, given the requests that have just drawn."""
        if self._is_async:
            return DraftTokenIds(list(self._given), list(map(list, self._given.values())))
        drafts = self._propose(decoding, [self._count] * len(decoding))
        return DraftTokenIds([request.id for request in decoding], drafts)

    def update(self, scheduled: "SchedulerOutput", requests: Mapping[str, Request]) -> None:
        """Forget the requests that have ended, and take vLLM's own limit for this batch size."""
        self._scheduled = scheduled
        self._given = {}
        if scheduled.num_scheduled_tokens:
            self._count = getattr(scheduled, "num_spec_tokens_to_schedule", self._most)
        for request_id in scheduled.finished_req_ids:
            self._committed.pop(request_id, None)
            self._proposer.forget(request_id)
            self.rejection_sampler.forget(request_id)
            if self._back_off:
                self._back_off.forget(request_id)

    def prepare(self, rows: Sequence[RequestRow]) -> None:
        """Settle where each row starts, and give it its drafts if the scheduler has none."""
        running = [row for row in rows if row.request.slot is not None]
        for row in running:
            # The scheduler may have counted on drafts that were rejected since.
            rejected = max(0, row.scheduled_stop - len(row.request))
            row.start -= rejected
            row.scheduled_stop -= rejected
            if self._is_hybrid:
                row.replayed = max(0, row.start - self._committed[row.request.id])
                row.start -= row.replayed
        if self._is_async:
            self._fill_in_drafts([row for row in running if row.draft_token_ids])

    def fill(self, row: RequestRow) -> None:
        """Tell a hybrid which tokens are drafts."""
        if self._is_hybrid:
            self._committed[row.request.id] = row.stop - row.drafts
            is_draft = np.arange(len(row.tokens)) >= len(row.tokens) - row.drafts
            row.per_token[names.IS_DRAFT] = is_draft[:, None]

    def observe(self, rows: Sequence[RequestRow]) -> None:
        """Let the proposer follow the step."""
        self._proposer.observe(rows)

    def _fill_in_drafts(self, rows: Sequence[RequestRow]) -> None:
        scheduled = self._scheduled
        # vLLM makes a grammar's masks for drafts only in a step for which it has waited.
        has_masks = scheduled.pending_structured_output_tokens
        room = [
            len(row.draft_token_ids) * (has_masks or not row.request.sampling.has_grammar)
            for row in rows
        ]
        unused = {}
        for row, drafts in zip(rows, self._propose([r.request for r in rows], room), strict=True):
            spare = len(row.draft_token_ids) - len(drafts)
            row.draft_token_ids = [*drafts, *[-1] * spare]
            self._given[row.request.id] = drafts
            unused[row.request.id] = spare
        report_unused_drafts(scheduled, unused)

    def _propose(self, requests: Sequence[Request], most: Sequence[int]) -> list[list[int]]:
        if self._only_prefills:
            return [[] for _ in requests]
        # A run gives one token more than it accepts, and none may be past the request's end.
        room = (min(self._context, request.max_len) - len(request) - 1 for request in requests)
        limits = [max(0, min(pair)) for pair in zip(most, room, strict=True)]
        back_off = self._back_off
        if back_off and not self._is_lookup:
            limits = back_off.choose(requests, limits, list(map(self._proposer.backlog, requests)))
            if not any(limits):
                return [[] for _ in requests]
        drafts = self._proposer.propose(requests, limits)
        if self._simulated_acceptance_rate is not None:
            drafts = list(map(self._simulated_drafts, requests, drafts))
        if back_off is None:
            return drafts
        if self._is_lookup:
            limits = back_off.choose(requests, list(map(len, drafts)), [0] * len(requests))
        for request, own in zip(requests, drafts, strict=True):
            back_off.note(request, own)
        return [own[:limit] for own, limit in zip(drafts, limits, strict=True)]

    def _simulated_drafts(self, request: Request, drafts: list[int]) -> list[int]:
        """As many drafts, each right at the set rate. The timed back end repeats one token."""
        (right,) = request.tokens(len(request) - 1, len(request))
        return [right ^ (self._random.random() >= self._simulated_acceptance_rate) for _ in drafts]
