"""Which request has which slot, and where the content of each of vLLM's KV blocks lives.

vLLM's scheduler believes in a pool of small blocks, while the device has one contiguous slot for
each sequence. A full block's content starts in the slot that computed it, and is saved to the
host's pool only when that slot is overwritten or another slot needs it. A hybrid's recurrent
state is gone with the next token, so that is saved at the end of each block. `rings.py` plans
the copies for the layers that have a ring.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from vllm_qaic.backends.pages import mapped_zeros
from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.graph.signature import Indexing, Signature
from vllm_qaic.runtime.batching.protocols import StateManager
from vllm_qaic.runtime.batching.row import RequestRow
from vllm_qaic.runtime.kv_cache.free_slots import FreeSlots
from vllm_qaic.runtime.kv_cache.rings import RingBlock, RingCache
from vllm_qaic.runtime.kv_cache.slot_mapping import SlotMapper


class Owner(Protocol):
    """What the slots need to know of a request."""

    blocks: list[int]
    # All but the tokens that its KV depends on.
    salt: int

    def content(self, start: int, stop: int) -> Sequence[Hashable]:
        """What the KV at these positions depends on."""


@dataclass(eq=False)
class _Content:
    """What one block held at one time. vLLM reuses a block's id for other tokens."""

    block: int
    # A hash of the tokens up to the block's end.
    key: int
    # The one slot that has it, until it is saved to the pool.
    only_in: int | None
    # The recurrent state after its last token.
    state: dict[str, np.ndarray]
    ring: RingBlock | None = None


@dataclass
class _Slot:
    """One sequence's state on the device: its request, and the full blocks that it holds."""

    owner: Owner | None = None
    contents: list[_Content] = field(default_factory=list)


class Allocation(NamedTuple):
    """The slot that a request gets, and the copies that restore its cached prefix there."""

    slot: int
    # The tokens that the slot holds once the transfers are done.
    held: int
    transfers: list[Transfer]


def host_pool(signature: Signature, tokens: int) -> dict[str, np.ndarray]:
    """An array [heads, tokens, width] for each KV cache. It takes memory only as it is written."""
    caches = signature.states_with(Indexing.POSITION, Indexing.RING)
    return {name: mapped_zeros(*cache.slice_of(tokens)) for name, cache in caches.items()}


def _ring_blocks(contents: Sequence[_Content]) -> list[RingBlock]:
    return [content.ring for content in contents if content.ring]


class SlotManager(StateManager):
    """Gives each request a slot, and restores its cached prefix there."""

    def __init__(
        self,
        count: int,
        context_len: int,
        block_size: int,
        pool: Mapping[str, np.ndarray] | None,
        signature: Signature | None = None,
    ) -> None:
        """Manage `count` slots of `context_len` tokens. With no pool, no prefix is cached."""
        self._recurrent = signature.states_with(Indexing.RECURRENT) if signature else {}
        self._slots = [_Slot() for _ in range(count)]
        self._block_size = block_size
        self._pool = pool
        self._rings: RingCache | None = None
        if pool and signature and (rings := signature.states_with(Indexing.RING)):
            self._rings = RingCache(signature, count, block_size, pool)
            self._pool = {name: array for name, array in pool.items() if name not in rings}
        self._mapper = SlotMapper(block_size, context_len)
        self._current: dict[int, _Content] = {}
        self._free = FreeSlots(count)

    @property
    def taken(self) -> int:
        """How many slots are in use."""
        return len(self._slots) - len(self._free)

    def place(self, row: RequestRow) -> None:
        """Set the row's slot. A request that has none takes one, and skips its cached prefix."""
        request = row.request
        if request.slot is None:
            allocation = self.take(request, 0 if row.loaded_state else row.reusable_tokens)
            request.slot = allocation.slot
            row.has_new_slot = True
            row.start = allocation.held
            row.keeps_order = True
            row.transfers = allocation.transfers
            if row.loaded_state:
                row.start = len(request.prompt) - 1
                row.transfers.append(Transfer(request.slot, 0, row.loaded_state, upload=True))
                if self._rings:
                    self._rings.note_load(request.slot, row.start)
        row.slot = request.slot
        known = len(self._slots[row.slot].contents)
        row.saves = self.record(row.slot, row.scheduled_stop, row.start + row.replayed)
        if self._rings:
            self._record_rings(self._rings, row, known)

    def take(self, owner: Owner, cached_tokens: int) -> Allocation:
        """Give `owner` a slot that will hold as much of its cached prefix as can be found."""
        prefix = self._find(owner, cached_tokens // self._block_size)
        number, shared = self._free.take(prefix)
        slot = self._slots[number]
        needed = list(enumerate(prefix))[shared:]
        overwritten = list(enumerate(slot.contents))[shared:]
        transfers = self._save(needed + overwritten)
        if prefix[shared:]:
            transfers.append(self._transfer(number, shared, prefix[shared:], upload=True))
        # With no cache of the full length, those copy nothing.
        transfers = [transfer for transfer in transfers if transfer.arrays]
        if self._rings:
            held = _ring_blocks(slot.contents)
            transfers += self._rings.restore(number, held, _ring_blocks(prefix), shared)
        if prefix and self._recurrent:
            transfers.append(Transfer(number, 0, prefix[-1].state, upload=True))
        slot.owner = owner
        slot.contents = prefix
        return Allocation(number, len(prefix) * self._block_size, transfers)

    def record(self, number: int, tokens: int, start: int = 0) -> dict[int, list[Transfer]]:
        """Note that the slot holds its owner's first `tokens`, once the planned work is done.

        Returns the downloads of recurrent state, by the number of tokens after which each is due.
        The states before `start` were computed by another engine, so they cannot be saved.
        """
        slot = self._slots[number]
        saves: dict[int, list[Transfer]] = {}
        if self._pool is None or slot.owner is None:
            return saves
        for index in range(len(slot.contents), tokens // self._block_size):
            end = (index + 1) * self._block_size
            state = {n: np.empty(*t.slice_of()) for n, t in self._recurrent.items() if end > start}
            key = self._key(slot.owner, slot.contents)
            content = _Content(slot.owner.blocks[index], key, number, state)
            if (replaced := self._current.get(content.block)) and replaced.ring:
                replaced.ring.only_in = None
            self._current[content.block] = content
            slot.contents.append(content)
            if state:
                saves[end] = [Transfer(number, 0, state, upload=False)]
        return saves

    def release(self, slot: int) -> None:
        """Free a slot. Its blocks stay there as a cached prefix until they are overwritten."""
        # After a sleep, the slot is one of an earlier manager.
        if self._slots[slot].owner is not None:
            self._slots[slot].owner = None
            self._free.add(slot, self._slots[slot].contents)

    def _record_rings(self, rings: RingCache, row: RequestRow, known: int) -> None:
        """Save the rings' blocks before they are overwritten. `known` blocks were full already."""
        contents = self._slots[row.slot].contents
        for index in range(known, len(contents)):
            contents[index].ring = rings.new_block(row.slot, contents[index].block, index)
            newest = _ring_blocks(contents[max(0, index + 1 - rings.batch) : index + 1])
            if downloads := rings.due(row.slot, newest):
                # The blocks of an entry are saved after the run that uploads it.
                tokens = max((index + 1) * self._block_size, row.start + 1)
                row.ring_saves.setdefault(tokens, []).extend(downloads)
        rings.note_writes(row.slot, row.scheduled_stop, len(row.draft_token_ids))

    def _key(self, owner: Owner, before: Sequence[_Content]) -> int:
        start = len(before) * self._block_size
        tokens = owner.content(start, start + self._block_size)
        return hash((before[-1].key if before else owner.salt, *tokens))

    def _find(self, owner: Owner, blocks: int) -> list[_Content]:
        """The first of the owner's blocks that do hold its tokens.

        vLLM counts a block as cached once it plans to fill it, even if it drops that plan.
        """
        found: list[_Content] = []
        for block in owner.blocks[:blocks]:
            content = self._current.get(block)
            if content is None or content.key != self._key(owner, found):
                break
            found.append(content)
        while found and not self._can_go_on_from(found):
            found.pop()
        return found

    def _can_go_on_from(self, prefix: Sequence[_Content]) -> bool:
        if self._recurrent and not prefix[-1].state:
            return False
        # A window spans at most one block more than are saved together.
        rings = self._rings
        return rings is None or rings.can_restore(_ring_blocks(prefix[-rings.batch - 1 :]))

    def _save(self, indexed: Sequence[tuple[int, _Content]]) -> list[Transfer]:
        """Downloads for the contents that the pool lacks, one for each slice of adjacent blocks."""
        slices: list[tuple[int, int, list[_Content]]] = []
        for index, content in indexed:
            if content.only_in is None or self._current[content.block] is not content:
                continue
            number, first, run = slices[-1] if slices else (-1, 0, [])
            if (number, first + len(run)) == (content.only_in, index):
                run.append(content)
            else:
                slices.append((content.only_in, index, [content]))
            content.only_in = None
        return [self._transfer(*part, upload=False) for part in slices]

    def _transfer(
        self, number: int, first: int, contents: Sequence[_Content], upload: bool
    ) -> Transfer:
        slot_mapping = self._mapper.slot_mapping([content.block for content in contents])
        return Transfer(number, first * self._block_size, self._pool or {}, upload, slot_mapping)
