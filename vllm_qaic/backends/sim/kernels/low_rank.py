"""LowRank(states, base, down, up, lora_ids): base + states @ down[id].T @ up[id].

Each token has its own LoRA index, and 0 adds nothing. Both matrices are [adapters, 1, rank, width].
"""

from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.sim.kernels.calls import (
    Call,
    Tensor,
    allocate,
    input_of,
    output_of,
    require,
    text,
)
from vllm_qaic.backends.sim.kernels.compiling import kernel
from vllm_qaic.backends.sim.kernels.grouping import group_rows
from vllm_qaic.backends.sim.kernels.maths import TILE_ROWS, TILE_WIDTH, ceil_div
from vllm_qaic.backends.sim.kernels.threads import parallel
from vllm_qaic.backends.sim.kernels.vectors import (
    LANES,
    Pointer,
    copy,
    lane_sum,
    load_across,
    load_down,
    load_part,
    local,
    prefetch,
    splat_down,
    store,
    store_part,
    zeros,
)

# Tokens that share one pass over an adapter's matrices.
_ROWS = min(4, TILE_ROWS)
_RESULTS = _ROWS * TILE_WIDTH


class _Job(NamedTuple):
    """What the tasks of one node share."""

    states: Tensor
    base: Tensor
    down: Tensor
    up: Tensor
    lora_ids: Pointer
    order: Pointer
    # Where each task starts in `order`, and where the last one ends.
    starts: Pointer
    out: Pointer
    scratch: Pointer
    scratch_step: int


@parallel
def _adapt(job: _Job, task: int, thread: int) -> None:
    tokens = job.order + job.starts[task]
    rows = job.starts[task + 1] - job.starts[task]
    lora_id = job.lora_ids[tokens[0]]
    rank = job.down.dims[2]
    depth = job.states.width
    width = job.base.width
    if lora_id == 0:
        for row in range(rows):
            copy(job.out + tokens[row] * width, job.base.data + tokens[row] * width, width)
        return
    padded = ceil_div(depth, LANES) * LANES
    states = job.scratch + thread * job.scratch_step
    inner = states + _ROWS * padded
    # A task that is not full repeats its last token, so that the tiles have one size.
    for row in range(_ROWS):
        own = job.states.data + tokens[min(row, rows - 1)] * depth
        for at in range(0, depth, LANES):
            store(states + row * padded + at, load_part(own + at, depth - at))
    for k in range(rank):
        down = job.down.data + (lora_id * rank + k) * depth
        products = zeros(np.float32, _ROWS, 1)
        for at in range(0, depth, LANES):
            products += load_down(states + at, padded, products) * load_part(down + at, depth - at)
        for row, total in enumerate(lane_sum(products)):
            inner[k * _ROWS + row] = total

    results = local(np.float32, _RESULTS)
    for at in range(0, width, TILE_WIDTH):
        sums = zeros(np.float32, _ROWS, 2)
        for k in range(rank):
            up = job.up.data + (lora_id * rank + k) * width + at
            prefetch(up + 8 * LANES)
            sums += splat_down(inner + k * _ROWS, 1, sums) * load_part(up, width - at, sums)
        store(results, sums, TILE_WIDTH)
        for row in range(rows):
            start = tokens[row] * width + at
            base = load_part(job.base.data + start, width - at, sums)
            change = load_across(results + row * TILE_WIDTH, LANES, sums)
            store_part(job.out + start, base + change, width - at)


@kernel
def low_rank(call: Call, element: type) -> None:
    """Run the operator."""
    states = input_of(call, 0, element)
    base = input_of(call, 1, element)
    down = input_of(call, 2, element)
    up = input_of(call, 3, element)
    lora_ids = input_of(call, 4, np.int64)
    fits = down.rank == 4 and down.rows == up.rows
    fits &= down.width == states.width and up.width == base.width
    fits &= states.rows == base.rows == lora_ids.rows * lora_ids.width
    require(call, fits, text("an adapter does not fit its layer"))
    adapters = down.dims[0]
    order, groups = group_rows(call, lora_ids, adapters)
    starts = allocate(call, np.int64, base.rows + 1)
    count = 0
    for adapter in range(adapters):
        for row in range(groups[adapter], groups[adapter + 1], _ROWS):
            starts[count] = row
            count += 1
    starts[count] = base.rows
    step = _ROWS * (ceil_div(states.width + down.dims[2], LANES) + 1) * LANES
    scratch = allocate(call, np.float32, call.threads * step)
    out = output_of(call, 0, base, base.width)
    job = _Job(states, base, down, up, lora_ids.data, order, starts, out, scratch, step)
    _adapt(call, job, count)
