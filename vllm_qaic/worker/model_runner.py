"""One step of generation: update the requests, plan the runs, run the device, sample."""

from typing import TYPE_CHECKING

import numpy as np
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from vllm_qaic.backends.protocol import Device
from vllm_qaic.sampling import Sampler, SampleResult
from vllm_qaic.worker.batching import Row, plan_runs
from vllm_qaic.worker.outputs import step_output
from vllm_qaic.worker.requests import Request, RequestTable

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class ModelRunner:
    def __init__(self, device: Device, sampler: Sampler) -> None:
        self._device = device
        self._sampler = sampler
        self._requests = RequestTable(device.spec.slots)

    def step(self, step: "SchedulerOutput") -> ModelRunnerOutput:
        self._requests.update(step)
        if not step.num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        requests = [self._requests[request_id] for request_id in step.num_scheduled_tokens]
        rows = [self._row(request, step.num_scheduled_tokens[request.id]) for request in requests]

        runs, owners = plan_runs(rows, self._device.spec)
        logits = self._device.run(runs)

        # A prompt's one-token chunk rides in the decode run, and gets logits that it must not use.
        wanted = [place for place, owner in enumerate(owners) if rows[owner].wants_logits]
        sampled = [owners[place] for place in wanted]
        result = SampleResult([], [])
        if sampled:
            joined = logits[0] if len(logits) == 1 else np.concatenate(logits)
            chosen = joined if len(wanted) == len(joined) else joined[wanted]
            result = self._sampler.sample(chosen, [requests[row].sampling for row in sampled])
        return step_output([request.id for request in requests], sampled, result)

    def _row(self, request: Request, count: int) -> Row:
        start, stop = request.computed, request.computed + count
        slot = self._requests.slot_of(request)
        return Row(slot, start, request.tokens(start, stop), wants_logits=stop == len(request))
