"""The optional inputs of a decoder's program.

The pass that adds one declares it. The code that pads a run and the simulator read the same
declaration.
"""

import enum
from typing import NamedTuple

import numpy as np

from vllm_qaic.graph import names


class Per(enum.Enum):
    """What an input has one entry for."""

    TOKEN = enum.auto()
    ROW = enum.auto()
    # A row as well, but the entry matters only where the row's logits are wanted.
    LOGIT = enum.auto()


class TensorSpec(NamedTuple):
    """An input: [batch, tokens, width] if it is per token, and otherwise [batch, width]."""

    name: str
    dtype: type[np.generic]
    per: Per
    width: int = 1
    # The value for padding, and for a row that does not use this input.
    fill: float = 0

    def filled(self, batch_size: int, seq_len: int) -> np.ndarray:
        """A new array for one run, which holds only the fill value."""
        leading = (batch_size, seq_len) if self.per is Per.TOKEN else (batch_size,)
        return np.full((*leading, self.width), self.fill, self.dtype)


# A row with no top-k gets so many draws, each from two integers of 1 to the limit. Floats would be
# rounded to fp16 on their way in.
NUCLEUS_DRAWS = 8
RANDOM_INTEGER_LIMIT = 2**24


def token_input(name: str, width: int) -> TensorSpec:
    """One of the inputs that a decoder may take for each token."""
    dtype = np.float32 if name in (names.IMAGE_EMBEDS, names.GIVEN_STATES) else np.int64
    return TensorSpec(name, dtype, Per.TOKEN, width)
