"""Group texts by length into batches of the compiled shapes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.protocol import Batch
from vllm_qaic.graph import names
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import EncoderSpec


class Text(NamedTuple):
    """One input of a pooling model: a text, or the two texts that a cross-encoder scores."""

    tokens: Sequence[int]
    # The tokens of a pair's second text.
    second: slice = slice(0)
    # How many of its last tokens get a vector, though no token attends to them.
    unattended: int = 0


def group(texts: Sequence[Text], spec: EncoderSpec) -> Iterator[tuple[list[int], Batch]]:
    """Pack texts into padded batches, and yield each with its texts' indices."""
    for chosen, shape in batches_of([len(text.tokens) for text in texts], spec):
        yield chosen, _pad([texts[index] for index in chosen], shape)


def batches_of(lengths: Sequence[int], spec: EncoderSpec) -> Iterator[tuple[list[int], Shape]]:
    """The indices of each batch's texts, and its shape, longest first.

    Shorter texts fill the rows that longer ones leave free.
    """
    remaining = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while remaining:
        shape = _shape_for(lengths[remaining[0]], len(remaining), spec)
        yield remaining[: shape.batch_size], shape
        remaining = remaining[shape.batch_size :]


def _shape_for(longest: int, count: int, spec: EncoderSpec) -> Shape:
    """The shortest shape that holds `longest` tokens: a wide one if over a quarter full."""
    length = min(shape.seq_len for shape in spec.shapes if shape.seq_len >= longest)
    narrow, *wider = sorted(shape for shape in spec.shapes if shape.seq_len == length)
    return max((shape for shape in wider if shape.batch_size < 4 * count), default=narrow)


def _pad(texts: Sequence[Text], shape: Shape) -> Batch:
    ids, present, mask, types = np.zeros((4, *shape.grid), np.int64)
    for row, (tokens, second, unattended) in enumerate(texts):
        ids[row, : len(tokens)] = tokens
        present[row, : len(tokens)] = 1
        mask[row, : max(1, len(tokens) - unattended)] = 1
        types[row, : len(tokens)][second] = 1
    return {
        names.INPUT_IDS: ids,
        names.ATTENTION_MASK: mask,
        names.TOKEN_TYPE_IDS: types,
        names.TEXT_MASK: present,
    }
