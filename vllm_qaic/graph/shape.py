"""One of the shapes that a program is compiled for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.graph import names

# Both a dimension and an input, of which only the length counts.
CHUNK_ROWS = "chunk_rows"


class Shape(NamedTuple):
    """One specialisation of a program."""

    batch_size: int
    seq_len: int
    # The tokens of a row that get logits: its last, or all `seq_len` of them.
    num_logits: int = 1
    # The positions that attention covers (the compute context length). 0: all of them.
    context: int = 0
    # Only the device's own choice of token comes back, and one logit in place of them all.
    sampled: bool = False
    # Above 1 in a mixed batch: so many of the first rows are the tokens of one prefill chunk.
    chunk_rows: int = 1

    @classmethod
    def of_decoder(cls, tensors: Mapping[str, Sequence[int]]) -> "Shape":
        """The specialisation in which a decoder's inputs and outputs have these sizes."""
        batch_size, seq_len = tensors[names.INPUT_IDS]
        _, num_logits, width = tensors[names.LOGITS]
        (context,) = tensors.get(names.CONTEXT, [0])
        (chunk_rows,) = tensors.get(CHUNK_ROWS, [1])
        return cls(batch_size, seq_len, num_logits, context, width == 1, chunk_rows)

    @property
    def sequences(self) -> int:
        """How many sequences one run can hold. Each ends in one of its last rows."""
        return self.batch_size - self.chunk_rows + 1

    @property
    def has_one_row_each(self) -> bool:
        """Whether every sequence of a run has exactly one row."""
        return self.chunk_rows == 1

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of `input_ids`."""
        return self.batch_size, self.seq_len

    @property
    def cost(self) -> tuple[int, ...]:
        """A key that sorts shapes by the work that a card does for them."""
        return self.batch_size * self.seq_len, self.context, self.num_logits, not self.sampled

    def length_inputs(self) -> dict[str, np.ndarray]:
        """The inputs of which only the length counts. A program takes those that it has."""
        return {
            names.NUM_LOGITS: np.zeros((self.num_logits, 1), np.int64),
            names.CONTEXT: np.zeros(self.context, np.int64),
            CHUNK_ROWS: np.zeros(self.chunk_rows, np.int64),
            names.HOST_LOGITS: np.zeros(1 if self.sampled else 2, np.int64),
        }
