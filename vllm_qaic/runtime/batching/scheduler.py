"""vLLM's schedulers, changed to prefill one prompt at a time.

A run has room for one chunk beside the decode rows. Left alone, vLLM prefills all the prompts in
the same few steps, and then decodes in steps that have no chunk.
"""

from typing import TYPE_CHECKING

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_qaic.compat import admission_limit
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.runtime.batching.pack import prefills_apart

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class OnePromptScheduler(Scheduler):
    """Admits one request in a step, and none while another is still within its prompt."""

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


def scheduler_for(spec: ProgramSpec, is_async: bool) -> str | None:
    """The name of the class that schedules for a program, or None for vLLM's own."""
    kind = AsyncOnePromptScheduler if is_async else OnePromptScheduler
    return None if prefills_apart(spec) else f"{__name__}.{kind.__name__}"
