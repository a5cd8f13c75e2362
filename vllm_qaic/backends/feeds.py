"""Convert between runs and the exported graph's padded inputs and outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from vllm_qaic.backends.protocol import Result, Run
from vllm_qaic.graph import names
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec


def graph_inputs(run: Run) -> dict[str, np.ndarray]:
    """A run's inputs that hold data, by name. A device takes those that its program has."""
    return {
        names.INPUT_IDS: run.input_ids,
        names.POSITION_IDS: run.position_ids,
        names.BATCH_INDEX: run.batch_index,
        **run.extras,
    }


def idle_extras(spec: ProgramSpec, shape: Shape) -> dict[str, np.ndarray]:
    """The program's optional inputs at one shape, holding only their fill values."""
    return {given.name: given.filled(*shape.grid) for given in spec.inputs}


def live_rows(run: Run) -> slice | np.ndarray:
    """Index the wanted rows of a run's flattened logits: by a slice if it can, to save a copy."""
    live = (run.last_positions[:, : run.shape.num_logits] >= 0).ravel() & run.wants_logits
    count = int(live.sum())
    return slice(count) if live[:count].all() else live


def result_of(outputs: Mapping[str, np.ndarray], run: Run, rows: slice | np.ndarray) -> Result:
    """Take `rows` of a run's logits and sampled tokens, and a copy of its hidden states."""
    logits = outputs[names.LOGITS]
    logits = logits.reshape(-1, logits.shape[-1])
    tokens = outputs.get(names.NEXT_TOKENS, np.zeros(len(logits), np.int64)).ravel()
    hidden = outputs.get(names.HIDDEN_STATES)
    if hidden is not None:
        hidden = hidden[run.position_ids >= 0].astype(np.float32, copy=False)
    return Result(logits[rows].astype(np.float32, copy=False), tokens[rows], hidden)


def idle_run(spec: ProgramSpec) -> Run:
    """A run of nothing but padding, which changes no state."""
    return _padding(spec, min(spec.shapes, key=lambda shape: shape.cost), wants_logits=False)


def one_row_run(spec: ProgramSpec, slot: int, start: int, tokens: Sequence[int]) -> Run:
    """The cheapest run that gives the logits after `tokens`, which must fit in one."""
    stop = start + len(tokens)
    shapes = (s for s in spec.shapes if s.num_logits == 1 and s.has_one_row_each and not s.sampled)
    fitting = (s for s in shapes if s.seq_len >= len(tokens) and spec.context_len(s) >= stop)
    run = _padding(spec, min(fitting, key=lambda shape: shape.cost), wants_logits=True)
    run.input_ids[0, : len(tokens)] = tokens
    run.position_ids[0, : len(tokens)] = range(start, stop)
    run.batch_index[...] = (run.batch_index + slot) % spec.slots
    return run


def _padding(spec: ProgramSpec, shape: Shape, wants_logits: bool) -> Run:
    slots = np.arange(shape.batch_size, dtype=np.int64)[:, None]
    positions = np.full(shape.grid, names.PADDING, np.int64)
    ids = np.zeros_like(positions)
    return Run(ids, positions, slots, shape, wants_logits, idle_extras(spec, shape))
