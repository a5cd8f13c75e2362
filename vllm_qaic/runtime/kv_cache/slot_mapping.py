"""The slot mapping: each token's index in a pool of KV blocks.

In this term of vLLM's a slot is one token wide, unlike a slot of the device.
"""

from collections.abc import Sequence

import numpy as np
import torch

from vllm_qaic.compat import new_block_table


def compute_slot_mapping(
    block_table: np.ndarray, rows: np.ndarray, positions: np.ndarray, block_size: int
) -> np.ndarray:
    """Each token's index in the flattened pool: int64 [tokens].

    Token i is at `positions[i]` of the request whose blocks are `block_table[rows[i]]`.
    """
    columns, offsets = np.divmod(positions, block_size)
    return block_table[rows, columns].astype(np.int64) * block_size + offsets


class SlotMapper:
    """Maps the tokens of a copy to the host pool, with vLLM's BlockTable if the release has it."""

    def __init__(self, block_size: int, context_len: int) -> None:
        self._block_size = block_size
        self._table = new_block_table(block_size, -(-context_len // block_size))

    def slot_mapping(self, block_ids: Sequence[int]) -> np.ndarray:
        """The pool's index of each token in these blocks: int64 [blocks * block_size]."""
        count = len(block_ids) * self._block_size
        positions = np.arange(count)
        table = self._table
        if table is None:
            rows = np.zeros_like(positions)
            return compute_slot_mapping(np.array([block_ids]), rows, positions, self._block_size)
        table.add_row(list(block_ids), 0)
        table.commit_block_table(1)
        table.compute_slot_mapping(1, torch.tensor([0, count]), torch.from_numpy(positions))
        # The transfer is queued, and the next one overwrites the table's buffer.
        return table.slot_mapping.gpu.numpy()[:count].copy()
