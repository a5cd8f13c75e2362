"""The limit on the prompt logprobs that one request may ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vllm.exceptions import VLLMValidationError

# Each becomes a Python object of some 250 bytes in the server, and all of them at once.
MAX_PROMPT_LOGPROBS = 2**23
# What each prompt of this HTTP request has asked for. The request's tasks share the one list.
_asked: ContextVar[list[int]] = ContextVar("prompt_logprobs")
_is_limited = ContextVar("limit_prompt_logprobs", default=True)


@contextmanager
def one_request() -> Iterator[None]:
    """Make the prompts that are checked inside this block share one limit."""
    token = _asked.set([])
    try:
        yield
    finally:
        _asked.reset(token)


@contextmanager
def no_limit() -> Iterator[None]:
    """Lift the limit inside this block, for a caller that reads the logprobs as tensors."""
    token = _is_limited.set(False)
    try:
        yield
    finally:
        _is_limited.reset(token)


def check_prompt_logprobs(count: int | None, n: int, tokens: int, vocab_size: int) -> None:
    """Add a prompt's logprobs to its HTTP request's total, and refuse a total over the limit.

    `count` is the request's `prompt_logprobs`. Each of its `n` sequences gets logprobs of its own.
    """
    if count is None or not _is_limited.get():
        return
    asked = _asked.get([])
    # With 0, each token still has its own logprob.
    asked.append(n * tokens * (vocab_size if count == -1 else max(count, 1)))
    if (total := sum(asked)) > MAX_PROMPT_LOGPROBS:
        raise VLLMValidationError(
            f"prompt_logprobs={count} makes at least {total} logprobs in this request, and the "
            f"limit is {MAX_PROMPT_LOGPROBS}. Lower it or n, or send fewer prompt tokens at once.",
            parameter="prompt_logprobs",
        )
