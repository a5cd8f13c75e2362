"""Where tokens live in a pool of KV blocks.

vLLM calls such a place a slot. It is one token wide, unlike a slot of the card.
"""

import numpy as np


def compute_slot_mapping(
    block_table: np.ndarray, rows: np.ndarray, positions: np.ndarray, block_size: int
) -> np.ndarray:
    """Each token's index in the flattened pool, or -1 for padding (a negative position).

    Token i is at `positions[i]` of the request whose blocks are `block_table[rows[i]]`.
    """
    columns, offsets = np.divmod(np.maximum(positions, 0), block_size)
    blocks = block_table[rows, columns].astype(np.int64)
    return np.where(positions < 0, -1, blocks * block_size + offsets)
