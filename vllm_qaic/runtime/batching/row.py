"""A row: the consecutive tokens of one sequence that a step computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm_qaic.backends.protocol import Transfer

if TYPE_CHECKING:
    from vllm_qaic.runtime.batching.request import Request
    from vllm_qaic.runtime.sampling import TokenLogprobs


@dataclass(eq=False)
class Row:
    """Tokens that go into a slot from the position `start` on, and all that runs with them."""

    slot: int
    start: int
    tokens: list[int]
    wants_logits: bool
    # Logits after each token, and not only after the last.
    every_token: bool = False
    # What must be copied first.
    transfers: list[Transfer] = field(default_factory=list)
    # It may read what earlier rows write, or overwrite what they read, so it must not pass them.
    keeps_order: bool = False
    # The program's own sampler chooses the next token, so the logits may stay on the device.
    sampled: bool = False
    # This row's entries in the program's optional inputs. Any that is left out is its fill value.
    extras: dict[str, Any] = field(default_factory=dict)
    # The same for the inputs that have an entry for each token: [tokens, width].
    per_token: dict[str, np.ndarray] = field(default_factory=dict)
    # [tokens]: nonzero for a token that must be in the same run as the next one.
    joins_next: np.ndarray | None = None
    # How many of its last tokens are drafts.
    drafts: int = 0
    # How many of its first tokens are accepted drafts that a recurrent state has yet to take in.
    replayed: int = 0
    # What to copy out at the moment that the slot holds so many tokens.
    saves: dict[int, list[Transfer]] = field(default_factory=dict)
    # What to copy out after the run that gives the slot so many. No chunk is cut for it.
    ring_saves: dict[int, list[Transfer]] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        """The position after its last token."""
        return self.start + len(self.tokens)

    @property
    def gives_logits(self) -> bool:
        """Whether any of its logits are read: for the next token, or for the prompt's logprobs."""
        return self.wants_logits or self.every_token

    def downloads(self) -> list[Transfer]:
        """What to copy out after a run of just these tokens."""
        due = list(self.saves.get(self.stop - self.drafts, ()))
        for tokens, saves in self.ring_saves.items():
            if self.start < tokens <= self.stop:
                due += saves
        return due

    def decodes(self, is_next: bool) -> bool:
        """Whether it can join the decode batch, which runs before every other row.

        `is_next` says that every earlier row has joined, and that none of them saves a ring.
        """
        # A row with transfers must stay in order, and not copy out what that batch may write.
        is_free = not (self.keeps_order or self.transfers)
        can_join = is_free or (is_next and all(transfer.upload for transfer in self.transfers))
        return len(self.tokens) == self.replayed + 1 + self.drafts and can_join

    def chunk(self, start: int, stop: int) -> "Row":
        """The row of `tokens[start:stop]`."""
        return Row(
            self.slot,
            self.start + start,
            self.tokens[start:stop],
            self.every_token or (self.wants_logits and stop >= len(self.tokens)),
            self.every_token,
            sampled=self.sampled,
            extras=self.extras,
            per_token={name: array[start:stop] for name, array in self.per_token.items()},
            saves=self.saves,
            ring_saves=self.ring_saves,
        )


class RequestRow(Row):
    """One request's share of a step: what the scheduler asked for, the row, and its results."""

    def __init__(self, request: "Request", num_tokens: int, draft_token_ids: Sequence[int]) -> None:
        super().__init__(slot=-1, start=request.computed, tokens=[], wants_logits=False)
        self.request = request
        # The scheduler pads these with -1, which is never run.
        self.draft_token_ids = draft_token_ids
        # The position at which the scheduled tokens end and the drafts begin.
        self.scheduled_stop = request.computed + num_tokens - len(draft_token_ids)
        self.has_new_slot = False
        # The state after all of the prompt but its last token, if it was computed elsewhere.
        self.loaded_state: Mapping[str, np.ndarray] | None = None
        # [1 + drafts, vocabulary / 32]: the tokens that a grammar allows, as packed bits.
        self.grammar_masks: np.ndarray | None = None

        self.logits: list[np.ndarray] = []
        self.device_token = 0
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.reports_prompt_logprobs = False

    @property
    def reusable_tokens(self) -> int:
        """How many cached tokens it may skip. One that still needs a logprob is run again."""
        pending = self.request.pending_prompt_logprobs
        return min(self.start, pending.next_position) if pending else self.start

    def read_tokens(self) -> None:
        """Take the tokens from the request, once `start` is final and the last step is sampled."""
        drafts = [token for token in self.draft_token_ids if token >= 0]
        self.tokens = self.request.tokens(self.start, self.scheduled_stop) + drafts
        self.drafts = len(drafts)
        self.wants_logits = self.scheduled_stop == len(self.request)
        self.every_token = bool(drafts or self.replayed or self.request.pending_prompt_logprobs)
