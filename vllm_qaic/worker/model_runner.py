"""Generation: update the requests, plan the runs, queue them on the device, sample.

With async scheduling, vLLM hands over a step before it has read the last one's output. So between
two runs the host does only what the second needs of the first: it samples. The reporting and the
scheduling happen while the device works.
"""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from vllm_qaic.backends.protocol import Device, Run, Transfer
from vllm_qaic.batching.pack import Row, plan_runs
from vllm_qaic.batching.request import Request, RequestTable
from vllm_qaic.batching.timeline import Timeline
from vllm_qaic.compat import resumed_token_ids
from vllm_qaic.cost.padding import workload
from vllm_qaic.cost.work import ModelWork
from vllm_qaic.graph import names
from vllm_qaic.kv_cache.slots import Slots
from vllm_qaic.kv_transfer.provider import Handoff
from vllm_qaic.lora.manager import Adapters
from vllm_qaic.multimodal.provider import Media
from vllm_qaic.sampling import Sampler
from vllm_qaic.sampling.grammar import apply_bitmask
from vllm_qaic.sampling.on_device import device_inputs, suits_device
from vllm_qaic.sampling.rejection import accept_drafts
from vllm_qaic.worker.outputs import step_output
from vllm_qaic.worker.step import Entry, LaterOutput, Step

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput


class ModelRunner:
    def __init__(
        self,
        device: Device,
        work: ModelWork,
        sampler: Sampler,
        slots: Slots,
        adapters: Adapters,
        timeline: Timeline,
        media: Media | None = None,
        handoff: Handoff | None = None,
    ) -> None:
        self._media, self._handoff = media, handoff
        self._device, self._work = device, work
        self._sampler = sampler
        self._slots = slots
        self._adapters = adapters
        self._timeline = timeline
        self._requests = RequestTable(slots)
        self._step = Step({}, [], collected=True)
        self._idle_since = 0.0

    def execute(self, scheduled: "SchedulerOutput") -> ModelRunnerOutput | None:
        """Gives None if `sample` must follow. vLLM works out its grammar masks in between."""
        with self._timeline.span("host", "update"):
            self._requests.update(scheduled)
            for new in scheduled.scheduled_new_reqs:
                if adapter := self._requests[new.req_id].adapter:
                    self._adapters.sources[adapter] = new.lora_request
            self._resume(resumed_token_ids(scheduled))
            counts = scheduled.num_scheduled_tokens
            if self._handoff:
                self._handoff.take_orders(scheduled.kv_connector_metadata, self._requests)
            if self._media:
                self._media.update(scheduled, {id_: self._requests[id_].features for id_ in counts})
            if not counts:
                return EMPTY_MODEL_RUNNER_OUTPUT
            drafts = scheduled.scheduled_spec_decode_tokens
            entries = {
                id_: Entry(self._requests[id_], count, drafts.get(id_, ()))
                for id_, count in counts.items()
            }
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

    def finish_step(self) -> None:
        if not self._step.collected:
            self._collect(self._step)

    def take_over(self, earlier: "ModelRunner") -> None:
        """Go on with another runner's requests, which vLLM has preempted."""
        self._requests = earlier._requests
        self._requests.slots = self._slots

    def decoding(self) -> list[Request]:
        """The requests that drew a token in the last step."""
        return [entry.request for entry in self._step.entries.values() if entry.token_ids]

    def occupancy(self) -> dict[str, int]:
        return {"requests": len(self._requests), "slots": self._slots.taken}

    def _resume(self, token_ids: Mapping[str, Sequence[int]]) -> None:
        # A token that is still on its way may be one that the scheduler has given up.
        if token_ids.keys() & self._step.entries.keys():
            self.finish_step()
        for request_id, tokens in token_ids.items():
            self._requests[request_id].resume_from(tokens)

    def _submit(self, step: Step, entries: list[Entry]) -> None:
        if not entries:
            return
        for wave in self._adapters.waves(entries, lambda entry: entry.request.adapter):
            with self._timeline.span("host", "prepare"):
                places = self._adapters.place(entry.request.adapter for entry in wave)
                for entry in wave:
                    entry.row = self._plan(step, entry, places[entry.request.adapter])
                work, owners = plan_runs([entry.row for entry in wave], self._device.spec)
            if not step.runs:
                step.started = time.monotonic()
            self._device.submit(work)
            step.runs += (item for item in work if isinstance(item, Run))
            step.owners += (wave[owner] for owner in owners)
        step.waiting = [entry for entry in step.waiting if entry not in entries]

    def _plan(self, step: Step, entry: Entry, adapter_place: int) -> Row:
        request, start, transfers = entry.request, entry.request.computed, None
        stop = start + entry.count - len(entry.drafts)
        scores = request.prompt_scores if request.prompt_scores_due else None
        if request.slot is None:
            # A cached token has no logits, so one that must still be scored is computed again.
            cached = min(start, scores.next_position) if scores else start
            request.slot, start, transfers = self._arrive(request, cached)
        saves = self._slots.record(request.slot, stop, start)
        drafts = [token for token in entry.drafts if token >= 0]
        is_last, per_token = stop == len(request), {}
        if self._media:
            stop = self._media.whole_stop(request, stop)
            per_token = self._media.token_inputs(request, start, stop + len(drafts))
        end = stop + len(drafts)
        if export := self._handoff and self._handoff.download(request, request.slot, start, end):
            due, download = export
            if due == start:
                transfers = [*(transfers or ()), download]
            else:
                saves.setdefault(due, []).append(download)
            step.exports[str(request.save_key)], request.save_key = download.arrays, None
        tokens, every_token = request.tokens(start, stop) + drafts, bool(scores or drafts)
        sampling = self._device_sampling(entry) if is_last and not every_token else None
        return Row(
            request.slot,
            start,
            tokens,
            is_last,
            every_token,
            transfers,
            sampled=sampling is not None,
            extras={names.LORA_IDS: adapter_place, **(sampling or {})},
            per_token=per_token,
            drafts=len(drafts),
            saves=saves,
        )

    def _arrive(self, request: Request, cached: int) -> tuple[int, int, list[Transfer]]:
        """A slot, how many tokens it will hold, and the transfers that bring them there."""
        if self._handoff and (state := self._handoff.state_of(request)):
            slot, _, saves = self._slots.take(request, 0)
            return slot, len(request.prompt) - 1, [*saves, Transfer(slot, 0, state, upload=True)]
        slot, held, transfers = self._slots.take(request, cached)
        if self._media:
            transfers += self._media.arrival(request, slot, self._device.retained)
        return slot, held, transfers

    def _device_sampling(self, entry: Entry) -> Mapping[str, Any] | None:
        """The inputs of the program's own sampler, or None if the host must draw."""
        sampler, state = self._device.spec.sampler, entry.request.sampling
        if not (sampler and suits_device(state, sampler)):
            return None
        mask = None if entry.masks is None else entry.masks[0]
        return device_inputs(state, sampler, self._sampler.unseeded, mask)

    def _collect(self, step: Step) -> None:
        """Wait for the step's runs, and draw its tokens."""
        results, step.collected = self._device.collect(len(step.runs)), True
        if self._handoff:
            self._handoff.store(step.exports)
        started, self._idle_since = max(step.started, self._idle_since), time.monotonic()
        self._timeline.add("device", "run", started, self._idle_since, runs=len(step.runs))

        with self._timeline.span("host", "sample", requests=len(step.entries)):
            rows = (row for r in results for row in zip(r.logits, r.tokens.tolist(), strict=True))
            for entry, (logits, token) in zip(step.owners, rows, strict=True):
                entry.device_token = token
                entry.logits.append(logits)
            for entry in step.entries.values():
                if entry.row.every_token and (scores := entry.request.prompt_scores):
                    scores.add(entry.row.start, entry.logits, self._sampler)
                if entry.row.wants_logits:
                    self._draw(entry)

    def _draw(self, entry: Entry) -> None:
        """Each token is drawn just as plain decoding would draw it, so a draft changes none."""
        request, count = entry.request, entry.row.drafts
        entry.reports_prompt, request.prompt_scores_due = request.prompt_scores_due, False
        if entry.row.sampled:
            entry.token_ids.append(entry.device_token)
            request.sampling.output_token_ids.append(entry.device_token)
            return

        def judge(index: int) -> tuple[int, bool]:
            logits = entry.logits[index - count - 1]
            if entry.masks is not None:
                apply_bitmask(logits, entry.masks[index])
            token_id, logprobs = self._sampler.draw(logits, request.sampling)
            if logprobs is not None:
                entry.logprobs.append(logprobs)
            return token_id, index < count and token_id == entry.drafts[index]

        entry.token_ids = accept_drafts(count, judge)

    def _report(self, step: Step) -> ModelRunnerOutput:
        if not step.collected:
            self._collect(step)
        with self._timeline.span("host", "report"):
            return step_output(step.entries, workload(step.runs, self._device.spec, self._work))
