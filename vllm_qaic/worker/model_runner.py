"""One step of generation: update the requests, plan the runs, run the device, sample."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from vllm_qaic.backends.protocol import Device
from vllm_qaic.sampling import Sampler
from vllm_qaic.sampling.grammar import apply_bitmask
from vllm_qaic.worker.batching import Row, plan_runs
from vllm_qaic.worker.outputs import step_output
from vllm_qaic.worker.requests import Request, RequestTable
from vllm_qaic.worker.slots import Slots
from vllm_qaic.worker.timeline import Timeline

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput


class _Entry(NamedTuple):
    """One request's share of a step."""

    request: Request
    row: Row
    logits: list[np.ndarray]


class ModelRunner:
    def __init__(self, device: Device, sampler: Sampler, slots: Slots, timeline: Timeline) -> None:
        self._device = device
        self._sampler = sampler
        self._slots = slots
        self._timeline = timeline
        self._requests = RequestTable(slots)
        self._entries: list[_Entry] = []

    def execute(self, step: "SchedulerOutput") -> ModelRunnerOutput | None:
        """Gives None if `sample` must follow. vLLM works out its grammar masks in between."""
        with self._timeline.span("host", "prepare"):
            self._requests.update(step)
            if not step.num_scheduled_tokens:
                return EMPTY_MODEL_RUNNER_OUTPUT
            self._entries = [
                self._plan(self._requests[request_id], count)
                for request_id, count in step.num_scheduled_tokens.items()
            ]
            work, owners = plan_runs([entry.row for entry in self._entries], self._device.spec)
        with self._timeline.span("device", "run", tokens=step.total_num_scheduled_tokens):
            logits = self._device.run(work)
        for owner, row in zip(owners, (row for run in logits for row in run), strict=True):
            self._entries[owner].logits.append(row)
        return None

    def sample(self, grammar: "GrammarOutput | None") -> ModelRunnerOutput:
        entries, self._entries = self._entries, []
        with self._timeline.span("host", "sample", requests=len(entries)):
            prompt_logprobs = {}
            for request, row, logits in entries:
                if request.prompt_scores:
                    request.prompt_scores.add(row.start, logits, self._sampler)
                    if row.wants_logits:
                        prompt_logprobs[request.id] = request.prompt_scores.tensors()
                        request.prompt_scores = None

            due = {index: entry for index, entry in enumerate(entries) if entry.row.wants_logits}
            last = {entry.request.id: entry.logits[-1] for entry in due.values()}
            for place, request_id in enumerate(
                grammar.structured_output_request_ids if grammar else ()
            ):
                if grammar and request_id in last:
                    apply_bitmask(last[request_id], grammar.grammar_bitmask[place])
            states = [entry.request.sampling for entry in due.values()]
            result = self._sampler.sample(list(last.values()), states)
            request_ids = [entry.request.id for entry in entries]
            return step_output(request_ids, list(due), result, prompt_logprobs)

    def occupancy(self) -> dict[str, int]:
        return {"requests": len(self._requests), "slots": self._slots.taken}

    def _plan(self, request: Request, count: int) -> _Entry:
        start, stop, transfers = request.computed, request.computed + count, None
        scores = request.prompt_scores
        if request.slot is None:
            # A cached token has no logits, so one that must still be scored is computed again.
            cached = min(start, scores.next_position) if scores else start
            request.slot, start, transfers = self._slots.take(request, cached)
        self._slots.record(request.slot, stop)
        tokens = request.tokens(start, stop)
        row = Row(request.slot, start, tokens, stop == len(request), bool(scores), transfers)
        return _Entry(request, row, [])
