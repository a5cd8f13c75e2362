"""What the cache's formats share.

A head's keys or values are strips of 16 positions, and a strip is blocks of 32 channels. Queries
go through them a chunk at a time, so that their scores stay in the first-level cache.
"""

from typing import NamedTuple

from vllm_qaic.backends.sim.kernels.vectors import LANES, Pointer

STRIP = LANES
CHUNK = 256


class Chunk(NamedTuple):
    """Some rows of queries, and up to CHUNK positions of one head's cache."""

    # The addresses of each strip's keys and values. The last strip is there twice.
    keys: Pointer
    values: Pointer
    strips: int
    # The keys of the next chunk, to ask for meanwhile.
    next_keys: int
    # The positions that any row sees. The others may hold another request's NaN.
    start: int
    stop: int
    key_blocks: int
    value_blocks: int
    # [rows, key_blocks * 32], as the format has prepared them, and a factor for each row.
    queries: Pointer
    factors: Pointer
    # [rows, CHUNK]: the scores, which then become the weights.
    scores: Pointer
    # [rows, value_blocks * 32]: the weighted sums of the values.
    mixed: Pointer
    # Room for the format: [rows + 1, CHUNK] float32.
    scratch: Pointer
