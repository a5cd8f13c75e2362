"""One of vLLM's steps, from the moment that it is scheduled until its output is read."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from vllm_qaic.backends.protocol import Run
from vllm_qaic.batching.pack import Row
from vllm_qaic.batching.request import Request
from vllm_qaic.compat import OutputQuestions
from vllm_qaic.sampling import TokenLogprobs

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput


@dataclass(eq=False)
class Entry:
    """One request's share of a step."""

    request: Request
    count: int
    # The last tokens of `count`. The scheduler pads them with -1, which is never run.
    drafts: Sequence[int] = ()
    row: Row = field(init=False)
    # A grammar's masks, as packed bits: for the next token, and for the one after each draft.
    masks: np.ndarray | None = None
    logits: list[np.ndarray] = field(default_factory=list)
    device_token: int = 0
    reports_prompt: bool = False
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)


@dataclass
class Step:
    entries: dict[str, Entry]
    # Those that the device has not been given yet.
    waiting: list[Entry]
    runs: list[Run] = field(default_factory=list)
    # Whose each row of the runs' logits is.
    owners: list[Entry] = field(default_factory=list)
    # Prompts' states for a consumer, by key. They are whole once the step is collected.
    exports: dict[str, Mapping[str, np.ndarray]] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)
    collected: bool = False

    def take_masks(self, grammar: "GrammarOutput") -> None:
        stop = 0
        for entry in map(self.entries.__getitem__, grammar.structured_output_request_ids):
            start, stop = stop, stop + 1 + len(entry.drafts)
            entry.masks = grammar.grammar_bitmask[start:stop].copy()


class LaterOutput(OutputQuestions, AsyncModelRunnerOutput):
    """vLLM asks for this once it has scheduled the next step."""

    def __init__(self, make: Callable[[], ModelRunnerOutput]) -> None:
        self._make = make

    def get_output(self) -> ModelRunnerOutput:
        return self._make()
