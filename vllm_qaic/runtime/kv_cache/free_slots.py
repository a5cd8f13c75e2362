"""Choose a free slot for a prefix, at a cost that hardly grows with the number of slots."""

import bisect
from collections.abc import Hashable, Sequence


class FreeSlots:
    """The slots that have no request, indexed by the blocks that they still hold.

    A block must stand for all the tokens up to its end, as the slot manager's do.
    """

    def __init__(self, count: int) -> None:
        self._blocks: dict[int, Sequence[Hashable]] = dict.fromkeys(range(count), ())
        # For each block, and under None for no block: the (length, number) of each free slot that
        # has it, in order.
        self._holders: dict[Hashable, list[tuple[int, int]]] = {
            None: [(0, n) for n in range(count)]
        }

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, number: int, blocks: Sequence[Hashable]) -> None:
        """Note that a slot is free, and holds these blocks."""
        self._blocks[number] = blocks
        for block in (None, *blocks):
            bisect.insort(self._holders.setdefault(block, []), (len(blocks), number))

    def take(self, prefix: Sequence[Hashable]) -> tuple[int, int]:
        """Take the slot that has most of the prefix, and of those the one with least to lose.

        Returns its number, and how many of the prefix's first blocks it has.
        """
        last = next((block for block in reversed(prefix) if block in self._holders), None)
        entry = self._holders[last][0]
        _, number = entry
        blocks = self._blocks.pop(number)
        for block in (None, *blocks):
            holders = self._holders[block]
            del holders[bisect.bisect_left(holders, entry)]
            if not holders:
                del self._holders[block]
        pairs = list(zip(blocks, prefix, strict=False))
        shared = next((at for at, (held, want) in enumerate(pairs) if held is not want), len(pairs))
        return number, shared
