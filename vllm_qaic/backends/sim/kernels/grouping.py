"""Bring together the rows that share an expert or an adapter, so that its weights are read once."""

import numpy as np

from vllm_qaic.backends.sim.kernels.calls import Call, Tensor, allocate, require_within, text
from vllm_qaic.backends.sim.kernels.compiling import kernel
from vllm_qaic.backends.sim.kernels.vectors import Pointer


@kernel
def group_rows(call: Call, keys: Tensor, groups: int) -> tuple[Pointer, Pointer]:
    """The rows in the order of their keys, and where each group starts and the last one ends."""
    require_within(call, keys, 0, groups, text("a row names an expert or adapter that is absent"))
    rows = keys.rows * keys.width
    order = allocate(call, np.int64, rows)
    starts = allocate(call, np.int64, groups + 1)
    for group in range(groups + 1):
        starts[group] = 0
    for row in range(rows):
        starts[keys.data[row]] += 1
    for group in range(groups):
        starts[group + 1] += starts[group]
    # Each group fills from its end, which leaves its start.
    for row in range(rows - 1, -1, -1):
        starts[keys.data[row]] -= 1
        order[starts[keys.data[row]]] = row
    return order, starts
