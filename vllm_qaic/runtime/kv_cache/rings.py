"""The part of the prefix cache that lies in rings, which forget all but their newest positions.

A hit needs only the window before its end. Any block's end may become that of a hit, so each
block goes to the host's pool before its ring overwrites it, about a window of them at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.graph import names
from vllm_qaic.graph.signature import Indexing, Signature


@dataclass(eq=False)
class RingBlock:
    """One full block's part of the rings."""

    # vLLM's id for the block, and its index in the sequence.
    block: int
    index: int
    # The one slot that has it, until it is saved to the pool or vLLM reuses the id.
    only_in: int | None
    # Another engine computed it, and sent none or only a part of it.
    is_missing: bool = False


class RingCache:
    """Plans the copies between the slots' rings and the pool."""

    def __init__(
        self, signature: Signature, slots: int, block_size: int, pool: Mapping[str, np.ndarray]
    ) -> None:
        rings = signature.states_with(Indexing.RING)
        ring = next(iter(rings.values()))
        self._pool = {name: pool[name] for name in rings}
        self._length = ring.shape[2]
        # How many earlier positions a token sees.
        self._reach = ring.window - 1
        self._block_size = block_size
        # Of a block that is longer than the window, no hit needs the beginning.
        self._tail = min(block_size, self._reach)
        # How many blocks are saved together. The run that fills the last leaves them all intact.
        self.batch = max(1, self._reach // block_size)
        # A row that ends within an image is lengthened after it is placed.
        has_lookahead = any(given.name == names.LOOKAHEAD for given in signature.inputs)
        self._overrun = self._length - ring.window if has_lookahead else 0
        # For each slot, the first position that its rings still hold.
        self._oldest = [0] * slots

    def can_restore(self, last: Sequence[RingBlock]) -> bool:
        """Whether the window before the end of a prefix is at hand, given its last blocks."""
        first = self._window_start((last[-1].index + 1) * self._block_size)
        return not any(b.is_missing for b in last if b.index >= first // self._block_size)

    def restore(
        self, slot: int, held: Sequence[RingBlock], prefix: Sequence[RingBlock], shared: int
    ) -> list[Transfer]:
        """The copies that make a slot go on from `prefix`, in place of the blocks that it `held`.

        The first `shared` blocks of the two are the same.
        """
        size = self._block_size
        stop = len(prefix) * size
        first = self._window_start(stop)
        if self._oldest[slot] <= first < shared * size:
            first = shared * size
            self.note_writes(slot, stop)
        else:
            self._oldest[slot] = first
        if first == stop:
            return self._save(held[shared:])
        needed = prefix[first // size :]
        downloads = self._save(held) + self._save(needed)
        return downloads + self._copy(slot, needed, first, upload=True)

    def note_load(self, slot: int, tokens: int) -> None:
        """Note that the slot has got the window before `tokens` from another engine."""
        self._oldest[slot] = self._window_start(tokens)

    def note_writes(self, slot: int, stop: int, drafts: int = 0) -> None:
        """Note that the slot's rings are written up to `stop`, and then with `drafts`."""
        furthest = stop + max(drafts, self._overrun)
        self._oldest[slot] = max(self._oldest[slot], furthest - self._length)

    def new_block(self, slot: int, block: int, index: int) -> RingBlock:
        """A block that a row fills. Call this before `note_writes` for that row."""
        is_missing = (index + 1) * self._block_size - self._tail < self._oldest[slot]
        return RingBlock(block, index, None if is_missing else slot, is_missing)

    def due(self, slot: int, newest: Sequence[RingBlock]) -> list[Transfer]:
        """The downloads that cannot wait for another block, given the slot's last `batch`."""
        if len(newest) < self.batch or newest[0].only_in != slot:
            return []
        return self._save([block for block in newest if block.only_in == slot])

    def _window_start(self, position: int) -> int:
        return max(0, position - self._reach)

    def _save(self, blocks: Sequence[RingBlock]) -> list[Transfer]:
        """Downloads for the blocks that the pool lacks. Adjacent ones share a slice."""
        slices: list[tuple[int, list[RingBlock]]] = []
        for block in blocks:
            if block.only_in is None:
                continue
            slot, run = slices[-1] if slices else (-1, [])
            is_next = slot == block.only_in and run[-1].index + 1 == block.index
            if is_next and self._tail == self._block_size:
                run.append(block)
            else:
                slices.append((block.only_in, [block]))
            block.only_in = None
        downloads = []
        for slot, run in slices:
            first = (run[0].index + 1) * self._block_size - self._tail
            downloads += self._copy(slot, run, first, upload=False)
        return downloads

    def _copy(
        self, slot: int, blocks: Sequence[RingBlock], first: int, upload: bool
    ) -> list[Transfer]:
        """Copy adjacent blocks from the position `first` on, in two slices if they wrap around."""
        size = self._block_size
        skipped = first - blocks[0].index * size
        ids = np.array([block.block for block in blocks], np.int64)
        slot_mapping = (ids[:, None] * size + np.arange(size)).ravel()[skipped:]
        place = first % self._length
        before, after = np.split(slot_mapping, [self._length - place])
        slices = ((place, before), (0, after))
        return [Transfer(slot, at, self._pool, upload, part) for at, part in slices if len(part)]
