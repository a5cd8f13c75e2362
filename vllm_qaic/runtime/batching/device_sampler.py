"""Give the sampler inside a program its inputs."""

from typing import TYPE_CHECKING

import numpy as np

from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.runtime.batching.protocols import InputProvider
from vllm_qaic.runtime.batching.row import RequestRow
from vllm_qaic.runtime.sampling.on_device import device_inputs, suits_device

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class DeviceSamplerProvider(InputProvider):
    """Lets the device draw the token of each row for which it would draw as the host does."""

    def __init__(self, spec: DeviceSampler, unseeded: np.random.Generator) -> None:
        self._spec = spec
        self._unseeded = unseeded

    def waits_for_grammar(self, scheduled: "SchedulerOutput") -> bool:
        """True if the step has grammar masks and the program's sampler takes them as an input."""
        return self._spec.guided and scheduled.has_structured_output_requests

    def fill(self, row: RequestRow) -> None:
        """Add the sampler's inputs, if the device can sample the row. If not, the host does."""
        state = row.request.sampling
        if row.wants_logits and not row.every_token and suits_device(state, self._spec):
            mask = None if row.grammar_masks is None else row.grammar_masks[0]
            row.extras |= device_inputs(state, self._spec, self._unseeded, mask)
            row.sampled = True
