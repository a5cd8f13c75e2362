"""Convert between a slot's state and an entry's arrays, which hold the KV cache by position.

So an entry does not depend on the length of a ring. It has a ring under the name of a full-length
cache, with only the positions that the next token sees.
"""

import functools
import logging

import numpy as np

from vllm_qaic.features.kv_transfer.exchange import Arrays
from vllm_qaic.graph.signature import (
    HEAD_SUFFIX,
    Indexing,
    Signature,
    StateSpec,
    Tensor,
    full_length_name,
)

logger = logging.getLogger(f"vllm.{__name__}")


class EntryLayout:
    """The arrays of a program's state after a number of tokens."""

    def __init__(self, signature: Signature) -> None:
        self._others = signature.states_with(Indexing.POSITION, Indexing.RECURRENT)
        self._rings = signature.states_with(Indexing.RING)

    def empty_state(self, tokens: int) -> dict[str, np.ndarray]:
        """The arrays for a download of a slot from its beginning."""
        state = {name: np.empty(*other.slice_of(tokens)) for name, other in self._others.items()}
        return state | {name: np.empty(*_written(r, tokens)) for name, r in self._rings.items()}

    def to_entry(self, state: Arrays, tokens: int) -> Arrays:
        """The entry for a state that has been downloaded."""
        entry = {name: state[name] for name in self._others}
        for name, ring in self._rings.items():
            entry[full_length_name(name)] = state[name].take(_seen_places(ring, tokens), axis=1)
        return entry

    def to_state(self, entry: Arrays, tokens: int) -> Arrays | None:
        """The arrays to upload for an entry, or None if it does not fit the program."""
        entry = self._with_own_head(entry, tokens)
        if entry.keys() != {*self._others, *map(full_length_name, self._rings)}:
            return None
        own = self._others | {full_length_name(name): ring for name, ring in self._rings.items()}
        entry = {name: _with_heads(array, own[name].shape[1]) for name, array in entry.items()}
        state = {name: entry[name] for name in self._others}
        if any(_tensor(state[n]) != other.slice_of(tokens) for n, other in self._others.items()):
            return None
        for name, ring in self._rings.items():
            array = entry[full_length_name(name)]
            places = _seen_places(ring, tokens)
            # A program with no rings sends every position.
            if _tensor(array) not in (ring.slice_of(len(places)), ring.slice_of(tokens)):
                return None
            state[name] = np.zeros(*_written(ring, tokens))
            state[name][:, places] = array[:, array.shape[1] - len(places) :]
        return state

    def _with_own_head(self, entry: Arrays, tokens: int) -> Arrays:
        """A draft head's KV changes no answer, so an entry is used with any head's or with none."""
        arrays = {name: array for name, array in entry.items() if not name.endswith(HEAD_SUFFIX)}
        for name, state in self._others.items():
            if name.endswith(HEAD_SUFFIX):
                arrays[name] = _with_heads(entry.get(name, np.empty(0)), state.shape[1])
                if _tensor(arrays[name]) != state.slice_of(tokens):
                    _report_missing_head()
                    arrays[name] = np.zeros(*state.slice_of(tokens))
        return arrays


@functools.cache
def _report_missing_head() -> None:
    logger.warning(
        "The producer has not computed this draft head's KV, so the head drafts without seeing the "
        "prompt. For better drafts, give the producer the same speculative_config."
    )


def _with_heads(array: np.ndarray, heads: int) -> np.ndarray:
    """Repeat or drop copies of KV heads. The other engine's chips may have called for others."""
    if array.ndim != 3 or len(array) in (0, heads):
        return array
    return array[np.arange(heads) * len(array) // heads]


def _tensor(array: np.ndarray) -> Tensor:
    return Tensor(array.shape, array.dtype)


def _written(ring: StateSpec, tokens: int) -> Tensor:
    return ring.slice_of(min(tokens, ring.shape[2]))


def _seen_places(ring: StateSpec, tokens: int) -> np.ndarray:
    """The places of the earlier positions that the token at the position `tokens` sees."""
    return np.arange(max(0, tokens - ring.window + 1), tokens) % ring.shape[2]
