"""Drop a run's padding: its real tokens go through the model as one row.

Every node but attention treats tokens one by one, so it does not mind whose they are. Attention
gathers them into one row for each slot of a range, where it can update the cache in place.
"""

from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.protocol import Run


class PackedInputs(NamedTuple):
    """The inputs of a simulator program, under their names in its graph."""

    input_ids: np.ndarray  # [1, tokens]
    position_ids: np.ndarray  # [1, tokens]
    to_slots: np.ndarray  # [slots, longest row]: the token at each place of attention's input
    from_slots: np.ndarray  # [1, tokens]: each token's place in attention's output
    new_lengths: np.ndarray  # [slots]: tokens that this run adds; 0 leaves a slot untouched
    last_positions: np.ndarray  # [slots]
    longest_context: np.ndarray  # scalar
    logit_tokens: np.ndarray  # [kept]: the tokens that go on to the LM head


def pack(run: Run) -> tuple[range, PackedInputs]:
    """The range of slots that a run with at least one live row touches, and its inputs."""
    lengths = run.lengths
    slots, lengths = run.batch_index[lengths > 0, 0], lengths[lengths > 0]
    span = range(slots.min(), slots.max() + 1)
    rows, width = slots - span.start, lengths.max()

    real = run.position_ids >= 0
    positions = run.position_ids[real]
    ends = np.cumsum(lengths)
    tokens = np.arange(len(positions))
    places = tokens + np.repeat(rows * width - (ends - lengths), lengths)
    to_slots = np.zeros(len(span) * width, np.int64)
    to_slots[places] = tokens

    new_lengths, last_positions = np.zeros((2, len(span)), np.int32)
    new_lengths[rows] = lengths
    last_positions[rows] = positions[ends - 1]
    kept = tokens if run.keep > 1 else ends - 1
    return span, PackedInputs(
        input_ids=run.input_ids[real][None],
        position_ids=positions[None],
        to_slots=to_slots.reshape(len(span), width),
        from_slots=places[None],
        new_lengths=new_lengths,
        last_positions=last_positions,
        longest_context=np.array(positions.max() + 1, np.int32),
        logit_tokens=kept if run.wants_logits else kept[:0],
    )
