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
    pieces: list[dict[str, np.ndarray]] = []
    before = 0
    for run in runs:
        rows, columns = np.nonzero(run.position_ids >= 0)
        is_last = columns >= run.lengths[rows] - run.shape.num_logits
        is_last &= rows >= run.shape.batch_size - run.shape.sequences
        with_logits = np.flatnonzero(run.wants_logits & is_last)
        wanted: dict[Per, tuple[np.ndarray, ...]] = {
            Per.TOKEN: (rows, columns),
            Per.ROW: (rows,),
            Per.LOGIT: (rows[with_logits],),
        }
        pieces.append(
            {
                names.INPUT_IDS: run.input_ids[rows, columns],
                names.POSITION_IDS: run.position_ids[rows, columns],
                TOKEN_SLOTS: run.batch_index[rows, 0],
                LOGIT_TOKENS: before + with_logits[:, None],
                **{spec.name: run.extras[spec.name][wanted[spec.per]] for spec in signature.inputs},
            }
        )
        before += len(rows)
    inputs = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    per_token = (spec.name for spec in signature.inputs if spec.per is Per.TOKEN)
    for name in (names.INPUT_IDS, names.POSITION_IDS, *per_token):
        inputs[name] = inputs[name][None]
    return inputs, [len(piece[LOGIT_TOKENS]) for piece in pieces]
