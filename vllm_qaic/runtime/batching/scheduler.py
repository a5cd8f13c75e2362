"""vLLM's schedulers, changed to finish one prompt before the next.

Left alone, vLLM gives each prompt one chunk in a step, so prompts that come together all end last.
"""

from typing import TYPE_CHECKING

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_qaic.compat import admission_limit
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.runtime.batching.pack import prefills_apart

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


def _uncomputed(request: "Request") -> int:
    """At most 1 for a request that decodes."""
    return request.num_tokens - request.num_computed_tokens


class OnePromptScheduler(Scheduler):
    """Admits one request in a step, and none while another is still within its prompt.

    A mixed batch has room for one chunk beside the decode rows.
    """

    def schedule(self, *args: object, **kwargs: object) -> "SchedulerOutput":
        """Schedule as vLLM does, under a lower limit on the running requests."""
        limit = admission_limit(self)
        most = getattr(self, limit)
        is_busy = any(r.num_computed_tokens < r.num_prompt_tokens for r in self.running)
        setattr(self, limit, min(most, len(self.running) + (not is_busy)))
        try:
            return super().schedule(*args, **kwargs)
        finally:
            setattr(self, limit, most)


class AsyncOnePromptScheduler(OnePromptScheduler, AsyncScheduler):
    """The same, for async scheduling."""


class ShortestPromptScheduler(Scheduler):
    """Offers a step's chunks of prompts first to the prompt that is nearest to its end.

    While a request could be admitted, a step is as vLLM makes it. So no prompt starves, and a short
    one never waits for a long one to end.
    """

    running: list["Request"]
    max_num_scheduled_tokens: int

    def schedule(self, *args: object, **kwargs: object) -> "SchedulerOutput":
        """Schedule as vLLM does, in another order and with one limit for all the prompts."""
        config = self.scheduler_config
        chunk = config.long_prefill_token_threshold
        budget = self.max_num_scheduled_tokens
        running, waiting = self.get_request_counts()
        prompts = sum(_uncomputed(request) > 1 for request in self.running)
        may_admit = waiting and running < getattr(self, admission_limit(self))
        if prompts < 2 or not chunk or may_admit or config.policy != "fcfs":
            return super().schedule(*args, **kwargs)
        places = {request: place for place, request in enumerate(self.running)}
        decoding = (running - prompts) * (1 + self.num_spec_tokens)
        self.running.sort(key=_uncomputed)
        self.max_num_scheduled_tokens = min(budget, decoding + chunk * prompts)
        config.long_prefill_token_threshold = 0
        try:
            return super().schedule(*args, **kwargs)
        finally:
            config.long_prefill_token_threshold = chunk
            self.max_num_scheduled_tokens = budget
            # vLLM preempts from the end of this list, so its other steps need the order of arrival.
            self.running.sort(key=lambda request: places.get(request, len(places)))


class AsyncShortestPromptScheduler(ShortestPromptScheduler, AsyncScheduler):
    """The same, for async scheduling."""


def scheduler_for(spec: ProgramSpec, pads: bool, is_async: bool) -> str | None:
    """The name of the class that schedules for a program, or None for vLLM's own.

    Ending prompts sooner adds steps with decode rows, which are free only where nothing pads.
    """
    if prefills_apart(spec) and pads:
        return None
    kind = ShortestPromptScheduler if prefills_apart(spec) else OnePromptScheduler
    return f"{__name__}.{'Async' if is_async else ''}{kind.__name__}"
