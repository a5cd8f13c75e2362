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


def _tokens_left(request: "Request") -> int:
    return max(0, request.num_prompt_tokens - request.num_computed_tokens)


class OnePromptScheduler(Scheduler):
    """Admits one request in a step, and none while another is still within its prompt.

    A mixed batch has room for one chunk beside the decode rows.
    """

    def schedule(self, *args: object, **kwargs: object) -> "SchedulerOutput":
        """Schedule as vLLM does, under a lower limit on the running requests."""
        limit = admission_limit(self)
        most = getattr(self, limit)
        is_busy = any(map(_tokens_left, self.running))
        setattr(self, limit, min(most, len(self.running) + (not is_busy)))
        try:
            return super().schedule(*args, **kwargs)
        finally:
            setattr(self, limit, most)


class AsyncOnePromptScheduler(OnePromptScheduler, AsyncScheduler):
    """The same, for async scheduling."""


class ShortestPromptScheduler(Scheduler):
    """Gives all the prompts' chunks of a step to the one that is nearest to its end.

    A step that admits a request is as vLLM makes it. So no prompt starves, and a short one never
    waits for a long one to end.
    """

    running: list["Request"]

    def schedule(self, *args: object, **kwargs: object) -> "SchedulerOutput":
        """Schedule as vLLM does, with the other prompts out of its sight."""
        prompts = sorted(filter(_tokens_left, self.running), key=_tokens_left)
        limit, config = admission_limit(self), self.scheduler_config
        most, chunk = getattr(self, limit), config.long_prefill_token_threshold
        if len(prompts) < 2 or not chunk or (self.waiting and len(self.running) < most):
            return super().schedule(*args, **kwargs)
        before, paused = self.running, set(prompts[1:])
        self.running = [request for request in before if request not in paused]
        setattr(self, limit, most - len(paused))
        config.long_prefill_token_threshold = chunk * len(prompts)
        try:
            return super().schedule(*args, **kwargs)
        finally:
            setattr(self, limit, most)
            config.long_prefill_token_threshold = chunk
            # vLLM preempts from the end of this list, so its order is kept.
            places = {request: place for place, request in enumerate(before)}
            self.running = sorted(
                [*self.running, *paused], key=lambda r: places.get(r, len(places))
            )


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
