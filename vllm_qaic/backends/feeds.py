"""A run as the exported graph takes it, padding and all."""

import numpy as np

from vllm_qaic.backends.protocol import Run, Shape
from vllm_qaic.graph import names


def graph_inputs(run: Run) -> dict[str, np.ndarray]:
    return {
        names.INPUT_IDS: run.input_ids,
        names.POSITION_IDS: run.position_ids,
        names.BATCH_INDEX: run.batch_index,
    }


def live_logits(run: Run, logits: np.ndarray) -> np.ndarray:
    """The rows that the caller wants, with no copy when they come first."""
    live = (run.lengths > 0) & run.wants_logits
    count = int(live.sum())
    rows = logits[:count] if live[:count].all() else logits[live]
    return rows.reshape(-1, logits.shape[-1]).astype(np.float32, copy=False)


def idle_run(shape: Shape) -> Run:
    """A run of nothing but padding, which changes no state."""
    slots = np.arange(shape.batch_size, dtype=np.int64)[:, None]
    positions = np.full(shape, names.PADDING, np.int64)
    return Run(np.zeros(shape, np.int64), positions, slots, wants_logits=False)
