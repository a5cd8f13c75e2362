"""A run as the exported graph takes it, padding and all."""

import numpy as np

from vllm_qaic.backends.protocol import Run, Shape
from vllm_qaic.graph import names


def graph_inputs(run: Run) -> dict[str, np.ndarray]:
    """Every input that a program may have. Each device takes those that its own has."""
    return {
        names.INPUT_IDS: run.input_ids,
        names.POSITION_IDS: run.position_ids,
        names.BATCH_INDEX: run.batch_index,
        # Only its shape counts.
        names.KEEP: np.zeros((run.keep, 1), np.int64),
    }


def live_logits(run: Run, logits: np.ndarray) -> np.ndarray:
    """The rows that the caller wants, with no copy when they come first."""
    live = (run.position_ids[:, : run.keep] >= 0).ravel() & run.wants_logits
    count, rows = int(live.sum()), logits.reshape(-1, logits.shape[-1])
    return (rows[:count] if live[:count].all() else rows[live]).astype(np.float32, copy=False)


def idle_run(shape: Shape) -> Run:
    """A run of nothing but padding, which changes no state."""
    slots = np.arange(shape.batch_size, dtype=np.int64)[:, None]
    positions = np.full(shape.grid, names.PADDING, np.int64)
    return Run(np.zeros_like(positions), positions, slots, wants_logits=False, keep=shape.keep)
