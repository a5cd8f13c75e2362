"""Keep a head's KV cache up with its target's, and compute it as late as that allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from vllm_qaic.backends.protocol import Run, Transfer
from vllm_qaic.checkpoints.draft_head import find_head_checkpoint
from vllm_qaic.features.host_weights import read_host_weights
from vllm_qaic.features.spec_decode.head_slots import TargetWithHead
from vllm_qaic.features.spec_decode.proposer import Parts, Proposer
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import RequestRow, Row


@dataclass
class Backlog:
    """Consecutive positions of a slot that the target has computed, and the head has not."""

    owner: Request
    start: int
    # For each position, the token that follows it, and the target's states.
    tokens: list[int] = field(default_factory=list)
    states: list[np.ndarray] = field(default_factory=list)

    @property
    def stop(self) -> int:
        """The position after its last."""
        return self.start + len(self.tokens)

    def take(self, count: int) -> "Backlog":
        """Remove its first positions, and give them."""
        taken = Backlog(self.owner, self.start, self.tokens[:count], self.states[:count])
        self.start = taken.stop
        del self.tokens[:count], self.states[:count]
        return taken


class HeadFollower(Proposer):
    """A proposer that reads the target's states. A request has the same slot here as there.

    The states wait on the host until a draft is wanted, they fill a chunk, or another request may
    read their KV. So a head that is not asked for drafts costs little.
    """

    def __init__(self, parts: Parts) -> None:
        assert parts.draft is not None
        config = parts.vllm_config
        self._device = parts.draft.device
        self._shapes = parts.draft.cheapest_first
        self.target = self._target = TargetWithHead(parts.target, self._device)
        # The target's token for each of the head's logits, if those differ.
        plan = config.qaic_plan
        if saved := read_host_weights(plan.main.precompiled and plan.main.precompiled.folder):
            self._target_ids = np.array(saved.target_ids) if saved.target_ids else None
        else:
            self._target_ids = find_head_checkpoint(config, plan.device.computes).target_ids()
        # The most positions that one step adds.
        self._longest_step = 1 + config.qaic_plan.settings.drafts
        self._backlogs: dict[int, Backlog] = {}

    def context_row(self, slot: int, taken: Backlog) -> Row:
        """The row that writes the KV of these positions, and wants no logits."""
        raise NotImplementedError

    def observe(self, rows: Sequence[RequestRow]) -> None:
        """Take the states of the positions that the step has settled, and repeat its copies."""
        self._finish_departed()
        by_slot = {row.slot: row for row in rows}
        for item, states, tables in self._target.take_done():
            if isinstance(item, Transfer):
                self._catch_up(item.slot, leave=0)
                self._set_tables(tables)
                self._device.run([item])
            else:
                assert states is not None
                self._add(item, states, by_slot)
                self._set_tables(tables)
        for slot in by_slot.keys() & self._backlogs.keys():
            if len(self._backlogs[slot].tokens) > self._device.spec.chunk:
                self._catch_up(
                    slot, leave=len(self._backlogs[slot].tokens) - self._device.spec.chunk
                )
        if self._is_paged and any(row.has_new_slot and row.start for row in rows):
            # A prefix hit may be in any running request's blocks.
            for slot, waiting in self._backlogs.items():
                if waiting.tokens:
                    self._write(slot, waiting)
                    waiting.take(len(waiting.tokens) - 1)

    def backlog(self, request: Request) -> int:
        """How many positions the head must compute before those of a usual step."""
        waiting = self._backlogs.get(request.slot) if request.slot is not None else None
        count = len(waiting.tokens) if waiting else 0
        return count if count > self._longest_step else 0

    @property
    def _is_paged(self) -> bool:
        return self._device.block_tables is not None

    def _ready(self, requests: Sequence[Request], limits: Sequence[int]) -> dict[int, int]:
        """By its index, the slot of each request that wants drafts and has all its states."""
        self._finish_departed()
        slots = {}
        for at, request in enumerate(requests):
            assert request.slot is not None
            waiting = self._backlogs.get(request.slot)
            if limits[at] and waiting and waiting.tokens and waiting.stop == len(request) - 1:
                slots[at] = request.slot
        return slots

    def _finish_departed(self) -> None:
        """The blocks of a request that has left may be hit, or given to another, at any time."""
        for slot, waiting in list(self._backlogs.items()) if self._is_paged else ():
            if waiting.owner.slot != slot:
                self._catch_up(slot, leave=0)
                del self._backlogs[slot]

    def _set_tables(self, tables: Mapping[int, np.ndarray]) -> None:
        if (own := self._device.block_tables) is not None:
            for slot, table in tables.items():
                own[slot] = table

    def _add(self, run: Run, states: np.ndarray, rows: Mapping[int, RequestRow]) -> None:
        done = 0
        for slot, first, length in run.live_rows.values():
            done += length
            row = rows[slot]
            # A position counts once the token after it is known, so no rejected draft does.
            start = max(first, row.start + row.replayed)
            tokens = row.request.tokens(start + 1, first + length + 1)
            waiting = self._backlogs.setdefault(slot, Backlog(row.request, start))
            if waiting.stop != start:
                # Another request has the slot, and may have a cached prefix in it.
                kept = max(0, start - waiting.start)
                del waiting.tokens[kept:], waiting.states[kept:]
                self._catch_up(slot, leave=0)
                waiting = self._backlogs[slot] = Backlog(row.request, start)
            offset = done - length + start - first
            waiting.tokens += tokens
            waiting.states.extend(states[offset : offset + len(tokens)].copy())

    def _catch_up(self, slot: int, leave: int) -> None:
        """Compute a slot's backlog, but for its last `leave` positions."""
        if (waiting := self._backlogs.get(slot)) and (count := len(waiting.tokens) - leave) > 0:
            self._write(slot, waiting.take(count))

    def _write(self, slot: int, positions: Backlog) -> None:
        row = self.context_row(slot, positions)
        self._device.run(pack_rows([row], self._device.spec, self._shapes)[0])
