"""Paged KV: vLLM's blocks are the device's own, so a cached prefix needs no copy."""

import numpy as np

from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.runtime.batching.protocols import StateManager
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import RequestRow


class PageManager(StateManager):
    """Keeps each request's block table. A slot is only a row of `block_tables`."""

    def __init__(self, block_tables: np.ndarray, block_size: int) -> None:
        self._tables = block_tables
        self._block_size = block_size
        # For each slot in use: a hash of its tokens up to the end of each of its full blocks.
        self._keys: dict[int, list[int]] = {}
        # The same hash, by the block that holds those tokens.
        self._held: dict[int, int] = {}
        self._free = list(reversed(range(len(block_tables))))

    @property
    def taken(self) -> int:
        """How many slots are in use."""
        return len(self._keys)

    def place(self, row: RequestRow) -> None:
        """Write the row's block table. A request with no slot takes one, and skips its prefix."""
        request = row.request
        if request.slot is None:
            request.slot = self._free.pop()
            # A draft that writes past its request's blocks then reaches only vLLM's null block.
            self._tables[request.slot] = 0
            self._start(row, request.slot)
        row.slot = request.slot
        blocks = request.blocks[: self._tables.shape[1]]
        self._tables[row.slot, : len(blocks)] = blocks
        keys = self._keys[row.slot]
        while len(keys) < row.scheduled_stop // self._block_size:
            keys.append(self._next_key(request, keys))
            self._held[blocks[len(keys) - 1]] = keys[-1]
        for block in blocks[len(keys) : -(-row.scheduled_stop // self._block_size)]:
            self._held.pop(block, None)

    def release(self, slot: int) -> None:
        """Free a slot. Its blocks keep their content until vLLM gives them out again."""
        # After a sleep, the slot is one of an earlier manager.
        if self._keys.pop(slot, None) is not None:
            self._free.append(slot)

    def _start(self, row: RequestRow, slot: int) -> None:
        """Find how much of the cached prefix is really there.

        vLLM counts a block as cached once it plans to fill it, even if it drops that plan.
        """
        request = row.request
        keys = self._keys[slot] = []
        for block in request.blocks[: row.reusable_tokens // self._block_size]:
            key = self._next_key(request, keys)
            if self._held.get(block) != key:
                break
            keys.append(key)
        row.has_new_slot = True
        row.start = len(keys) * self._block_size
        # An earlier row of this step may be writing the prefix, so this one keeps its turn.
        row.keeps_order = True
        if row.loaded_state:
            row.start = len(request.prompt) - 1
            row.transfers.append(Transfer(slot, 0, row.loaded_state, upload=True))

    def _next_key(self, request: Request, before: list[int]) -> int:
        start = len(before) * self._block_size
        tokens = request.content(start, start + self._block_size)
        return hash((before[-1] if before else request.salt, *tokens))
