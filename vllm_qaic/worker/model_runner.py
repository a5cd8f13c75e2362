"""Generation: update the requests, plan the runs, queue them on the device, sample.

With async scheduling, vLLM sends a step before it has read the last one's output. So between
two runs the host does only what the second needs of the first: it samples. The reporting and the
scheduling happen while the device works.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from vllm_qaic.backends.protocol import Device, Run
from vllm_qaic.compat import resumed_token_ids
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.info import ModelWork
from vllm_qaic.runtime.batching.pack import pack_rows, prefills_apart
from vllm_qaic.runtime.batching.protocols import InputProvider, StateManager
from vllm_qaic.runtime.batching.request import Request, RequestTable
from vllm_qaic.runtime.batching.row import RequestRow
from vllm_qaic.runtime.batching.timeline import Timeline
from vllm_qaic.runtime.workload import workload
from vllm_qaic.worker.outputs import step_output
from vllm_qaic.worker.row_sampler import RowSampler
from vllm_qaic.worker.step import AsyncOutput, Step

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput


class ModelRunner:
    """Carries out the scheduler's steps on a device. Each feature takes part as a provider."""

    def __init__(
        self,
        device: Device,
        cheapest_first: Mapping[Shape, float],
        states: StateManager,
        providers: Sequence[InputProvider],
        sampler: RowSampler,
        work: ModelWork,
        timeline: Timeline,
    ) -> None:
        self._device = device
        self._shapes = cheapest_first
        self._states = states
        self._providers = providers
        self._sampler = sampler
        self._work = work
        self._timeline = timeline
        self.requests = RequestTable()
        self._step = Step({}, [], collected=True)
        self._idle_since = 0.0

    def execute(self, scheduled: "SchedulerOutput") -> ModelRunnerOutput | None:
        """Start a step. None means that `sample` must follow, once vLLM has its grammar masks."""
        with self._timeline.span("host", "update"):
            self._update(scheduled)
            if not scheduled.num_scheduled_tokens:
                return EMPTY_MODEL_RUNNER_OUTPUT
            last = self._step
            self._step = Step.of(scheduled, self.requests)
        can_start = not any(provider.waits_for_grammar(scheduled) for provider in self._providers)
        if can_start and not last.collected and prefills_apart(self._device.spec):
            # A prompt's tokens are known, so the device can run them while the host samples.
            self._submit(self._step.take_waiting(prefilling_only=True))
        self._collect(last)
        if can_start:
            self._submit(self._step.take_waiting())
        return None

    def _submit(self, rows: list[RequestRow]) -> None:
        step = self._step
        for group in self._split_by_capacity(rows):
            with self._timeline.span("host", "prepare"):
                for provider in self._providers:
                    provider.prepare(group)
                group = [row for row in group if not row.request.error]
                for row in group:
                    self._states.place(row)
                    row.read_tokens()
                    for provider in self._providers:
                        provider.fill(row)
                work, owners = pack_rows(group, self._device.spec, self._shapes)
            if not step.runs:
                step.started = time.monotonic()
            self._device.submit(work)
            step.runs += (item for item in work if isinstance(item, Run))
            step.owners += (group[owner] for owner in owners)

    def _collect(self, step: Step) -> None:
        if step.collected:
            return
        results = self._device.collect(len(step.runs))
        step.collected = True
        rows = list(step.rows.values())
        for provider in self._providers:
            provider.finish(rows)
        self._record_device_time(step)
        with self._timeline.span("host", "sample", requests=len(rows)):
            outputs = (
                out for r in results for out in zip(r.logits, r.tokens.tolist(), strict=True)
            )
            for row, (logits, token) in zip(step.owners, outputs, strict=True):
                row.logits.append(logits)
                row.device_token = token
            self._sampler.sample(rows)
        for provider in self._providers:
            provider.observe(rows)

    def sample(self, grammar: "GrammarOutput | None") -> AsyncOutput:
        """Queue the rows that waited for their grammar masks. Reading the output samples."""
        step = self._step
        if grammar:
            step.set_grammar_masks(grammar)
        self._submit(step.take_waiting())
        return AsyncOutput(lambda: self._report(step))

    def finish_step(self) -> None:
        """Wait for the step that is under way, and sample it."""
        self._collect(self._step)

    def decoding(self) -> list[Request]:
        """The requests that drew a token in the last step."""
        return [row.request for row in self._step.rows.values() if row.token_ids]

    def occupancy(self) -> dict[str, int]:
        """How many requests and slots the runner holds."""
        return {"requests": len(self.requests), "slots": self._states.taken}

    def _update(self, scheduled: "SchedulerOutput") -> None:
        self.requests.follow(scheduled, self._states.release)
        resumed = resumed_token_ids(scheduled)
        # A token that is still on its way may be one that the scheduler has given up.
        if resumed.keys() & self._step.rows.keys():
            self.finish_step()
        for request_id, token_ids in resumed.items():
            self.requests[request_id].resume_from(token_ids)
        for provider in self._providers:
            provider.update(scheduled, self.requests)

    def _split_by_capacity(self, rows: list[RequestRow]) -> Iterator[list[RequestRow]]:
        while rows:
            count = min((p.capacity(rows) for p in self._providers), default=len(rows))
            yield rows[:count]
            rows = rows[count:]

    def _record_device_time(self, step: Step) -> None:
        started = max(step.started, self._idle_since)
        self._idle_since = time.monotonic()
        self._timeline.add("device", "run", started, self._idle_since, runs=len(step.runs))

    def _report(self, step: Step) -> ModelRunnerOutput:
        self._collect(step)
        with self._timeline.span("host", "report"):
            work = workload(step.runs, self._device.spec, self._work)
            return step_output(step.rows, work, self._timeline.take_device_seconds())
