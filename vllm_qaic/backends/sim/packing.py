"""Drop the padding of some runs: their real tokens go through the model as one row.

Every node but attention treats tokens one by one, so it does not mind whose they are. Attention is
told each token's slot and position.
"""

from collections.abc import Sequence

import numpy as np

from vllm_qaic.backends.protocol import Run
from vllm_qaic.graph import names
from vllm_qaic.graph.inputs import Per
from vllm_qaic.graph.signature import Signature

TOKEN_SLOTS = "token_slots"
# [logits, 1]: the tokens that go on to the LM head, where each becomes a row of its own.
LOGIT_TOKENS = "logit_tokens"


def pack(runs: Sequence[Run], signature: Signature) -> tuple[dict[str, np.ndarray], list[int]]:
    """Join runs into the inputs of one pass, and count the rows of logits that each run gets."""
    # For a step's few tokens, lists are several times as fast as NumPy.
    ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    with_logits: list[int] = []
    counts = []
    extras: dict[str, list[np.ndarray]] = {spec.name: [] for spec in signature.inputs}
    for run in runs:
        shape = run.shape
        before = len(with_logits)
        rows: list[int] = []
        columns: list[int] = []
        logit_rows: list[int] = []
        for row, (slot, start, length) in run.live_rows.items():
            ids += run.input_ids[row, :length].tolist()
            positions += range(start, start + length)
            slots += [slot] * length
            rows += [row] * length
            columns += range(length)
            if run.wants_logits and row >= shape.batch_size - shape.sequences:
                count = min(length, shape.num_logits)
                with_logits += range(len(ids) - count, len(ids))
                logit_rows += [row] * count
        counts.append(len(with_logits) - before)
        for spec in signature.inputs:
            index = {Per.TOKEN: (rows, columns), Per.ROW: (rows,), Per.LOGIT: (logit_rows,)}
            extras[spec.name].append(run.extras[spec.name][index[spec.per]])
    inputs = {
        names.INPUT_IDS: np.array([ids], np.int64),
        names.POSITION_IDS: np.array([positions], np.int64),
        TOKEN_SLOTS: np.array(slots, np.int64),
        LOGIT_TOKENS: np.array(with_logits, np.int64).reshape(-1, 1),
    }
    for spec in signature.inputs:
        joined = np.concatenate(extras[spec.name])
        inputs[spec.name] = joined[None] if spec.per is Per.TOKEN else joined
    return inputs, counts
