"""A request's prompt logprobs, gathered chunk by chunk."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors

from vllm_qaic.runtime.sampling import Sampler, TokenLogprobs


class PromptLogprobs:
    """Collects the logprob of each prompt token, with the `count` likeliest at its position."""

    def __init__(self, prompt: list[int], count: int) -> None:
        self._prompt = prompt
        self._count = count
        self._entries: list[TokenLogprobs] = []

    @property
    def next_position(self) -> int:
        """The first position whose logits are still needed."""
        return len(self._entries)

    def add(self, start: int, logits: Sequence[np.ndarray], sampler: Sampler) -> None:
        """Score the next prompt tokens. `logits[i]` follows the token at `start + i`.

        Positions that come again after a preemption are skipped.
        """
        for position in range(self.next_position, min(start + len(logits), len(self._prompt) - 1)):
            row = logits[position - start]
            token_id = self._prompt[position + 1]
            self._entries.append(sampler.score(row, token_id, self._count))

    def tensors(self) -> LogprobsTensors:
        """The result as vLLM takes it, with a row for each prompt token but the first."""
        if not self._entries:
            return LogprobsTensors.empty_cpu(0, 1)
        columns = zip(*self._entries, strict=True)
        return LogprobsTensors(*(torch.from_numpy(np.array(column)) for column in columns))
