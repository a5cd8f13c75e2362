"""The limit on the prompt logprobs that one request may ask for."""

from dataclasses import dataclass

from vllm.exceptions import VLLMValidationError

# Each becomes a Python object of some 250 bytes in the server, and all of them at once.
MAX_PROMPT_LOGPROBS = 2**23


@dataclass
class LogprobBudget:
    """Counts the prompt logprobs of all the prompts in one request."""

    limit: float = MAX_PROMPT_LOGPROBS
    spent: int = 0

    def charge(self, count: int | None, n: int, tokens: int, vocab_size: int) -> None:
        """Add a prompt's logprobs, and refuse a total over the limit.

        `count` is the request's `prompt_logprobs`. Each of its `n` sequences gets its own.
        """
        if count is None:
            return
        # With 0, each token still has its own logprob.
        self.spent += n * tokens * (vocab_size if count == -1 else max(count, 1))
        if self.spent > self.limit:
            raise VLLMValidationError(
                f"prompt_logprobs={count} makes at least {self.spent} logprobs in this request, "
                f"and the limit is {self.limit}. Lower it or n, or send fewer prompt tokens at "
                "once.",
                parameter="prompt_logprobs",
            )
