"""The requests that the runner knows, and the slots that they hold."""

import heapq
from typing import TYPE_CHECKING

from vllm_qaic.sampling import SamplingState

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput


class Request:
    def __init__(self, data: "NewRequestData") -> None:
        self.id: str = data.req_id
        self.prompt: list[int] = data.prompt_token_ids
        self.sampling = SamplingState(data.sampling_params, self.prompt)
        # How many tokens the slot holds. The scheduler's count is the truth.
        self.computed = 0

    def __len__(self) -> int:
        return len(self.prompt) + len(self.sampling.output_token_ids)

    def tokens(self, start: int, stop: int) -> list[int]:
        skip = len(self.prompt)
        output = self.sampling.output_token_ids[max(0, start - skip) : max(0, stop - skip)]
        return self.prompt[start:stop] + output


class RequestTable:
    """A running request keeps one slot. A preempted one gives it up, and keeps its tokens."""

    def __init__(self, slots: int) -> None:
        self._requests: dict[str, Request] = {}
        self._slots: dict[str, int] = {}
        # Lowest first, which keeps the live slots close together.
        self._free = list(range(slots))

    def __getitem__(self, request_id: str) -> Request:
        return self._requests[request_id]

    def slot_of(self, request: Request) -> int:
        if request.id not in self._slots:
            self._slots[request.id] = heapq.heappop(self._free)
        return self._slots[request.id]

    def update(self, step: "SchedulerOutput") -> None:
        for request_id in step.finished_req_ids:
            self._requests.pop(request_id, None)
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            if request_id in self._slots:
                heapq.heappush(self._free, self._slots.pop(request_id))

        # A resumed request may come back in either list.
        for data in step.scheduled_new_reqs:
            if data.req_id not in self._requests:
                self._requests[data.req_id] = Request(data)
            self[data.req_id].computed = data.num_computed_tokens
        cached = step.scheduled_cached_reqs
        for request_id, computed in zip(cached.req_ids, cached.num_computed_tokens, strict=True):
            self[request_id].computed = computed
