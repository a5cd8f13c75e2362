"""What the prompts of one HTTP request share. vLLM passes nothing from a route to their checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vllm_qaic.frontend.prompt_logprobs import LogprobBudget

_budget: ContextVar[LogprobBudget] = ContextVar("prompt_logprobs")


@contextmanager
def sharing(budget: LogprobBudget) -> Iterator[None]:
    """Charge to `budget` the prompts that are checked in this block, or in tasks that it starts."""
    token = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(token)


def current_budget() -> LogprobBudget:
    """The block's budget. Outside any block, each prompt has one of its own."""
    return _budget.get(LogprobBudget())
