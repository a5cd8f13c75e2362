"""One of vLLM's steps, from the moment that it is scheduled until its output is read."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from vllm_qaic.backends.protocol import Run
from vllm_qaic.compat import AsyncOutputMixin, mask_starts
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import RequestRow

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput


@dataclass
class Step:
    """A step's rows by request id, and how far the device has got with them."""

    rows: dict[str, RequestRow]
    # The rows that the device has not been given yet.
    waiting: list[RequestRow]
    runs: list[Run] = field(default_factory=list)
    # For each row of the runs' logits, the row that it belongs to.
    owners: list[RequestRow] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    collected: bool = False

    @classmethod
    def of(cls, scheduled: "SchedulerOutput", requests: Mapping[str, Request]) -> "Step":
        """A row for each request that is scheduled."""
        drafts = scheduled.scheduled_spec_decode_tokens
        rows = {
            id_: RequestRow(requests[id_], count, drafts.get(id_, ()))
            for id_, count in scheduled.num_scheduled_tokens.items()
        }
        return cls(rows, list(rows.values()))

    def take_waiting(self, prefilling_only: bool = False) -> list[RequestRow]:
        """Remove waiting rows and return them."""
        taken = [row for row in self.waiting if not prefilling_only or row.request.is_prefilling]
        self.waiting = [row for row in self.waiting if row not in taken] if prefilling_only else []
        return taken

    def set_grammar_masks(self, grammar: "GrammarOutput") -> None:
        """Give each row that has a grammar its masks: one, and one more for each draft."""
        rows = [self.rows[request_id] for request_id in grammar.structured_output_request_ids]
        counts = [1 + len(row.draft_token_ids) for row in rows]
        masks = grammar.grammar_bitmask
        for row, start, count in zip(rows, mask_starts(counts, len(masks)), counts, strict=True):
            row.grammar_masks = masks[start : start + count].copy()


class AsyncOutput(AsyncOutputMixin, AsyncModelRunnerOutput):
    """A step's output, which vLLM asks for once it has scheduled the next step."""

    def __init__(self, make: Callable[[], ModelRunnerOutput]) -> None:
        self._make = make

    def get_output(self) -> ModelRunnerOutput:
        """Wait for the device, if the runner has not yet."""
        return self._make()
