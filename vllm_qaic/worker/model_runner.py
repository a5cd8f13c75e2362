"""Generation: update the requests, plan the runs, queue them on the device, sample.

With async scheduling, vLLM hands over a step before it has read the last one's output. So between
two runs the host does only what the second needs of the first: it samples. The reporting and the
scheduling happen while the device works.
"""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from vllm_qaic.backends.protocol import Device, Run
from vllm_qaic.compat import resumed_token_ids
from vllm_qaic.export.architectures import ModelSize
from vllm_qaic.sampling import Sampler
from vllm_qaic.sampling.grammar import apply_bitmask
from vllm_qaic.sampling.on_device import device_inputs, suits_device
from vllm_qaic.worker.batching import Row, plan_runs
from vllm_qaic.worker.outputs import step_output
from vllm_qaic.worker.padding import workload
from vllm_qaic.worker.requests import RequestTable
from vllm_qaic.worker.slots import Slots
from vllm_qaic.worker.step import Entry, LaterOutput, Step
from vllm_qaic.worker.timeline import Timeline

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput


class ModelRunner:
    def __init__(
        self, device: Device, size: ModelSize, sampler: Sampler, slots: Slots, timeline: Timeline
    ) -> None:
        self._device, self._size = device, size
        self._sampler = sampler
        self._slots = slots
        self._timeline = timeline
        self._requests = RequestTable(slots)
        self._step = Step({}, [], collected=True)
        self._idle_since = 0.0

    def execute(self, scheduled: "SchedulerOutput") -> ModelRunnerOutput | None:
        """Gives None if `sample` must follow. vLLM works out its grammar masks in between."""
        with self._timeline.span("host", "update"):
            self._requests.update(scheduled)
            self._resume(resumed_token_ids(scheduled))
            counts = scheduled.num_scheduled_tokens
            if not counts:
                return EMPTY_MODEL_RUNNER_OUTPUT
            entries = {id_: Entry(self._requests[id_], count) for id_, count in counts.items()}
            last, step = self._step, Step(entries, list(entries.values()))
            self._step = step
        sampler = self._device.spec.sampler
        awaits_masks = sampler and sampler.guided and scheduled.has_structured_output_requests
        if not last.collected:
            if not awaits_masks:
                self._submit(step, [entry for entry in step.waiting if entry.request.is_prefilling])
            self._collect(last)
        if not awaits_masks:
            self._submit(step, step.waiting)
        return None

    def sample(self, grammar: "GrammarOutput | None") -> LaterOutput:
        step = self._step
        if grammar:
            step.take_masks(grammar)
        self._submit(step, step.waiting)
        return LaterOutput(lambda: self._report(step))

    def occupancy(self) -> dict[str, int]:
        return {"requests": len(self._requests), "slots": self._slots.taken}

    def _resume(self, token_ids: Mapping[str, Sequence[int]]) -> None:
        # A token that is still on its way may be one that the scheduler has given up.
        if not self._step.collected and token_ids.keys() & self._step.entries.keys():
            self._collect(self._step)
        for request_id, tokens in token_ids.items():
            self._requests[request_id].resume_from(tokens)

    def _submit(self, step: Step, entries: list[Entry]) -> None:
        if not entries:
            return
        with self._timeline.span("host", "prepare"):
            for entry in entries:
                entry.row = self._plan(entry)
            work, owners = plan_runs([entry.row for entry in entries], self._device.spec)
        if not step.runs:
            step.started = time.monotonic()
        self._device.submit(work)
        step.runs += (item for item in work if isinstance(item, Run))
        step.owners += (entries[owner] for owner in owners)
        step.waiting = [entry for entry in step.waiting if entry not in entries]

    def _plan(self, entry: Entry) -> Row:
        request, sampler = entry.request, self._device.spec.sampler
        start, stop, transfers = request.computed, request.computed + entry.count, None
        scores = request.prompt_scores if request.prompt_scores_due else None
        if request.slot is None:
            # A cached token has no logits, so one that must still be scored is computed again.
            cached = min(start, scores.next_position) if scores else start
            request.slot, start, transfers = self._slots.take(request, cached)
        self._slots.record(request.slot, stop)
        tokens, is_last = request.tokens(start, stop), stop == len(request)
        row = Row(request.slot, start, tokens, is_last, bool(scores), transfers)
        if sampler and is_last and not scores and suits_device(request.sampling, sampler):
            inputs = device_inputs(request.sampling, sampler, self._sampler.unseeded, entry.mask)
            return row._replace(sampled=True, extras=inputs)
        return row

    def _collect(self, step: Step) -> None:
        """Wait for the step's runs, and draw its tokens."""
        results, step.collected = self._device.collect(len(step.runs)), True
        started, self._idle_since = max(step.started, self._idle_since), time.monotonic()
        self._timeline.add("device", "run", started, self._idle_since, runs=len(step.runs))

        with self._timeline.span("host", "sample", requests=len(step.entries)):
            rows = (row for r in results for row in zip(r.logits, r.tokens.tolist(), strict=True))
            for entry, (logits, entry.device_token) in zip(step.owners, rows, strict=True):
                entry.logits.append(logits)
            for entry in step.entries.values():
                if entry.row.every_token and (scores := entry.request.prompt_scores):
                    scores.add(entry.row.start, entry.logits, self._sampler)
                if entry.row.wants_logits:
                    self._draw(entry)

    def _draw(self, entry: Entry) -> None:
        state, logits = entry.request.sampling, entry.logits[-1]
        entry.request.prompt_scores_due = False
        if entry.row.sampled:
            entry.token_ids.append(entry.device_token)
            state.output_token_ids.append(entry.device_token)
            return
        if entry.mask is not None:
            apply_bitmask(logits, entry.mask)
        token_id, logprobs = self._sampler.draw(logits, state)
        entry.token_ids.append(token_id)
        if logprobs is not None:
            entry.logprobs.append(logprobs)

    def _report(self, step: Step) -> ModelRunnerOutput:
        if not step.collected:
            self._collect(step)
        with self._timeline.span("host", "report"):
            return step_output(step.entries, workload(step.runs, self._device.spec, self._size))
